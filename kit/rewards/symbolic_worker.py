"""The worker behind symbolic answers: math-verify, in forks of this process that are killed at a deadline."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import resource
import sys
from collections.abc import Sequence

from math_verify import LatexExtractionConfig, parse, verify
from pebble import ProcessPool

DEADLINE_SECONDS = 2.0
_MOST_MEMORY = 4 << 30


def compare(pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """For each gold and answer, whether they were shown to be the same in time."""
    tasks = [_pool().schedule(_same, pair, timeout=DEADLINE_SECONDS) for pair in pairs]
    return [not task.exception() and task.result() for task in tasks]


def _same(gold: str, answer: str) -> bool:
    # math-verify's own time-outs are signals, which cannot stop one huge power.
    expected, given = (
        parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
        for text in (gold, answer)
    )
    return bool(verify(expected, given, timeout_seconds=None))


def _limit_memory() -> None:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))


@functools.cache
def _pool() -> ProcessPool:
    _same(r"\frac{1}{\sqrt{2}}+x", r"x+2^{-1/2}")  # a fork inherits the warm parser
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPool(max(2, min(os.cpu_count() or 2, 8)), initializer=_limit_memory, context=context)
    multiprocessing.util.Finalize(None, _end, [pool], exitpriority=1)  # or this process would wait for its forks
    return pool


def _end(pool: ProcessPool) -> None:
    pool.stop()
    pool.join()
