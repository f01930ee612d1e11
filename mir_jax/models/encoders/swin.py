"""The Swin Transformer (Liu et al., 2021) as MMSegmentation computes it: pad, then roll, at every input size."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.encoders.base import EncoderConfig, EncoderOptions
from mir_jax.models.encoders.state_dict import TensorReader, adapt_stem_kernel, rename_tensors, stack_blocks
from mir_jax.models.kernels.attention import WINDOW_SIZE, WindowLayout, apply_window_attention, create_window_layout
from mir_jax.models.kernels.dense import apply_dense
from mir_jax.models.kernels.gelu import apply_gelu
from mir_jax.models.kernels.primitives import Rows, add_residual, extract_patches
from mir_jax.models.layers import KernelAndBias, LayerNorm, draw_drop_path_factors, scan_blocks
from mir_jax.models.params import POSITION_BIAS, TRANSFORMER_KERNEL, Params, declare_parameter

PATCH_SIZE = 4
WINDOW_SHIFT = 3
_RELATIVE_POSITION_COUNT = (2 * WINDOW_SIZE - 1) ** 2

# From Hugging Face's names, as saved and as `transformers` 5 holds them in memory, to timm's.
_RENAMES = [
    (r"^swin\.", ""),
    (r"^encoder\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(?:self\.(q|k|v)(?:uery|ey|alue)|(q|k|v)_proj)\.", r"attn.\1\2."),
    (r"attention\.(self|relative_position_bias)\.", "attn."),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
]
# Buffers, the classifier and its norm, and the stages' output norms, which start at scale 1 and bias 0.
_UNUSED_PATTERN = r"relative_position_index$|attn_mask$|^(head|classifier|norm|layernorm|hidden_states_norms)\."


@dataclass(frozen=True, kw_only=True)
class SwinConfig(EncoderConfig):
    """One size of Swin."""

    width: int  # of the first stage
    depths: tuple[int, ...]
    head_counts: tuple[int, ...]
    drop_path_rate: float

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(PATCH_SIZE * 2**stage for stage in range(len(self.depths)))

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.width * 2**stage for stage in range(len(self.depths)))

    def create_module(self, options: EncoderOptions, name: str | None = None) -> nn.Module:
        return Swin(self, options, name=name)

    def load_params(self, state_dict: Mapping[str, np.ndarray], band_count: int) -> Params:
        """Convert the Hugging Face, timm or Microsoft layout. The stages' output norms are left out."""
        reader = TensorReader(_rename_to_timm(state_dict))
        stem = reader.read_tensor("patch_embed.proj.weight", self.width, 3, PATCH_SIZE, PATCH_SIZE)
        params: Params = {
            "stem": {
                "kernel": adapt_stem_kernel(stem.transpose(2, 3, 1, 0), band_count).reshape(-1, self.width),
                "bias": reader.read_tensor("patch_embed.proj.bias", self.width),
            },
            "stem_norm": reader.read_norm("patch_embed.norm", self.width),
        }
        for stage, (depth, width, head_count) in enumerate(
            zip(self.depths, self.widths, self.head_counts, strict=True)
        ):
            blocks = [_read_block(reader, f"layers.{stage}.blocks.{i}", width, head_count) for i in range(depth)]
            params[f"stage{stage}"] = stack_blocks(blocks)
            if stage:
                norm = reader.read_norm(f"layers.{stage}.downsample.norm", 2 * width)
                reduction = reader.read_tensor(f"layers.{stage}.downsample.reduction.weight", width, 2 * width)
                params[f"merge{stage}_norm"] = jax.tree.map(_transpose_patch_order, norm)
                params[f"merge{stage}"] = _transpose_patch_order(reduction.T)
        reader.check_complete()
        return params


def _declare_linear(name: str, input_width: int, output_width: int) -> tuple[Array, Array]:
    return KernelAndBias((input_width, output_width), TRANSFORMER_KERNEL, name=name)()


class SwinBlock(nn.Module):
    """Window attention and an MLP. The shift is part of the layout, so one scan serves every block of a stage."""

    head_count: int

    @nn.compact
    def __call__(self, x: Rows, inputs: tuple[WindowLayout, Array]) -> tuple[Array, None]:
        layout, drop_factors = inputs
        width = x.shape[-1]
        x = add_residual(x, self.apply_attention(LayerNorm(name="norm1")(x), layout), drop_factors[0])
        hidden = apply_gelu(apply_dense(LayerNorm(name="norm2")(x), *_declare_linear("fc1", width, 4 * width)))
        return add_residual(x, apply_dense(hidden, *_declare_linear("fc2", 4 * width, width)), drop_factors[1]), None

    @nn.nowrap
    def apply_attention(self, x: Array, layout: WindowLayout) -> Array:
        """Attend among the tokens `x` within the windows of `layout`.

        Swin projects after padding, so a padded token's key and value are the biases. A bias on every key does not
        change the softmax, and a bias on every value passes through it. So only real tokens are projected, padding
        stays zero, and the value bias is added to the output.
        """
        width = x.shape[-1]
        kernel, bias = _declare_linear("qkv", width, 3 * width)
        table = declare_parameter(self, "position_bias", (_RELATIVE_POSITION_COUNT, self.head_count), POSITION_BIAS)
        output_kernel, output_bias = _declare_linear("proj", width, width)
        query_kernel, key_kernel, value_kernel = jnp.split(kernel, 3, axis=1)
        query_bias, _, value_bias = jnp.split(bias, 3)
        scale = (width // self.head_count) ** -0.5
        query = apply_dense(x, query_kernel * scale, query_bias * scale)
        y = apply_window_attention(query, apply_dense(x, key_kernel), apply_dense(x, value_kernel), table, layout)
        return apply_dense(y, output_kernel, output_bias + jnp.matmul(value_bias, output_kernel, precision="highest"))


class Swin(nn.Module):
    """Returns each stage's normalized feature map."""

    config: SwinConfig
    options: EncoderOptions

    @nn.compact
    def __call__(self, images: Float[Array, "b h w bands"], key: Array | None = None) -> list[Array]:
        config = self.config
        x, grid_shape = extract_patches(images.astype(self.options.compute_config.dtype), PATCH_SIZE)
        x = LayerNorm(name="stem_norm")(apply_dense(x, *_declare_linear("stem", x.shape[-1], config.width)))
        drop_factors = draw_drop_path_factors(key, config.drop_path_rate, sum(config.depths), len(images))
        maps = []
        for stage, depth in enumerate(config.depths[: self.options.stage_count]):
            if stage:
                x, grid_shape = extract_patches(x.reshape(*grid_shape, -1), 2)
                kernel = declare_parameter(self, f"merge{stage}", (x.shape[1], x.shape[1] // 2), TRANSFORMER_KERNEL)
                x = apply_dense(LayerNorm(name=f"merge{stage}_norm")(x), kernel)
            layout_pair = [create_window_layout(*grid_shape[1:], shift) for shift in (0, WINDOW_SHIFT)]
            layouts = jax.tree.map(lambda *tables: np.stack(tables), *layout_pair * (depth // 2))
            blocks = scan_blocks(SwinBlock, depth, self.options.compute_config)
            x, _ = blocks(config.head_counts[stage], name=f"stage{stage}")(x, (layouts, drop_factors[:depth]))
            drop_factors = drop_factors[depth:]
            maps.append(LayerNorm(name=f"output{stage}_norm")(x).reshape(*grid_shape, -1))
        return maps


def _rename_to_timm(state_dict: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors = rename_tensors(state_dict, _RENAMES, _UNUSED_PATTERN)
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [name.replace(".attn.q.", f".attn.{part}.") for part in "qkv"]
        if all(part in tensors for part in parts):
            tensors[name.replace(".attn.q.", ".attn.qkv.")] = np.concatenate([tensors.pop(part) for part in parts])
    if "layers.0.downsample.reduction.weight" in tensors:  # timm numbers a patch merge with the following stage
        return {
            re.sub(r"(\d+)\.downsample", lambda match: f"{int(match[1]) + 1}.downsample", name): tensor
            for name, tensor in tensors.items()
        }
    return tensors


def _read_block(reader: TensorReader, name: str, width: int, head_count: int) -> Params:
    table_name = f"{name}.attn.relative_position_bias_table"
    return {
        "norm1": reader.read_norm(f"{name}.norm1", width),
        "qkv": reader.read_linear(f"{name}.attn.qkv", width, 3 * width),
        "position_bias": reader.read_tensor(table_name, _RELATIVE_POSITION_COUNT, head_count),
        "proj": reader.read_linear(f"{name}.attn.proj", width, width),
        "norm2": reader.read_norm(f"{name}.norm2", width),
        "fc1": reader.read_linear(f"{name}.mlp.fc1", width, 4 * width),
        "fc2": reader.read_linear(f"{name}.mlp.fc2", 4 * width, width),
    }


def _transpose_patch_order(x: np.ndarray) -> np.ndarray:
    """PyTorch orders a merged 2x2 patch by column, and `extract_patches` by row."""
    return x.reshape(2, 2, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
