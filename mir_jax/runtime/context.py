"""The process-wide setup of every command that computes."""

import contextlib
import re
from collections.abc import Iterator

import jax

from mir_jax.errors import InputError, translate_descriptor_errors
from mir_jax.runtime import sharding
from mir_jax.runtime.allocator import retain_freed_memory
from mir_jax.runtime.compilation_cache import enable_compilation_cache
from mir_jax.runtime.signals import unwind_on_termination


@contextlib.contextmanager
def configure_runtime() -> Iterator[None]:
    """Cache compiled programs, retain freed memory, unwind on SIGTERM, and explain exhausted resources."""
    with unwind_on_termination(), translate_descriptor_errors(), _translate_backend_errors():
        sharding.configure_jax()
        enable_compilation_cache()
        with retain_freed_memory() if sharding.expects_cpu() else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _translate_backend_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if jax.process_count() > 1 and re.search("Gloo|NCCL", str(error)):
            raise InputError(
                f"Lost the connection to another process ({error}). Repeat the command to resume."
            ) from error
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise InputError(
                "Out of memory. In training, --accumulate 2 and --rematerialise on need less for the same batch. "
                "Or lower --batch-size or --crop, or use --backbone swin-t."
            ) from error
        raise
