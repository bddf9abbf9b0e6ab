"""A module run as a second process, which answers requests over its pipes.

multiprocessing would not do: `spawn` runs the user's script again, and `fork` copies a process that holds
CUDA, threads and Unsloth's patches. The helper ends when its input closes, so it never outlives a killed run.
"""

import atexit
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

from kit.support.errors import KitError, one_line

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Helper:
    """The calling side. It starts the process on first use and may be shared between threads."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._process: subprocess.Popen[str] | None = None
        self._waiting: dict[int, Future[Any]] = {}

    def ask(self, request: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            process = self._process or self._start()
            ticket = next(self._numbers)
            self._waiting[ticket] = answer
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # the reader reports the death
                print(json.dumps([ticket, request]), file=process.stdin, flush=True)
        return answer

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()

    def _start(self) -> "subprocess.Popen[str]":
        environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        search_path = [str(Path(__file__).parents[2]), *filter(None, [environment.get("PYTHONPATH")])]
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - the reader closes it
        self._waiting = {}
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment | {"PYTHONPATH": os.pathsep.join(search_path)},
            start_new_session=True,  # Ctrl-C is for the run, which may still need an answer
        )
        threading.Thread(target=self._read, args=(self._process, self._waiting, log), daemon=True).start()
        atexit.register(self.close)
        return self._process

    def _read(self, process: "subprocess.Popen[str]", waiting: dict[int, Future[Any]], log: IO[str]) -> None:
        assert process.stdout
        for line in process.stdout:
            ticket, result, problem = json.loads(line)
            if problem:
                waiting.pop(ticket).set_exception(KitError(problem))
            else:
                waiting.pop(ticket).set_result(result)
        process.wait()
        with self._lock, log:
            if self._process is process:
                self._process = None
            log.seek(0)
            last_words = (log.read().strip().splitlines() or ["was it killed for lack of memory?"])[-1]
            for answer in waiting.values():
                answer.set_exception(KitError(f"{self._command[3]} ended ({process.returncode}): {last_words}"))


def serve(start: Callable[[], Callable[[Any], Any]]) -> None:
    """The answering side. `start` gives the function that answers; it may return a value or a Future."""
    # Not sys.stdin: a forked worker closes that, and would wait for ever on the lock held while reading it.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever libraries print stays out of the answers
    lock = threading.Lock()

    def send(ticket: int, result: Any, problem: str | None = None) -> None:
        with lock:
            print(json.dumps([ticket, result, problem]), file=answers, flush=True)

    handle = None
    for line in requests:
        ticket, request = json.loads(line)
        try:
            handle = handle or start()
            result = handle(request)
        except Exception as error:
            send(ticket, None, one_line(error))
            continue
        if isinstance(result, Future):
            result.add_done_callback(lambda done, ticket=ticket: send(ticket, done.result()))  # type: ignore[misc]
        else:
            send(ticket, result)
