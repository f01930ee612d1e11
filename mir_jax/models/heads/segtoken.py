"""MiR's head: one SegToken and one ConvBlock per step, and interaction blocks that all steps share (section 3.2)."""

import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.heads.base import SHARED_RATE_FACTOR, Head, HeadSpec
from mir_jax.models.heads.decoders import Decoder
from mir_jax.models.heads.interaction import TOKEN_WIDTH, Interaction
from mir_jax.models.kernels.dense import apply_dense
from mir_jax.models.kernels.grouped_convolution import ChannelLayout, convolve_grouped
from mir_jax.models.kernels.primitives import concatenate_channels, materialize, to_float32
from mir_jax.models.layers import KernelAndBias, LayerNorm, Outputs, draw_drop_path_factors, scan_blocks
from mir_jax.models.params import CONVOLUTION_KERNEL, EMBEDDING, FLOAT32_KERNEL, Params, declare_parameter
from mir_jax.models.resize import compute_grid_shape, resize

STRIDE = 16
BLOCK_COUNT = 4
DROP_PATH_RATE = 0.1
TOKEN_RATE_FACTOR = 30.0
NEW_OUTPUT_RATE_FACTOR = 100.0


class ConvBlock(nn.Module):
    """Turns a token into the logits of `class_count` classes.

    StructToken's block normalizes `class_count` channels in the middle, which for one class gives a constant.
    Here the middle keeps the token's width.
    """

    class_count: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w 7"]) -> Float[Array, "b h w k"]:
        y = x
        for i, width in enumerate((TOKEN_WIDTH, self.class_count), 1):
            kernel, bias = KernelAndBias((3, 3, TOKEN_WIDTH, width), FLOAT32_KERNEL, name=f"conv{i}")()
            y = LayerNorm(1e-6, activate=True, name=f"norm{i}")(y.reshape(-1, TOKEN_WIDTH))
            y = convolve_grouped(y.reshape(x.shape), kernel) + bias
        kernel, bias = KernelAndBias((TOKEN_WIDTH, self.class_count), FLOAT32_KERNEL, name="skip")()
        return y + x @ kernel + bias


class SegTokenHead(Head):
    """Logits at stride 16. `crop` fixes the tokens' size, and they are resized for any other input size."""

    decoder: type[Decoder] | None = None  # gives the features in place of the fusion of all maps (Table 7)
    block: type[Interaction] = Interaction

    @nn.compact
    def __call__(self, images: Array, maps: list[Array], key: Array | None = None) -> Outputs:
        batch_size = len(images)
        step_count = len(self.step_class_counts)
        grid_shape = compute_grid_shape(images, STRIDE)
        features = self.fuse_maps(maps, grid_shape)
        token_shape = (self.crop // STRIDE, self.crop // STRIDE, TOKEN_WIDTH)
        tokens = jnp.stack(
            [declare_parameter(self, f"token{i + 1}", token_shape, EMBEDDING) for i in range(step_count)]
        )
        tokens = resize(tokens, grid_shape, "bicubic").astype(features.dtype).reshape(step_count, -1, TOKEN_WIDTH)

        # All tokens form one batch. Those of one image are adjacent, so that the batch still shards by image.
        layout = ChannelLayout(TOKEN_WIDTH + features.shape[1], 1, grid_shape)
        padded_features = materialize(layout.arrange_channels(jnp.pad(features, ((0, 0), (TOKEN_WIDTH, 0)))))
        padded_tokens = materialize(layout.arrange_channels(tokens))
        x = materialize(padded_features.reshape(batch_size, 1, -1, layout.padded_width) + padded_tokens)
        blocks = scan_blocks(self.block, BLOCK_COUNT, self.compute_config)(layout, name="interactions")
        drop_factors = draw_drop_path_factors(key, DROP_PATH_RATE, BLOCK_COUNT, batch_size * step_count)
        x, block_tokens = blocks(x.reshape(-1, layout.padded_width), drop_factors)

        tokens = to_float32(x[:, :TOKEN_WIDTH]).reshape(batch_size, step_count, *grid_shape, TOKEN_WIDTH)
        logits = [
            ConvBlock(count + (i == 0), name=f"output{i + 1}")(tokens[:, i])
            for i, count in enumerate(self.step_class_counts)
        ]
        responses = to_float32(block_tokens).sum(-1).reshape(BLOCK_COUNT, batch_size, step_count, *grid_shape)
        return Outputs(
            logits=jnp.moveaxis(jnp.concatenate(logits, axis=-1), -1, 1),
            features=features.reshape(batch_size, *grid_shape, -1),
            responses=jnp.moveaxis(responses, 0, 2),
        )

    @nn.nowrap
    def fuse_maps(self, maps: list[Array], grid_shape: tuple[int, int]) -> Array:
        """Reduce `maps` to one row of features for each cell of `grid_shape`."""
        if self.decoder:
            x = resize(self.decoder(self.width, self.batch_norm_mode, name="decoder")(maps), grid_shape)
            return materialize(x.reshape(-1, x.shape[-1]))
        x = concatenate_channels([resize(x, grid_shape).reshape(-1, x.shape[-1]) for x in maps])
        return materialize(apply_dense(x, *KernelAndBias((x.shape[-1], self.width), CONVOLUTION_KERNEL, name="fuse")()))


def _split_background(head: Params, step_class_counts: tuple[int, ...]) -> Params:
    """The new token and ConvBlock copy the first step's, so the old classes' probabilities do not change."""
    step = len(step_class_counts)
    new_count = step_class_counts[-1]
    first = jax.tree.map(np.array, head["output1"])
    first["skip"]["bias"][0] -= math.log(new_count + 1)
    output_layers = {name: first[name] for name in ("conv2", "skip")}
    new = first | jax.tree.map(lambda leaf: np.repeat(leaf[..., :1], new_count, axis=-1), output_layers)
    return head | {"output1": first, f"output{step}": new, f"token{step}": head["token1"]}


def _initialize_near_identity(block: Params) -> Params:
    """Return `block` with each grouped 3x3 kernel scaled by 0.1, and the identity as its center tap."""
    block = {name: _initialize_near_identity(part) if isinstance(part, dict) else part for name, part in block.items()}
    if "conv2" in block:
        kernel = 0.1 * np.asarray(block["conv2"]["kernel"])
        group_size, width = kernel.shape[-2:]
        kernel[:, 1, 1] = np.tile(np.eye(group_size), width // group_size)
        block["conv2"]["kernel"] = kernel
    return block


def _apply_tuned_initialization(head: Params, step: int, rng: np.random.Generator) -> Params:
    """Change a step's initial values so that a short run suffices. The paper has none of this.

    With random output layers, the loss falls fastest by destroying the shared blocks, so those layers start small and
    new classes start improbable. Tokens of zero-mean noise look alike to the shared blocks, so each later token gets
    a random mean. Random 3x3 kernels blur thin objects, so they start near the identity.
    """
    output = jax.tree.map(np.array, head[f"output{step}"])
    output["conv2"]["kernel"] *= 0.1
    output["skip"]["kernel"] *= 0.1
    if step == 1:
        return head | {"output1": output, "interactions": _initialize_near_identity(head["interactions"])}
    output["skip"]["bias"] -= 2
    token = head[f"token{step}"] + rng.standard_normal(TOKEN_WIDTH, np.float32)
    return head | {f"output{step}": output, f"token{step}": token}


def _get_tuned_rate_factor(name: str, step: int) -> float:
    if name.startswith("output"):
        return NEW_OUTPUT_RATE_FACTOR if name == f"output{step}" else 1.0
    return TOKEN_RATE_FACTOR if name.startswith("token") else SHARED_RATE_FACTOR


def create_segtoken_spec(
    decoder: type[Decoder] | None = None, encoder_stride: int = 32, *, block: type[Interaction] = Interaction
) -> HeadSpec:
    """Create the spec of a `SegTokenHead`.

    Args:
        decoder: The class of a decoder to use in place of the fusion of all feature maps.
        encoder_stride: The stride beyond which the encoder dilates.
        block: The class of the interaction blocks.
    """
    return HeadSpec(
        partial(SegTokenHead, decoder=decoder, block=block),
        "tokens",
        STRIDE,
        encoder_stride,
        standardizes_maps=decoder is None,
        split_background=_split_background,
        apply_tuned_initialization=_apply_tuned_initialization,
        get_tuned_rate_factor=_get_tuned_rate_factor,
    )
