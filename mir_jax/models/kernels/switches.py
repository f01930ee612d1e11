"""Select the optimized or the reference form of each operation while a program is traced."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

import jax

from mir_jax.runtime.sharding import is_cpu_backend

KernelName = Literal[
    "barriers",
    "column_sums",
    "matmul_gradient",
    "chunked_product",
    "bias_gradient",
    "gelu_gradient",
    "polynomial_gelu",
    "layer_norm",
    "channel_padding",
    "shifted_convolution",
    "convolution_gradient",
    "winograd",
    "dilated_convolution",
    "im2col_convolution",
    "scale_shift_gradient",
]
KERNEL_NAMES: tuple[KernelName, ...] = get_args(KernelName)
# The optimized forms that an accelerator uses too.
ACCELERATOR_KERNELS: tuple[KernelName, ...] = (
    "matmul_gradient",
    "bias_gradient",
    "gelu_gradient",
    "polynomial_gelu",
    "layer_norm",
    "channel_padding",
    "scale_shift_gradient",
)
_DISABLED_KERNELS = jax.make_user_context(default_value=frozenset())  # part of the key of JAX's trace caches


def is_kernel_enabled(name: KernelName) -> bool:
    """Return whether the program being traced uses the optimized form `name`."""
    return name not in _DISABLED_KERNELS.value and (name in ACCELERATOR_KERNELS or is_cpu_backend())


def disable_cpu_kernels(*names: KernelName) -> AbstractContextManager:
    """Return a context in which programs are traced with reference forms.

    Args:
        names: The optimized forms to disable. With no names, all are disabled.
    """
    return _DISABLED_KERNELS(_DISABLED_KERNELS.value | frozenset(names or KERNEL_NAMES))
