"""Overlap reading, computing and writing."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def prefetch_map[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int = 1) -> Generator[R]:
    """Yield `function(item)` for each item in order, computing ahead in a thread pool that closes with the iterator.

    Args:
        function: Called in the pool's threads.
        items: Consumed lazily, in the caller's thread. At most `2 * thread_count` are in flight.
        thread_count: The size of the pool.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=2 * thread_count - 1)
