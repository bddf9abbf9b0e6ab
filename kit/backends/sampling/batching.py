"""Turning single requests into batches, for the samplers that decode in this process."""

import collections
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import anyio

from kit.core.protocols import Request, Sample
from kit.execution.scheduler import compute, spawn
from kit.execution.threads import finished

_POLL_SECONDS = 0.002


class Pending(NamedTuple):
    request: Request
    sample: Future[Sample]
    """Set as soon as it has ended, whatever else is still being decoded."""


class BatchingSampler(ABC):
    is_exact = False
    iterations = 0
    linger_seconds = 0.1
    """How long a batch waits for the episodes of the last one to come back. With quick tools they then stay together,
    which is cheaper, and rounds the same way every time."""

    @abstractmethod
    def _decode(self, batch: list[Pending]) -> Iterator[None]:
        """Decode a batch, yielding after each iteration. Iterations may run on different threads.

        One that can pause looks at `_is_paused` after each yield.
        """

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Set the current thread up for one iteration."""
        yield

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._waiting: collections.deque[Pending] = collections.deque()
        self._is_serving, self._expected, self._quiet_since, self.iterations = False, 0, 0.0, 0
        self._is_paused, self._unclaimed = False, set[Future[Sample]]()
        with contextlib.ExitStack() as self._held:  # for what a subclass sets up
            yield

    async def generate(self, request: Request) -> Sample:
        pending = Pending(request, Future())
        pending.sample.set_running_or_notify_cancel()
        self._waiting.append(pending)
        self._quiet_since = time.monotonic()
        if not self._is_serving:
            self._is_serving = True
            spawn(self._serve)
        self._unclaimed.add(pending.sample)
        try:
            return (await finished(pending.sample)).result()
        finally:
            self._unclaimed.remove(pending.sample)

    def pause(self) -> None:
        self._is_paused = True

    def _take(self) -> list[Pending]:
        """All the requests that wait, in their episodes' order and not that of their arrival."""
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return sorted(taken, key=lambda pending: pending.request.seed)

    async def _serve(self) -> None:
        while self._waiting:
            while len(self._waiting) < self._expected and time.monotonic() < self._quiet_since + self.linger_seconds:
                await anyio.sleep(_POLL_SECONDS)
            batch = self._take()
            iterations = self._decode(batch)
            while await compute(lambda: self._advance(iterations)):  # noqa: B023 - it is awaited at once
                # Episodes hear of their ends before the next iteration, so a pause falls at the same one in every run.
                while any(sample.done() for sample in self._unclaimed):
                    await anyio.sleep(0)
            self._expected, self._quiet_since = len(batch), time.monotonic()
        self._is_serving = False

    def _advance(self, iterations: Iterator[None]) -> bool:
        with self._computing():
            return any(True for _ in iterations)


def alike(batch: Iterable[Pending]) -> list[list[Pending]]:
    """Runs of requests that differ only in their seeds, as a group's first turns do. Each needs one prefill."""
    return [list(run) for _, run in itertools.groupby(batch, lambda pending: pending.request._replace(seed=0))]


def waves(runs: Iterable[list[Pending]], most: int) -> list[list[Pending]]:
    """Whole runs that share their sampling params, as many at a time as make at most so many sequences."""
    made: list[list[Pending]] = []
    by_params = collections.defaultdict(list)
    for run in runs:
        by_params[replace(run[0].request.params, max_new_tokens=0)].append(run)
    for sharing in by_params.values():
        made.append([])
        for run in sharing:
            if made[-1] and len(made[-1]) + len(run) > most:
                made.append([])
            made[-1] += run
    return made
