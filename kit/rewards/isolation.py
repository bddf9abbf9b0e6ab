"""A user's reward in worker processes, which run side by side and can be killed."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from kit.execution.worker import Worker, WorkerPool
from kit.recipe.bundle import RewardFunction
from kit.recipe.loading import MODULE_PREFIX
from kit.rewards.base import Batch, Failure, Score
from kit.rewards.calling import call, is_per_sample
from kit.support.errors import KitError, UsageError, one_line
from kit.support.outage import is_outage

_LOGGERS = ("log_metric", "log_extra")
_LOAD_SECONDS = 600
Logs = list[tuple[str, str, Any]]

_loaded: list[RewardFunction] = []
"""In a worker, its one function."""


class Isolated:
    """A reward that runs in workers. A function of one completion gets each alone; one of a batch gets each group."""

    def __init__(self, name: str, function: RewardFunction) -> None:
        self._name, self._function = name, function
        self._workers = WorkerPool("its worker")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the workers: a sweep's trial starts its own."""
        return Isolated, (self._name, self._function)

    def __call__(self, batch: Batch) -> list[Score]:
        pieces = [range(i, i + 1) for i in range(len(batch))] if is_per_sample(self._function) else batch.groups
        scored = self._workers.map(functools.partial(self._piece, batch), pieces)
        results = [each for piece in scored for each in piece]
        _replay(results, batch)
        return [score for scores, _ in results for score in scores]

    def _piece(self, batch: Batch, worker: Worker, places: range) -> list[tuple[list[Score], Logs]]:
        try:
            if not worker.call(_is_loaded):  # apart from the call, so that its imports are not held to the time-out
                worker.call_within(_LOAD_SECONDS, _load, self._pickled)
        except Exception as error:
            raise UsageError(
                f"The reward {self._name} cannot be sent to a worker ({one_line(error)}). Open connections and "
                "locks inside the function, or leave isolated=True out."
            ) from None
        context = {name: value for name, value in batch.context.items() if name == "trainer_state"}
        piece = replace(batch.only(*places), context=context, environments=None)
        try:
            return [worker.call_within(batch.timeout, _score, self._name, piece)]
        except UsageError:
            raise
        except KitError as error:
            if len(places) == 1:
                return [([Failure(str(error))], [])]
        return [each for i in places for each in self._piece(batch, worker, range(i, i + 1))]

    @functools.cached_property
    def _pickled(self) -> bytes:
        for name, module in list(sys.modules.items()):
            if name.startswith(MODULE_PREFIX):  # a worker cannot import a recipe file
                cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(self._function)


def _replay(results: Sequence[tuple[list[Score], Logs]], batch: Batch) -> None:
    """Replay a worker's `log_metric` and `log_extra` calls. A completion that failed has None for its extras."""
    columns = {name: None for _, logs in results for logger, name, _ in logs if logger == "log_extra"}
    for scores, logs in results:
        extras = {name: [None] * len(scores) for name in columns}
        for logger, name, value in logs:
            if logger == "log_extra":
                extras[name] = value
            elif logger in batch.context:
                batch.context[logger](name, value)
        if "log_extra" in batch.context:
            for name, values in extras.items():
                batch.context["log_extra"](name, values)


def _is_loaded() -> bool:
    return bool(_loaded)


def _load(pickled: bytes) -> None:
    _loaded.append(cloudpickle.loads(pickled))


def _score(name: str, batch: Batch) -> tuple[list[Score], Logs]:
    logs: Logs = []

    def logger(kind: str) -> Callable[[str, Any], None]:
        return lambda column, value: logs.append((kind, column, value))

    context = {**batch.context, **{kind: logger(kind) for kind in _LOGGERS}}
    try:
        return call(name, _loaded[0], replace(batch, context=context)), logs
    except SystemExit as stop:
        raise KitError(f"it called exit({stop.code!r})") from None
    except Exception as error:
        if not is_outage(error):
            raise
        return [Failure(one_line(error), is_outage=True)] * len(batch), []  # its type would be lost on the way back
