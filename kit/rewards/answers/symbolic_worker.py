"""The worker behind symbolic answers: algebra, in forks of this process that are killed at a deadline."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import resource
import sys
from collections.abc import Sequence

from pebble import ProcessPool

from kit.rewards.answers.algebra import same

DEADLINE_SECONDS = 2.0
_MOST_MEMORY = 4 << 30


def compare(pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """For each gold and answer, whether they were shown to be the same in time."""
    # A process is killed, since a signal cannot stop one huge power. What does not parse raises, and is not the same.
    tasks = [_pool().schedule(same, pair, timeout=DEADLINE_SECONDS) for pair in pairs]
    return [not task.exception() and task.result() for task in tasks]


def _limit_memory() -> None:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))


@functools.cache
def _pool() -> ProcessPool:
    same(r"\frac{1}{\sqrt{2}}+x", r"x+2^{-1/2}")  # a fork inherits the warm parser
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPool(max(2, min(os.cpu_count() or 2, 8)), initializer=_limit_memory, context=context)
    multiprocessing.util.Finalize(None, _end, [pool], exitpriority=1)  # or this process would wait for its forks
    return pool


def _end(pool: ProcessPool) -> None:
    pool.stop()
    pool.join()
