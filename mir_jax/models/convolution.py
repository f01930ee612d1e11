"""Convolutional layers on (batch, y, x, channel) maps, with PyTorch's conventions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from mir_jax.models.kernels.convolution import convolve
from mir_jax.models.kernels.normalization import scale_and_shift
from mir_jax.models.kernels.primitives import FeatureMap, materialize, sum_columns
from mir_jax.models.layers import BatchNormMode
from mir_jax.models.params import (
    CONVOLUTION_KERNEL,
    NORM_BIAS,
    NORM_SCALE,
    RUNNING_MEAN,
    RUNNING_VARIANCE,
    declare_parameter,
)

MOMENTUM = 0.1
EPSILON = 1e-5


def apply_channel_dropout(x: FeatureMap, rate: float, key: Array | None) -> Array:
    """Drop each channel of each sample of `x` with probability `rate`. If `key` is None, return `x`."""
    if key is None or not rate:
        return x
    return (x * jax.random.bernoulli(key, 1 - rate, (len(x), 1, 1, x.shape[-1])) / (1 - rate)).astype(x.dtype)


class BatchNorm(nn.Module):
    """Batch normalization over the whole sharded batch, so that the device count does not change the result.

    The running statistics are leaves of the parameters. Their next values go to the collection `statistics`.
    """

    batch_norm_mode: BatchNormMode

    @nn.compact
    def __call__(self, x: FeatureMap) -> Array:
        scale = declare_parameter(self, "scale", x.shape[-1:], NORM_SCALE)
        bias = declare_parameter(self, "bias", x.shape[-1:], NORM_BIAS)
        running_mean = declare_parameter(self, "mean", x.shape[-1:], RUNNING_MEAN)
        running_variance = declare_parameter(self, "variance", x.shape[-1:], RUNNING_VARIANCE)
        rows = materialize(x.reshape(-1, x.shape[-1]))
        row_count = len(rows)
        if self.batch_norm_mode == "stored" or row_count == 1:  # one value has no variance
            mean, variance = jax.lax.stop_gradient((running_mean, running_variance))
        else:
            mean = sum_columns(rows) / row_count
            variance = sum_columns(jnp.square(rows - mean)) / row_count
            if self.batch_norm_mode == "batch":
                unbiased = variance * row_count / (row_count - 1)
                self.put_variable("statistics", "mean", running_mean + MOMENTUM * (mean - running_mean))
                self.put_variable("statistics", "variance", running_variance + MOMENTUM * (unbiased - running_variance))
            else:
                inverse_std = jax.lax.rsqrt(running_variance + EPSILON)
                bias = bias + scale * jax.lax.stop_gradient((mean - running_mean) * inverse_std)
                scale = scale * jax.lax.stop_gradient(jnp.sqrt(variance + EPSILON) * inverse_std)
        factor = scale * jax.lax.rsqrt(variance + EPSILON)
        return scale_and_shift(rows, factor, bias - mean * factor).reshape(x.shape)


class ConvNormActivation(nn.Module):
    """A convolution to `width` channels, batch norm and, if `activate`, ReLU."""

    width: int
    kernel_size: int
    batch_norm_mode: BatchNormMode
    stride: int = 1
    dilation: int = 1
    activate: bool = True

    @nn.compact
    def __call__(self, x: FeatureMap) -> Array:
        shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.width)
        kernel = declare_parameter(self, "kernel", shape, CONVOLUTION_KERNEL)
        y = convolve(x, kernel, stride=self.stride, dilation=self.dilation)
        y = BatchNorm(self.batch_norm_mode, name="norm")(y)
        return jax.nn.relu(y) if self.activate else y
