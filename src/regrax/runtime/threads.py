"""Running blocks on a few threads."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from regrax.backend.arrays import Tree


@functools.cache
def _pool(workers: int, _process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="regrax")


def in_order(run: Callable[[Any], Tree], blocks: Iterable[Any], workers: int) -> Iterator[Tree]:
    """Results in order, with only a few blocks under way, so memory is flat and Ctrl-C quick."""
    if workers == 1:
        yield from map(run, blocks)
        return
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run_as_caller(block: Any) -> Tree:
        with jax.enable_x64(x64), jax.default_device(device):
            return run(block)

    pending: deque[Future[Tree]] = deque()
    try:
        blocks = iter(blocks)
        first = deque(itertools.islice(blocks, workers + 1))
        # With a block for each thread at most, this one takes its share: waking it would be slow.
        own = [first.popleft()] if 0 < len(first) <= workers else []
        for block in itertools.chain((first.popleft() for _ in range(len(first))), blocks):
            pending.append(_pool(workers, os.getpid()).submit(run_as_caller, block))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from map(run, own)
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
