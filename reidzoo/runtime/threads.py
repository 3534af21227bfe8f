"""A prefetching thread-pool map for per-image work. Image decoding and OpenVINO both release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import cache
from itertools import batched

from reidzoo.runtime.hardware import get_thread_count


def map_with_prefetch[Item, Result](
    function: Callable[[Item, bool], Result], items: Iterable[Item], size: int
) -> Iterator[list[Result]]:
    """Apply `function` to `items` on threads, computing the next chunk while the caller uses the current one.

    Args:
        function: Called as `function(item, is_only_item)`. A first chunk of one item runs on the calling thread.
        items: The inputs.
        size: The number of items in each chunk.

    Yields:
        Each chunk's results, in input order.
    """
    executor, chunks = _get_executor(os.getpid(), get_thread_count()), batched(items, size)
    chunk = next(chunks, ())
    if len(chunk) == 1:
        yield [function(chunk[0], True)]
        chunk = next(chunks, ())
    pending = [executor.submit(function, item, False) for item in chunk]
    try:
        while pending:
            current, pending = pending, pending + [executor.submit(function, item, False) for item in next(chunks, ())]
            wait(current)  # one wake-up per result would cost as much as running a small model
            pending = pending[len(current) :]
            yield [future.result() for future in current]
    finally:
        for future in pending:  # otherwise Ctrl-C waits for all of them
            future.cancel()


@cache
def _get_executor(process_id: int, thread_count: int) -> Executor:
    """Cached per process, since starting threads costs more than one frame's crops and threads do not survive fork."""
    return ThreadPoolExecutor(thread_count)
