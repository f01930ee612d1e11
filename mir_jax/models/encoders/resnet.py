"""ResNet (He et al., 2016) as torchvision and timm compute it, with the stride on the 3x3 convolution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.convolution import ConvNormActivation
from mir_jax.models.encoders.base import EncoderConfig, EncoderOptions
from mir_jax.models.encoders.state_dict import TensorReader, adapt_stem_kernel, rename_tensors, stack_blocks
from mir_jax.models.kernels.convolution import apply_max_pool
from mir_jax.models.kernels.primitives import FeatureMap
from mir_jax.models.layers import BatchNormMode, scan_blocks
from mir_jax.models.params import Params

# From Hugging Face's names to timm's.
_RENAMES = [
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.", "layer.0."),
    (r"^encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
]
_UNUSED_PATTERN = r"num_batches_tracked$|^(fc|classifier)\."


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(EncoderConfig):
    """One size of ResNet."""

    ends_in_relu: ClassVar[bool] = True
    width: int = 64  # of the stem
    depths: tuple[int, ...]
    bottleneck: bool = True

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(4 * 2**stage for stage in range(len(self.depths)))

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.get_block_layers(stage)[-1][0] for stage in range(len(self.depths)))

    def get_block_layers(self, stage: int) -> list[tuple[int, int]]:
        """Return the width and kernel size of each convolution in a block of `stage`."""
        width = self.width * 2**stage
        return [(width, 1), (width, 3), (4 * width, 1)] if self.bottleneck else [(width, 3)] * 2

    def create_module(self, options: EncoderOptions, name: str | None = None) -> nn.Module:
        return ResNet(self, options, name=name)

    def load_params(self, state_dict: Mapping[str, np.ndarray], band_count: int) -> Params:
        """Convert the Hugging Face, timm or torchvision layout."""
        reader = TensorReader(rename_tensors(state_dict, _RENAMES, _UNUSED_PATTERN))
        stem = read_conv_norm(reader, "conv1", "bn1", (self.width, 3, 7, 7))
        params: Params = {"stem": stem | {"kernel": adapt_stem_kernel(stem["kernel"], band_count)}}
        input_width = self.width
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            layers = self.get_block_layers(stage)
            params[f"entry{stage}"] = _read_block(reader, f"layer{stage + 1}.0", input_width, layers)
            if depth > 1:
                blocks = [_read_block(reader, f"layer{stage + 1}.{i}", width, layers) for i in range(1, depth)]
                params[f"stage{stage}"] = stack_blocks(blocks)
            input_width = width
        reader.check_complete()
        return params


class ResNetBlock(nn.Module):
    """Takes and returns a feature map before its ReLU, which is what PLOP distills."""

    layers: Sequence[tuple[int, int]]  # the width and kernel size of each convolution
    batch_norm_mode: BatchNormMode
    stride: int = 1
    dilations: tuple[int, int] = (1, 1)  # of the first 3x3 convolution, and of any after it

    @nn.compact
    def __call__(self, x: FeatureMap, _: None = None) -> tuple[Array, None]:
        x = jax.nn.relu(x)
        y = x
        strided_index = [kernel_size for _, kernel_size in self.layers].index(3)
        for i, (width, kernel_size) in enumerate(self.layers):
            y = ConvNormActivation(
                width,
                kernel_size,
                self.batch_norm_mode,
                stride=self.stride if i == strided_index else 1,
                dilation=self.dilations[i > strided_index],
                activate=i < len(self.layers) - 1,
                name=f"unit{i}",
            )(y)
        width = y.shape[-1]
        if self.stride > 1 or x.shape[-1] != width:
            x = ConvNormActivation(width, 1, self.batch_norm_mode, self.stride, activate=False, name="shortcut")(x)
        return x + y, None


class ResNet(nn.Module):
    """Returns each stage's feature map before its final ReLU."""

    config: ResNetConfig
    options: EncoderOptions

    @nn.compact
    def __call__(self, images: Float[Array, "b h w bands"], key: Array | None = None) -> list[Array]:
        mode = self.options.batch_norm_mode
        x = images.astype(self.options.compute_config.dtype)
        x = apply_max_pool(ConvNormActivation(self.config.width, 7, mode, stride=2, name="stem")(x))
        maps = []
        previous_dilation = 1
        for stage, depth in enumerate(self.config.depths[: self.options.stage_count]):
            layers = self.config.get_block_layers(stage)
            dilation = max(1, self.config.strides[stage] // self.options.output_stride)
            stride = 2 if stage and dilation == 1 else 1
            x, _ = ResNetBlock(layers, mode, stride, (previous_dilation, dilation), name=f"entry{stage}")(x)
            if depth > 1:
                blocks = scan_blocks(ResNetBlock, depth - 1, self.options.compute_config)
                x, _ = blocks(layers, mode, 1, (dilation, dilation), name=f"stage{stage}")(x, None)
            maps.append(x)
            previous_dilation = dilation
        return maps


def read_conv_norm(reader: TensorReader, conv_name: str, norm_name: str, shape: tuple[int, ...]) -> Params:
    """Read the parameters of a `ConvNormActivation`.

    Args:
        reader: The state dict.
        conv_name: The convolution's name in it.
        norm_name: The batch norm's name in it.
        shape: The kernel's shape in PyTorch's order: (output channel, input channel, y, x).
    """
    kernel = reader.read_tensor(f"{conv_name}.weight", *shape).transpose(2, 3, 1, 0)
    statistics = {
        "mean": reader.read_tensor(f"{norm_name}.running_mean", shape[0]),
        "variance": reader.read_tensor(f"{norm_name}.running_var", shape[0]),
    }
    return {"kernel": kernel, "norm": reader.read_norm(norm_name, shape[0]) | statistics}


def _read_block(reader: TensorReader, name: str, input_width: int, layers: list[tuple[int, int]]) -> Params:
    block = {}
    output_width = layers[-1][0]
    if input_width != output_width:
        shape = (output_width, input_width, 1, 1)
        block["shortcut"] = read_conv_norm(reader, f"{name}.downsample.0", f"{name}.downsample.1", shape)
    for i, (width, kernel_size) in enumerate(layers):
        shape = (width, input_width, kernel_size, kernel_size)
        block[f"unit{i}"] = read_conv_norm(reader, f"{name}.conv{i + 1}", f"{name}.bn{i + 1}", shape)
        input_width = width
    return block
