"""Calling a module's functions in a process of their own.

The process is loky's. multiprocessing would not do: `spawn` runs the user's script again, and `fork` copies
a process that holds CUDA, threads and Unsloth's patches.
"""

import atexit
import importlib
import os
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import loky

from kit.support.errors import KitError, one_line
from kit.support.hub import is_disk_full

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Worker:
    """It starts on first use and again after a crash, does one call at a time, and never outlives this process."""

    def __init__(
        self, module: str, prepare: Callable[[], None] | None = None, variables: Mapping[str, str] | None = None
    ) -> None:
        """`module` is imported only in the worker, after `prepare` has run there. `variables` join its environment."""
        self._module, self._prepare, self._variables = module, prepare, dict(variables or {})
        self._lock = threading.Lock()
        self._pool: loky.ProcessPoolExecutor | None = None
        self._log: Any = None

    def call(self, function: str, *arguments: Any, timeout: float | None = None, **options: Any) -> Any:
        """Whatever goes wrong there is a KitError here. Past `timeout`, the worker is killed."""
        with self._lock:
            pool = self._pool or self._start()
            try:
                result, problem = pool.submit(_run, self._module, function, arguments, options).result(timeout)
            except loky.BrokenProcessPool:
                last_words = self._last_words()
                self.close()
                raise KitError(f"The worker for {self._module} died: {last_words}") from None
            except TimeoutError:
                self.close()
                raise KitError(f"The worker for {self._module} gave no answer within {timeout:g} s.") from None
            except KeyboardInterrupt:  # or the next call, and this process's exit, would wait for this one
                self.close()
                raise
        if problem:
            raise problem
        return result

    def close(self, kill: bool = True) -> None:
        """Without `kill`, this waits for the worker to exit, so that its libraries can flush and clean up."""
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=kill)
            self._log.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process starts a worker of its own."""
        return Worker, (self._module, self._prepare, self._variables)

    def _start(self) -> loky.ProcessPoolExecutor:
        self._log = tempfile.NamedTemporaryFile("w+", errors="replace")  # noqa: SIM115 - `close` closes it
        settings = (os.getpid(), self._log.name, self._prepare)
        self._pool = loky.ProcessPoolExecutor(1, initializer=_settle_in, initargs=settings, env=self._variables)
        atexit.register(_close_if_alive, weakref.ref(self))  # later, loky's own clean-up finds its modules gone
        return self._pool

    def _last_words(self) -> str:
        lines = self._log.read().strip().splitlines()
        printed = [
            line
            for line in lines
            if line.strip() and not line.startswith((" ", "Extension modules", "Current", "Thread"))
        ]
        return printed[-1] if printed else "was it killed for lack of memory?"


def _close_if_alive(reference: "weakref.ref[Worker]") -> None:
    if worker := reference():
        worker.close()


def _settle_in(parent: int, log: str, prepare: Callable[[], None] | None) -> None:
    os.setsid()  # Ctrl-C is for the run, which may still need an answer
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # what libraries print stays off the terminal
        os.dup2(descriptor, stream)
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)

    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    if prepare:
        prepare()


def _run(module: str, function: str, arguments: Any, options: Any) -> tuple[Any, KitError | None]:
    """A library's exception is not sent as it is, since unpickling it would import that library."""
    try:
        return getattr(importlib.import_module(module), function)(*arguments, **options), None
    except KitError as error:
        return None, type(error)(str(error))
    except Exception as error:
        if is_disk_full(error):
            return None, KitError("The disk is full. Free some space, and run the command again.")
        return None, KitError(one_line(error))
