"""Symbolic comparison of answers, in workers that are killed at a deadline: a signal cannot stop one huge power."""

import contextlib
import resource

from kit.execution.worker import Worker, WorkerPool
from kit.rewards.answers.comparing import Algebra
from kit.rewards.base import Failure
from kit.support.errors import KitError

_DEADLINE_SECONDS = 2.0
_MOST_MEMORY = 4 << 30


def settle(questions: list[Algebra]) -> dict[Algebra, bool | Failure]:
    """For each gold and answer, whether they were shown to be the same in time."""
    distinct = list(dict.fromkeys(questions))
    return dict(zip(distinct, _workers.map(_ask, distinct), strict=True))


def _ask(worker: Worker, question: Algebra) -> bool | Failure:
    try:
        worker.start()
    except KitError as error:
        return Failure(str(error))
    try:
        return worker.call_within(_DEADLINE_SECONDS, _same, *question)
    except KitError:  # it does not parse, or it used up the time or the memory
        return False


def _same(gold: str, answer: str) -> bool:
    from kit.rewards.answers.algebra import same

    return same(gold, answer)


def _warm_up() -> None:
    _same(r"\frac{1}{\sqrt{2}}+x", r"x+2^{-1/2}")  # the parser's first use is slow
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))


_workers = WorkerPool("The worker for symbolic answers", _warm_up)
