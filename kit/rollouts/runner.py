"""Calling users' tools and environments side by side, each call within a time-out."""

import contextlib
import ctypes
import inspect
import queue
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from kit.execution.event_loop import abandon_if_blocked, resolve
from kit.execution.guard import Place, watched, watching, within
from kit.support.errors import UsageError, one_line

_NO_LIMIT = 86_400  # seconds
_NEEDS_THE_MAIN_THREAD = re.compile("signal only works in main thread|SQLite objects created in a thread")


class Strand:
    """A thread of one episode's own, since what an environment opens in `reset`, such as SQLite, may be tied to it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:  # a daemon, or a hung tool would keep the process from exiting
            self._thread = threading.Thread(target=_serve, args=(self._inbox,), daemon=True)
            self._thread.start()
        outcome: Future[Any] = Future()
        self._inbox.put((work, outcome))
        return outcome

    def abandon(self) -> None:
        """After a time-out. A loop in Python is stopped, or it would slow all that follows; a wait runs its course."""
        assert self._thread and self._thread.ident
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit))
        self.close()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread, self._inbox = None, queue.SimpleQueue()


class Job(NamedTuple):
    work: Callable[[], Any]
    place: Place
    strand: Strand | None = None
    """Jobs on one strand run in order. None: it has a thread to itself."""
    keeps_its_own_time: bool = False


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class _Running(NamedTuple):
    position: int
    strand: Strand
    deadline: float
    watch: contextlib.ExitStack


class Runner:
    def __init__(self, timeout: float, workers: int) -> None:
        self._timeout, self._workers = timeout, workers

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        if not jobs:
            return []
        with watching():
            return list(map(self._here, jobs)) if self._workers == 1 else self._side_by_side(jobs)

    def _side_by_side(self, jobs: Sequence[Job]) -> list[Outcome]:
        waiting, outcomes = dict(enumerate(jobs)), {}
        running: dict[Future[Any], _Running] = {}
        try:
            while waiting or running:
                for position, job in list(waiting.items()):
                    if len(running) < self._workers and all(job.strand is not r.strand for r in running.values()):
                        running |= self._started(position, waiting.pop(position))
                wait(running, min(each.deadline for each in running.values()) - time.monotonic(), FIRST_COMPLETED)
                for future, each in list(running.items()):
                    if future.done() or time.monotonic() >= each.deadline:
                        outcomes[each.position] = self._ended(future, running.pop(future), jobs[each.position])
        finally:  # Ctrl-C, or an error that is the user's to fix
            for each in running.values():
                each.watch.close()
                each.strand.abandon()
        return [outcomes[position] for position in range(len(jobs))]

    def _started(self, position: int, job: Job) -> dict[Future[Any], _Running]:
        strand, seconds, watch = job.strand or Strand(), self._seconds(job), contextlib.ExitStack()
        watch.enter_context(watched(job.place, seconds))
        return {strand.submit(lambda: self._done(job)): _Running(position, strand, time.monotonic() + seconds, watch)}

    def _ended(self, future: Future[Any], running: _Running, job: Job) -> Outcome:
        running.watch.close()
        if not future.done():
            running.strand.abandon()
            return self._failed(TimeoutError())
        if job.strand is None:
            running.strand.close()
        error = future.exception()
        # TRL calls tools on the main thread, so those written for it may set alarms or share a connection.
        if isinstance(error, ValueError | sqlite3.ProgrammingError) and _NEEDS_THE_MAIN_THREAD.match(str(error)):
            raise UsageError(
                f"{job.place.name} works only on the main thread ({one_line(error)}). Set grpo.tool_workers=1."
            )
        return self._failed(error) if error else Outcome(future.result())

    def _here(self, job: Job) -> Outcome:
        try:
            return Outcome(within(self._seconds(job), lambda: self._done(job), job.place))
        except (Exception, SystemExit) as error:
            return self._failed(error)

    def _done(self, job: Job) -> Any:
        result = job.work()
        return resolve(result, self._seconds(job)) if inspect.isawaitable(result) else result

    def _failed(self, error: BaseException) -> Outcome:
        if isinstance(error, UsageError):
            raise error
        if isinstance(error, TimeoutError) and not error.args:
            abandon_if_blocked()
            error = TimeoutError(f"no answer within {self._timeout:g} s")
        return Outcome(error=error)

    def _seconds(self, job: Job) -> float:
        return _NO_LIMIT if job.keeps_its_own_time else self._timeout


def _serve(inbox: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
    while order := inbox.get():
        work, outcome = order
        try:
            outcome.set_result(work())
        except BaseException as error:
            if not outcome.done():
                outcome.set_exception(error)
