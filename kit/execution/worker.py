"""Worker processes: calling a function in a process that can be killed.

The process is loky's. multiprocessing would not do: `spawn` runs the user's script again, and `fork` copies
a process that holds CUDA, threads and Unsloth's patches.
"""

import atexit
import faulthandler
import os
import queue
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

import loky

from kit.support.env_vars import CORES, LAUNCHER_VARIABLES
from kit.support.errors import DISK_FULL, KitError, is_disk_full, one_line

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

_POOL_SIZE = min(max(CORES, 2), 8)
_START_SECONDS = 600
_GRACE_SECONDS = 10
_NEVER_RECYCLED = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}  # loky would take a loaded model for a leak, and restart


class Worker:
    """A process that starts on first use and again after a crash, does one call at a time, and never outlives this one.

    The caller imports the function that it sends, so a function that needs torch imports it inside.
    """

    def __init__(
        self, name: str, prepare: Callable[[], object] | None = None, variables: Mapping[str, str] | None = None
    ) -> None:
        """`name` opens its error messages. `prepare` runs in each new process. `variables` join its environment."""
        self._name, self._prepare, self._variables = name, prepare, {**_NEVER_RECYCLED, **(variables or {})}
        self._lock = threading.RLock()
        self._pool: loky.ProcessPoolExecutor | None = None
        self._log: Any = None

    def call(self, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        """Whatever goes wrong there is a KitError here."""
        return self.call_within(None, function, *arguments, **options)

    def call_within(
        self, seconds: float | None, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs
    ) -> T:
        """Past the time limit, the worker is killed. Starting it, and waiting for another call, do not count."""
        with self._lock:
            self.start()
            return self._answer(partial(function, *arguments, **options), seconds)

    def start(self) -> None:
        with self._lock:
            if self._pool:
                return
            self._log = tempfile.NamedTemporaryFile("w+", errors="replace")  # noqa: SIM115 - `close` closes it
            settings = (os.getpid(), self._log.name)
            self._pool = loky.ProcessPoolExecutor(1, initializer=_settle_in, initargs=settings, env=self._variables)
            atexit.register(_close_if_alive, weakref.ref(self))  # later, loky's own clean-up finds its modules gone
            try:
                self._answer(self._prepare or os.getpid, _START_SECONDS)
            except Exception:
                self.close()
                raise

    def close(self, kill: bool = True) -> None:
        """End the worker. Without `kill`, wait for it to exit, so that its libraries can flush and clean up."""
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=kill)
            self._log.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process starts a worker of its own."""
        return Worker, (self._name, self._prepare, self._variables)

    def _answer(self, work: Callable[[], T], seconds: float | None) -> T:
        assert self._pool
        try:
            result, problem = self._pool.submit(_run, work, seconds).result(seconds)
        except loky.BrokenProcessPool:
            last_words = self._last_words()
            self.close()
            raise KitError(f"{self._name} died: {last_words}") from None
        except TimeoutError:
            self.close()
            raise KitError(f"{self._name} gave no answer within {seconds:g} s.") from None
        except KeyboardInterrupt:  # or the next call, and this process's exit, would wait for this one
            self.close()
            raise
        if problem:
            raise problem
        return result

    def _last_words(self) -> str:
        lines = self._log.read().strip().splitlines()
        printed = [
            line
            for line in lines
            if line.strip() and not line.startswith((" ", "Extension modules", "Current", "Thread"))
        ]
        return printed[-1] if printed else "was it killed for lack of memory?"


class WorkerPool:
    """A few workers, shared by any number of threads. One starts only when all that are running are busy."""

    def __init__(self, name: str, prepare: Callable[[], object] | None = None) -> None:
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for _ in range(_POOL_SIZE):
            self._idle.put(Worker(name, prepare))

    def map(self, task: Callable[[Worker, Item], T], items: Iterable[Item]) -> list[T]:
        """Run `task` on the items side by side, in threads of this process, lending it a worker for each."""

        def with_a_worker(item: Item) -> T:
            worker = self._idle.get()
            try:
                return task(worker, item)
            finally:
                self._idle.put(worker)

        with ThreadPoolExecutor(_POOL_SIZE) as threads:
            return list(threads.map(with_a_worker, items))


def _close_if_alive(reference: "weakref.ref[Worker]") -> None:
    if worker := reference():
        worker.close()


def _settle_in(parent: int, log: str) -> None:
    os.setsid()  # Ctrl-C is for the run, which may still need an answer
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # what libraries print stays off the terminal
        os.dup2(descriptor, stream)
    for name in LAUNCHER_VARIABLES:
        os.environ.pop(name, None)

    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_parent, daemon=True).start()


def _run(work: Callable[[], T], seconds: float | None) -> tuple[T | None, KitError | None]:
    """A library's exception is not sent as it is, since unpickling it would import that library."""
    if seconds:  # if the parent dies, no Python thread can end a call that holds the GIL, such as one huge power
        faulthandler.dump_traceback_later(min(seconds + _GRACE_SECONDS, threading.TIMEOUT_MAX), exit=True, file=2)
    try:
        return work(), None
    except KitError as error:
        return None, type(error)(str(error))
    except Exception as error:
        return None, KitError(DISK_FULL if is_disk_full(error) else one_line(error))
    finally:
        faulthandler.cancel_dump_traceback_later()
