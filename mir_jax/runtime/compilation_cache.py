"""JAX's persistent compilation cache, made safe against killed processes and usable on every host.

JAX writes an entry in place, never replaces one, and writes only in process 0. It has no public hook for any of this,
so two private functions are replaced. A release that renames them keeps its own behaviour, which is only slower.
"""

import contextlib
import inspect
import secrets
import warnings
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, compiler

from mir_jax.runtime.caches import get_cache_directory

_MIN_COMPILE_SECONDS = 0.05


class _AtomicFileCache:
    """JAX's `CacheInterface` and file names, with atomic writes that replace an existing entry.

    JAX calls `put` only after `get` gave no usable program, so replacing repairs a damaged entry. For the same
    reason entries need no fsync.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory

    def get(self, key: str) -> bytes | None:
        try:
            return (self._path / f"{key}-cache").read_bytes()
        except OSError:
            return None

    def put(self, key: str, value: bytes) -> None:
        partial_path = self._path / f"{key}-cache.{secrets.token_hex(8)}"
        try:
            with contextlib.suppress(OSError):  # A full disk costs only a later compilation.
                partial_path.write_bytes(value)
                partial_path.replace(self._path / f"{key}-cache")
        finally:
            partial_path.unlink(missing_ok=True)


def _write_entry(cache_key: str, compile_time_secs: float, module_name: str, backend: Any, executable: Any) -> None:
    """Replace `compiler._cache_write`, without its restriction to process 0."""
    if compile_time_secs >= _MIN_COMPILE_SECONDS:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not every program can be serialized.
            compilation_cache.put_executable_and_time(
                cache_key, module_name, executable, backend, int(compile_time_secs)
            )


def enable_compilation_cache() -> None:
    """Store compiled programs in the per-user cache, unless the caller has configured a cache directory for JAX."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
    if jax.config.jax_compilation_cache_max_size != -1:  # Only JAX's own cache evicts entries.
        return
    compilation_cache.get_file_cache = lambda path: (_AtomicFileCache(Path(path)), path)  # type: ignore[assignment,return-value]
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
    jax_writer = getattr(compiler, "_cache_write", None)
    if jax_writer and list(inspect.signature(jax_writer).parameters) == list(
        inspect.signature(_write_entry).parameters
    ):
        compiler._cache_write = _write_entry
