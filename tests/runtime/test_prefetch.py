"""`prefetch_map`: order, laziness and cancellation."""

import itertools
import threading
import time

import pytest

from mir_jax.runtime.prefetch import prefetch_map


def test_results_keep_input_order():
    def sleep_and_return(milliseconds):
        time.sleep(milliseconds / 1000)
        return milliseconds

    durations = [20, 0, 10, 0, 5]
    assert list(prefetch_map(sleep_and_return, durations, 3)) == durations


@pytest.mark.parametrize("thread_count", [1, 2])
def test_input_is_consumed_lazily(thread_count):
    counter = itertools.count()
    results = prefetch_map(str, counter, thread_count)
    assert next(counter) == 0
    assert next(results) == "1"
    assert next(counter) == 1 + 2 * thread_count


def test_closing_cancels_queued_calls():
    started_items = []
    release = threading.Event()

    def block_after_first(item):
        started_items.append(item)
        if item:
            release.wait(10)

    results = prefetch_map(block_after_first, itertools.count(), 2)
    next(results)
    threading.Timer(0.3, release.set).start()
    results.close()
    assert set(started_items) <= {0, 1, 2}


def test_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(prefetch_map(lambda divisor: 1 / divisor, [1, 0, 2]))
