"""The encoder contract. A new encoder subclasses `EncoderConfig` and adds one line to `registry.BACKBONES`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array

from mir_jax.models.compute import ComputeConfig
from mir_jax.models.kernels.primitives import materialize, to_float32
from mir_jax.models.layers import BatchNormMode
from mir_jax.models.params import Params


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """What a network requests of its encoder. An encoder may ignore any of it."""

    compute_config: ComputeConfig = ComputeConfig()
    batch_norm_mode: BatchNormMode = "stored"
    output_stride: int = 32  # an encoder that can dilate does so instead of downsampling beyond this stride
    stage_count: int | None = None  # the head reads only this many maps, so later stages need no parameters


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ABC):
    """One encoder: its properties, its module and its weight converter."""

    # If true, the module returns its maps before their final ReLU, and they are not normalized.
    ends_in_relu: ClassVar[bool] = False
    weights: str  # the default hub id, or "none"
    # The RGB normalization of the pretrained weights, for values from 0 to 255. The default is ImageNet's.
    pixel_mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    pixel_std: tuple[float, ...] = (58.395, 57.12, 57.375)
    input_multiple: int = 1  # the input's height and width must be multiples of this
    head_width: int = 512
    learning_rate: float = 6e-5  # the default
    unroll_scans: bool = True  # false for a small network, whose compile time exceeds its run time

    @property
    @abstractmethod
    def strides(self) -> tuple[int, ...]:
        """The stride of each feature map without dilation, in non-decreasing order."""

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The channel count of each feature map."""

    @abstractmethod
    def create_module(self, options: EncoderOptions, name: str | None = None) -> nn.Module:
        """Create a module that maps (images, key) to a list of (batch, y, x, channel) feature maps.

        The module declares its parameters with `params.declare_parameter`. Its key is None outside training.

        Args:
            options: The network's requests.
            name: The module's name.
        """

    @abstractmethod
    def load_params(self, state_dict: Mapping[str, np.ndarray], band_count: int) -> Params:
        """Convert pretrained weights to the module's parameters. Leaves that are left out get initial values.

        Args:
            state_dict: The tensors of a PyTorch model, by name.
            band_count: The number of input bands.

        Raises:
            InputError: If a tensor is missing, has the wrong shape or is not used.
        """

    def activate_stages(self, stages: list[Array]) -> list[Array]:
        """Apply the final ReLU, if there is one, to the module's outputs `stages`."""
        return [jax.nn.relu(x) for x in stages] if self.ends_in_relu else stages

    def standardize_maps(self, maps: list[Array]) -> list[Array]:
        """Standardize each pixel of unnormalized `maps`, so that the last does not dominate their concatenation."""
        if not self.ends_in_relu:
            return maps
        return [materialize(jax.nn.standardize(to_float32(x)).astype(x.dtype)) for x in maps]
