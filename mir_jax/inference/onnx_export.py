"""Convert a model to an ONNX graph that maps one window of raw pixels to map values."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mir_jax.errors import InputError
from mir_jax.inference.sliding_window import get_default_overlap
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.kernels import disable_cpu_kernels
from mir_jax.models.network import compute_logits, normalize_images
from mir_jax.models.resize import upsample_logits
from mir_jax.store.model import ModelState

PRODUCER = "mir-jax"
OPSET = 18
_INPUT_PROPERTIES = ("bands", "band_names", "dtype", "scales", "offsets", "resolution", "mean", "std")


def convert_to_onnx(model: ModelState) -> bytes:
    """Serialize `model` as a float32 ONNX graph, whose metadata holds all that is needed to use it.

    Raises:
        InputError: If the extra `onnx` is not installed.
    """
    try:
        from jax2onnx import to_onnx
    except ModuleNotFoundError as error:
        raise InputError("Exporting needs an extra. Install it with: pip install 'mir-jax[onnx]'") from error

    network = model.metadata.create_network(ComputeConfig())
    legend = model.metadata.legend
    input_spec = model.metadata.input_spec
    window_size = model.metadata.settings.crop
    logit_offsets = np.float32([0 if legend.predicts_background else -1e4] + [0] * len(legend.channel_classes))

    def map_window(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        valid = jnp.abs(pixels).sum(1) < np.inf
        images = normalize_images(pixels, valid, np.float32(input_spec.mean), np.float32(input_spec.std))
        logits = compute_logits(network, jax.device_put(model.params), images) + logit_offsets[:, None, None]
        channels = upsample_logits(logits, (window_size, window_size)).argmax(1)
        return jnp.where(valid, jnp.int32(np.array(legend.values))[channels], legend.nodata), logits

    # jax2onnx replaces JAX's functions while it traces, so it is given a program that is already traced.
    input_shape = jax.ShapeDtypeStruct((1, len(input_spec.bands), window_size, window_size), jnp.float32)
    with disable_cpu_kernels():
        program = jax.make_jaxpr(map_window)(input_shape)
    onnx_model = to_onnx(
        lambda pixels: tuple(jax.core.eval_jaxpr(program.jaxpr, program.consts, pixels)),
        [input_shape],
        opset=OPSET,
        input_names=["pixels"],
        output_names=["classes", "logits"],
    )
    _remove_unused_initializers(onnx_model.graph)
    onnx_model.producer_name = PRODUCER
    properties = {
        "class_names": dict(enumerate(["background", *legend.names])),
        "classes": [dataclasses.asdict(map_class) for map_class in legend.channel_classes],
        "values": legend.values,
        "nodata": legend.nodata,
        "window": window_size,
        "stride": network.stride,
        "overlap": get_default_overlap(window_size, network.stride),
        **{name: getattr(input_spec, name) for name in _INPUT_PROPERTIES},
    }
    for key, value in properties.items():
        onnx_model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    return onnx_model.SerializeToString()


def _remove_unused_initializers(graph: Any) -> set[str]:
    """Delete the constants that no node reads, of which ONNX Runtime would warn. Return the names that are read."""
    used_names = {output.name for output in graph.output}
    for node in graph.node:
        subgraphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
        used_names.update(node.input, *map(_remove_unused_initializers, subgraphs))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    return used_names
