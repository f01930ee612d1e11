"""An encoder and its heads as one function, and the operations on its parameter tree."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Num

from mir_jax.errors import InputError
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.encoders.base import EncoderConfig, EncoderOptions
from mir_jax.models.heads.base import Head, HeadSpec, combine_logits
from mir_jax.models.kernels import disable_cpu_kernels
from mir_jax.models.layers import BatchNormMode, Outputs
from mir_jax.models.params import DeclaredParameter, Params, collect_declarations
from mir_jax.models.registry import BACKBONES, HEADS
from mir_jax.models.resize import compute_grid_shape, upsample_logits

Images = Float[Array, "b h w bands"]
ENCODER_KEY = "backbone"  # of the encoder's subtree in the parameters


class EncodedImages(NamedTuple):
    """Normalized images with the encoder's outputs for them."""

    images: Images
    stages: list[Array]


class Network(nn.Module):
    """Maps normalized images to coarse logits: the background, then the classes in the order they were learned."""

    backbone: str
    head: str  # also configures the encoder, even if all steps belong to `stacked_head`
    step_class_counts: tuple[int, ...]  # the number of classes that each step added
    crop: int  # of the first step
    bands: int = 3
    compute_config: ComputeConfig = ComputeConfig()
    stacked_head: str | None = None  # a second head, which adds classes on top of `head`
    stacked_step_count: int = 0  # the number of final steps that belong to `stacked_head`
    batch_norm_mode: BatchNormMode = "stored"

    @property
    def stride(self) -> int:
        """The distance in pixels between two coarse logits."""
        return self.get_top_head().stride

    @property
    def teacher(self) -> "Network":
        """The previous step's network."""
        return self.clone(step_class_counts=self.step_class_counts[:-1], batch_norm_mode="stored")

    @nn.nowrap
    def remove_heads(self) -> "Network":
        """Return a network that can only encode, and is equal for all steps of a model."""
        return self.clone(step_class_counts=(), crop=0, stacked_head=None, stacked_step_count=0)

    @nn.nowrap
    def get_top_head(self) -> HeadSpec:
        """Return the spec of the head that holds the last step."""
        if not self.stacked_step_count:
            return HEADS[self.head]
        if self.stacked_head is None or not HEADS[self.stacked_head].stackable:
            raise InputError(f"The head {self.stacked_head} cannot be stacked on another head.")
        return HEADS[self.stacked_head]

    @nn.nowrap
    def get_head_steps(self) -> list[tuple[HeadSpec, tuple[int, ...]]]:
        """Return the spec and the step class counts of each head that has steps, the base head first."""
        base_step_count = len(self.step_class_counts) - self.stacked_step_count
        heads = [
            (HEADS[self.head], self.step_class_counts[:base_step_count]),
            (self.get_top_head(), self.step_class_counts[base_step_count:]),
        ]
        return [(spec, class_counts) for spec, class_counts in heads if class_counts]

    @nn.nowrap
    def create_encoder(self) -> nn.Module:
        """Create the encoder's module, configured for the base head."""
        options = EncoderOptions(
            compute_config=self._get_effective_compute_config(),
            batch_norm_mode=self.batch_norm_mode,
            output_stride=HEADS[self.head].encoder_stride,
            stage_count=HEADS[self.head].stages,
        )
        return BACKBONES[self.backbone].create_module(options, name=ENCODER_KEY)

    @nn.nowrap
    def create_head(self, spec: HeadSpec, step_class_counts: tuple[int, ...]) -> Head:
        """Create the module of the head `spec` for the steps with `step_class_counts`."""
        encoder = BACKBONES[self.backbone]
        stage_count = HEADS[self.head].stages
        return spec.module(
            step_class_counts=step_class_counts,
            width=encoder.head_width,
            crop=self.crop,
            map_strides=encoder.strides[:stage_count],
            map_widths=encoder.widths[:stage_count],
            compute_config=self._get_effective_compute_config(),
            batch_norm_mode=self.batch_norm_mode,
            name=spec.parameter_key,
        )

    @nn.nowrap
    def _get_effective_compute_config(self) -> ComputeConfig:
        return replace(self.compute_config, unroll=self.compute_config.unroll and BACKBONES[self.backbone].unroll_scans)

    @nn.compact
    def encode(self, images: Images, key: Array | None = None) -> list[Array]:
        """Return the encoder's maps of `images` before any final ReLU. A `key` enables drop path."""
        encoder = BACKBONES[self.backbone]
        _, height, width, _ = images.shape
        if height % encoder.input_multiple or width % encoder.input_multiple:
            raise InputError(
                f"The backbone {self.backbone} takes tiles whose side is a multiple of {encoder.input_multiple}, "
                f"not {width} x {height} pixels. Change --crop."
            )
        stage_count = HEADS[self.head].stages
        stages = self.create_encoder()(images, key)[:stage_count]
        widths = tuple(x.shape[-1] for x in stages)
        if widths != encoder.widths[:stage_count]:
            raise ValueError(f"The encoder {self.backbone} declares the widths {encoder.widths} but gives {widths}.")
        return stages

    @nn.compact
    def __call__(self, inputs: Images | EncodedImages, key: Array | None = None) -> Outputs:
        """Apply the network to `inputs`. A `key` enables drop path and dropout."""
        encoder = BACKBONES[self.backbone]
        encoder_key, head_key = (None, None) if key is None else jax.random.split(key)
        images, stages = inputs if isinstance(inputs, EncodedImages) else (inputs, self.encode(inputs, encoder_key))
        maps = encoder.activate_stages(stages)
        outputs, *stacked_outputs = (
            self.create_head(spec, class_counts)(images, _prepare_maps(encoder, spec, maps), head_key)
            for spec, class_counts in self.get_head_steps()
        )
        logits = combine_logits(outputs.logits, stacked_outputs[0].logits) if stacked_outputs else outputs.logits
        grid_shape = compute_grid_shape(images, self.stride)
        if logits.shape[2:] != grid_shape:  # the encoder has no map at the head's stride
            logits = upsample_logits(logits, grid_shape)
        return replace(outputs, logits=logits, coarse=logits, maps=maps, stages=stages)


def _prepare_maps(encoder: EncoderConfig, spec: HeadSpec, maps: list[Array]) -> list[Array]:
    return encoder.standardize_maps(maps) if spec.standardizes_maps else maps


def use_network_precision(network: Network) -> contextlib.AbstractContextManager:
    """Return a context in which the products of a float32 `network` are not reduced to TensorFloat-32 or bfloat16.

    A custom gradient is traced after the forward pass has returned, so the context must also enclose `jax.grad`.
    """
    is_float32 = network.compute_config.dtype == "float32"
    return jax.default_matmul_precision("highest") if is_float32 else contextlib.nullcontext()


def normalize_images(
    images: Num[Array, "b bands h w"], valid: Bool[Array, "b h w"], mean: ArrayLike, std: ArrayLike
) -> Images:
    """Standardize each band of the raw `images` with `mean` and `std`. Pixels that are not `valid` become 0."""
    return jnp.where(valid[..., None], (jnp.moveaxis(images, 1, -1).astype(jnp.float32) - mean) / std, 0)


def apply_network(network: Network, params: Params, images: Array | EncodedImages, key: Array | None = None) -> Outputs:
    """Apply a network.

    Args:
        network: The network.
        params: Its parameters. The encoder's are not needed if `images` are encoded.
        images: Normalized images, or the result of `encode_images`.
        key: Enables drop path and dropout.
    """
    with use_network_precision(network):
        outputs, collections = network.apply({"params": params}, images, key, mutable="statistics")
    return replace(outputs, statistics=dict(collections).get("statistics", {}))


def compute_logits(network: Network, params: Params, images: Array | EncodedImages, key: Array | None = None) -> Array:
    """Return the coarse logits (batch, channel, y, x). The arguments are those of `apply_network`."""
    return apply_network(network, params, images, key).logits


def encode_images(network: Network, params: Params, images: Array | EncodedImages) -> EncodedImages:
    """Apply the encoder of `network` with `params` and stored statistics, unless `images` are encoded already."""
    if isinstance(images, EncodedImages):
        return images
    with use_network_precision(network):
        stages = network.clone(batch_norm_mode="stored").apply({"params": params}, images, method=Network.encode)
    return EncodedImages(images, list(stages))  # type: ignore[arg-type]


def compute_feature_maps(network: Network, params: Params, images: Array | EncodedImages) -> list[Array]:
    """Return the feature maps that a head receives. The arguments are those of `encode_images`."""
    return BACKBONES[network.backbone].activate_stages(encode_images(network, params, images).stages)


def sample_head_features(
    network: Network, params: Params, encoded: EncodedImages, pixels: Integer[Array, "b n 2"]
) -> Array:
    """Return the inputs (batch, n, feature) of the top head's linear read-out.

    Args:
        network: A network whose top head has a linear read-out. Its classes do not affect the result.
        params: Its parameters. The read-out's and the encoder's are not needed.
        encoded: The result of `encode_images`.
        pixels: The row and column of each sample.
    """
    spec = network.get_top_head()
    maps = _prepare_maps(BACKBONES[network.backbone], spec, compute_feature_maps(network, params, encoded))
    variables = {"params": params[spec.parameter_key]}
    with use_network_precision(network):
        head = network.create_head(spec, ())
        return jnp.asarray(head.apply(variables, encoded.images, maps, pixels // spec.stride, method="sample_features"))


def merge_params(params: Params, changes: Params) -> Params:
    """Return `params` with the leaves of `changes` added or replaced."""
    return unflatten_dict(flatten_dict(params) | flatten_dict(changes))


def partition_params(params: Params, names: tuple[str, ...]) -> tuple[Params, Params]:
    """Split `params` into the leaves that are in no subtree with one of `names`, and those that are."""
    leaves = flatten_dict(params)
    selected = {path: leaf for path, leaf in leaves.items() if set(path) & set(names)}
    others = {path: leaf for path, leaf in leaves.items() if path not in selected}
    return unflatten_dict(others), unflatten_dict(selected)


@functools.lru_cache(maxsize=32)
def _trace_encoder(network: Network, config: EncoderConfig, spec: HeadSpec) -> tuple[EncodedImages, Params]:
    """Return the shapes of the encoder's outputs, and its variables. `config` and `spec` only key the cache."""
    side = math.lcm(32, config.input_multiple)
    images = jax.ShapeDtypeStruct((1, side, side, network.bands), jnp.float32)

    def initialize_encoder(x: Array) -> tuple:
        stages, variables = network.init_with_output(jax.random.key(0), x, method=Network.encode)
        return EncodedImages(x, stages), variables

    return jax.eval_shape(initialize_encoder, images)


@functools.lru_cache(maxsize=32)
def _trace_declarations(network: Network, config: EncoderConfig, spec: HeadSpec) -> dict:
    with disable_cpu_kernels():
        encoded, encoder_variables = _trace_encoder(network.remove_heads(), config, spec)
        head_variables = jax.eval_shape(lambda x: network.init(jax.random.key(0), x), encoded)
    return collect_declarations({**encoder_variables.get("params", {}), **head_variables["params"]})


def _get_declarations(network: Network) -> dict[tuple[str, ...], DeclaredParameter]:
    """Return each parameter's shape and group by path, without computing anything."""
    canonical = network.clone(compute_config=ComputeConfig(), batch_norm_mode="stored")
    return _trace_declarations(canonical, BACKBONES[network.backbone], HEADS[network.head])


def get_parameter_shapes(network: Network) -> Params:
    """Return the parameter tree of `network` with a `jax.ShapeDtypeStruct` at each leaf."""
    return unflatten_dict({path: declared.value for path, declared in _get_declarations(network).items()})


def get_parameter_groups(network: Network) -> Params:
    """Return the parameter tree of `network` with a `ParameterGroup` at each leaf."""
    return unflatten_dict({path: declared.group for path, declared in _get_declarations(network).items()})


def get_weight_decay_mask(network: Network, params: Params) -> Params:
    """Return whether weight decay applies to each leaf of `params`, a part of the parameters of `network`."""
    declarations = _get_declarations(network)
    return unflatten_dict({path: declarations[path].group.weight_decay for path in flatten_dict(params)})


def count_parameters(network: Network) -> int:
    """Count the scalar parameters of `network`. As in PyTorch, running statistics do not count."""
    declarations = _get_declarations(network).values()
    return sum(declared.value.size for declared in declarations if not declared.group.running_statistic)


def initialize_missing_params(network: Network, known: Params, seed: int) -> Params:
    """Return the complete parameters of a network.

    Args:
        network: The network.
        known: The leaves to keep: pretrained weights, or the previous step's parameters.
        seed: The seed of the initial values of all other leaves.
    """
    rng = np.random.default_rng(seed)
    shapes = get_parameter_shapes(network)
    for spec, class_counts in network.get_head_steps():
        if spec.parameter_key not in known:
            head = network.create_head(spec, class_counts)
            known = known | {spec.parameter_key: head.initialize_jointly(shapes[spec.parameter_key], rng)}
    known_leaves = flatten_dict(known)
    leaves = {
        path: known_leaves[path] if path in known_leaves else declared.group.initialize_leaf(declared.value.shape, rng)
        for path, declared in sorted(_get_declarations(network).items())
    }
    return unflatten_dict(leaves)


def cast_for_inference(network: Network, params: Params) -> Params:
    """Cast the large kernels in `params`, a frozen part of the parameters of `network`, to its compute dtype.

    The network then does not cast them in every call.
    """
    leaves = flatten_dict(params)
    dtype = network.compute_config.dtype
    if leaves and dtype != "float32":
        for path, declared in _get_declarations(network).items():
            if declared.group.low_precision and path in leaves:
                leaves[path] = leaves[path].astype(dtype, copy=False)
    return unflatten_dict(leaves)


def pad_class_capacity(network: Network, params: Params) -> tuple[Network, Params]:
    """Pad `network` and its `params` with unused classes, if its head supports that. Their logits come last."""
    spec = HEADS[network.head]
    if network.stacked_step_count or spec.pad_classes is None:
        return network, params
    head_params, capacity = spec.pad_classes(params[spec.parameter_key], sum(network.step_class_counts))
    return network.clone(step_class_counts=(capacity,)), params | {spec.parameter_key: head_params}
