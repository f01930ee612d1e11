"""A head without gradient training: fixed random features at several scales, and a linear read-out.

Ridge regression fits the read-out (`methods/quick.py`), so a new class costs one column.
"""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from mir_jax.models.heads.base import Head, HeadSpec
from mir_jax.models.kernels.dense import apply_dense
from mir_jax.models.kernels.primitives import concatenate_channels, materialize
from mir_jax.models.layers import KernelAndBias, Outputs
from mir_jax.models.params import BIAS, TRANSFORMER_KERNEL, Params, declare_parameter
from mir_jax.models.resize import compute_grid_shape, create_resize_matrix, resize

STRIDE = 4
SHARPNESS = 6.0  # the factor from scores, which are near 0 or 1, to logits


@dataclass(frozen=True)
class FeatureGroup:
    """One group of random features. Its name, width and pooling are part of the stored format."""

    stride: int  # it is computed on the grid of the coarsest map within this stride, or else of the finest map
    map_weights: tuple[float, ...]  # of the maps at strides 4, 8, 16 and 32; if empty, it reads the image's bands
    width_factor: int  # its width, in multiples of the head's
    pool_size: int = 1  # it is then averaged over this many cells per side
    gain: float = 1.0  # larger features are penalized less, and are therefore preferred where labels are few

    def get_map_weights(self, strides: tuple[int, ...]) -> list[float]:
        """Return the weights of the leading maps, among those with `strides`, that this group reads.

        A map has the weight of the nearest listed stride. The finest maps are read even if none is listed for them.
        """
        levels = [min(max(round(math.log2(stride / 4)), 0), 3) for stride in strides]
        weights = [self.map_weights[level] for level in levels if level < len(self.map_weights)]
        return weights or [1.0] * levels.count(levels[0])


FEATURE_GROUPS = {
    "objects": FeatureGroup(16, (0.7, 1.0, 1.0, 0.5), 4),
    "context": FeatureGroup(16, (1.0, 1.0, 0.7), 1, pool_size=8, gain=2.0),
    "detail": FeatureGroup(4, (1.0, 1.0, 0.7), 2),
    # Used only with more than three bands, which a pretrained stem hardly separates.
    "spectrum": FeatureGroup(4, (), 1, gain=6.0),
}


def _sample_resized(
    x: Float[Array, "b h w c"], cells: Integer[Array, "b n 2"], grid_shape: tuple[int, ...]
) -> Float[Array, "b n c"]:
    """Return the values at `cells` of `x` resized to `grid_shape`, without computing the others."""
    if x.shape[1:3] == grid_shape:
        return jax.vmap(lambda sample, indices: sample[indices[:, 0], indices[:, 1]])(x, cells)
    row_weights = jnp.asarray(create_resize_matrix(x.shape[1], grid_shape[0], "smooth"))[cells[..., 0]]
    column_weights = jnp.asarray(create_resize_matrix(x.shape[2], grid_shape[1], "smooth"))[cells[..., 1]]
    weights = materialize((row_weights[..., None] * column_weights[..., None, :]).astype(x.dtype))
    return weights.reshape(*cells.shape[:2], -1) @ x.reshape(len(x), -1, x.shape[-1])


class RidgeHead(Head):
    """Logits at stride 4. Channel 0 stands for everything that is none of this head's classes."""

    @nn.compact
    def __call__(self, images: Array, maps: list[Array], key: Array | None = None) -> Outputs:
        groups = self.compute_groups(images, maps, None)
        boundaries = np.cumsum([features.shape[-1] for features in groups])
        shape = (int(boundaries[-1]), sum(self.step_class_counts) + 1)
        readouts = jnp.split(declare_parameter(self, "readout", shape, BIAS), boundaries[:-1])
        scores = jnp.zeros(())
        for features, readout in zip(groups, readouts, strict=True):
            part = jnp.matmul(features, materialize(readout.astype(features.dtype)), preferred_element_type=jnp.float32)
            scores += resize(part, compute_grid_shape(images, STRIDE), "smooth")
        return Outputs(logits=jnp.moveaxis(SHARPNESS * scores, -1, 1))

    @nn.compact
    def sample_features(self, images: Array, maps: list[Array], cells: Array) -> Array:
        return jnp.concatenate(self.compute_groups(images, maps, cells), axis=-1)

    @nn.nowrap
    def compute_groups(self, images: Array, maps: list[Array], cells: Array | None) -> list[Array]:
        """Return each feature group for `images` and their `maps`: on its own grid, or at `cells` of the output."""
        output_shape = compute_grid_shape(images, STRIDE)
        groups = []
        for name, group in FEATURE_GROUPS.items():
            if group.map_weights:
                sources = maps[: len(group.get_map_weights(self.map_strides))]
                grid_index = max(sum(stride <= group.stride for stride in self.map_strides) - 1, 0)
            elif images.shape[-1] > 3:
                sources = [resize(images.astype(maps[0].dtype), output_shape)]
                grid_index = 0
            else:
                continue
            grid_shape = sources[grid_index].shape[1:3]
            # On the output's own grid, sampling first saves computing the features of all other cells.
            samples_first = cells is not None and grid_shape == output_shape and group.pool_size == 1
            features = self.project_sources(name, sources, grid_shape, cells if samples_first else None)
            if group.pool_size > 1:
                features = resize(features, tuple(max(1, size // group.pool_size) for size in grid_shape), "smooth")
            groups.append(
                features if cells is None or samples_first else _sample_resized(features, cells, output_shape)
            )
        return groups

    @nn.nowrap
    def project_sources(
        self, name: str, sources: list[Array], grid_shape: tuple[int, ...], cells: Array | None
    ) -> Array:
        """Apply the random layer `name` to `sources` resized to `grid_shape`: at `cells`, or everywhere if None."""
        shape = (sum(x.shape[-1] for x in sources), FEATURE_GROUPS[name].width_factor * self.width)
        kernel, bias = KernelAndBias(shape, TRANSFORMER_KERNEL, name=name)()
        if cells is None:
            # Resizing commutes with the kernel, so coarser maps are projected first, on their fewer cells.
            coarse = [x for x in sources if x.shape[1] < grid_shape[0]]
            aligned = [resize(x, grid_shape, "smooth") for x in sources[: len(sources) - len(coarse)]]
        else:
            coarse = []
            aligned = [_sample_resized(x, cells, grid_shape) for x in sources]
        inputs = [concatenate_channels(aligned), *coarse]
        kernels = jnp.split(kernel, np.cumsum([x.shape[-1] for x in inputs[:-1]], dtype=int))
        total, *coarse_terms = (
            apply_dense(x.reshape(-1, len(part)), part).reshape(*x.shape[:-1], -1)
            for x, part in zip(inputs, kernels, strict=True)
        )
        total += sum(resize(term, grid_shape) for term in coarse_terms)
        return materialize(jax.nn.relu(total + bias).astype(total.dtype))

    @nn.nowrap
    def initialize_jointly(self, shapes: Params, rng: np.random.Generator) -> Params:
        """Draw the random layers. The first feature is a constant 1, from which the read-out predicts background."""
        params: Params = {}
        for name, group in FEATURE_GROUPS.items():
            if name not in shapes:
                continue
            input_width, output_width = shapes[name]["kernel"].shape
            weights = np.array(group.get_map_weights(self.map_strides) if group.map_weights else [1])
            widths = self.map_widths[: len(weights)] if group.map_weights else (input_width,)
            row_scales = np.repeat(weights / np.sqrt(widths), widths) / np.linalg.norm(weights)
            kernel = group.gain * row_scales[:, None] * rng.standard_normal((input_width, output_width))
            bias = group.gain * rng.normal(0.7, 0.5, output_width)
            if not params:
                kernel[:, 0] = 0
                bias[0] = 1
            params[name] = {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
        readout = np.zeros(shapes["readout"].shape, np.float32)
        readout[0, 0] = 1
        return params | {"readout": readout}


RIDGE_SPEC = HeadSpec(RidgeHead, "ridge", STRIDE, standardizes_maps=True, parameter_key="ridge", stackable=True)
