"""Tune glibc's allocator to retain freed memory while a command runs.

XLA's CPU backend frees its scratch memory after every call. By default glibc returns it to the kernel, and the page
faults of mapping it again cost up to a third of an update.
"""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator

# Parameters of mallopt, from malloc.h, and glibc's defaults for them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_DEFAULT_TRIM_THRESHOLD = 128 * 1024
_DEFAULT_MMAP_MAX = 65536

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_FREE_BLOCK_COUNT = 32
_FREE_BLOCK_BYTES = 2**26


def trim_heap() -> None:
    """Return free memory to the kernel, such as the gigabyte of fragments that compilation leaves in the heap."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Serve every allocation in the block from one heap that never shrinks, and trim the heap afterwards."""
    if not _HAS_GLIBC:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _reserve_free_blocks()
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        trim_heap()


@functools.cache
def _reserve_free_blocks() -> None:
    """Create free blocks at the bottom of the heap. They cost only address space until they are used.

    glibc allocates from the smallest free block that fits. Without these blocks, that is soon the freed scratch
    memory, which is then too small for the next call, and the heap grows by its whole size again.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    blocks = [libc.malloc(_FREE_BLOCK_BYTES) for _ in range(2 * _FREE_BLOCK_COUNT)]
    for separator in blocks[1::2]:
        libc.realloc(ctypes.c_void_p(separator), 1)  # Shrinks in place, and stops its neighbours from coalescing.
    for block in blocks[::2]:
        libc.free(block)
