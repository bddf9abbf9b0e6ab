"""The helper process behind symbolic answers: math-verify in workers that are killed at a deadline."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future

from math_verify import LatexExtractionConfig, parse, verify
from pebble import ProcessPool

from kit.support.helper import serve

DEADLINE_SECONDS = 2.0
_MOST_MEMORY = 4 << 30


def same(gold: str, answer: str) -> bool:
    # math-verify's own time-outs are signals, which cannot stop one huge power.
    expected, given = (
        parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
        for text in (gold, answer)
    )
    return bool(verify(expected, given, timeout_seconds=None))


def _limit_memory() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))


def _start() -> Callable[[list[str]], Future[bool]]:
    same(r"\frac{1}{\sqrt{2}}+x", r"x+2^{-1/2}")  # a forked worker inherits the warm parser
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPool(max(2, min(os.cpu_count() or 2, 8)), initializer=_limit_memory, context=context)

    def compare(pair: list[str]) -> Future[bool]:
        verdict: Future[bool] = Future()
        task = pool.schedule(same, pair, timeout=DEADLINE_SECONDS)
        task.add_done_callback(lambda done: verdict.set_result(not done.exception() and done.result()))
        return verdict

    return compare


if __name__ == "__main__":
    serve(_start)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)  # the pool would start new workers, and wait for them
