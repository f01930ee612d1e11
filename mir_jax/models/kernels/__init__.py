"""The operations that the networks spend their time in.

Each operation has a plain reference form and one or more optimized forms, which give the same result within
rounding. `switches.py` selects among them, and `benchmarks/kernels.py` measures the gain of each optimized form.
"""

from mir_jax.models.kernels.switches import disable_cpu_kernels

__all__ = ["disable_cpu_kernels"]
