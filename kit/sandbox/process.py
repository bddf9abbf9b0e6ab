"""One sandboxed process, as the host sees it: its streams, and its reports."""

import contextlib
import json
import os
import select
import tempfile
import time
from typing import Any, BinaryIO

from kit.sandbox.server import Server

MOST_THREADS = 64
_LOOK_SECONDS = 0.05


class OverLimit(Exception):
    """A sandboxed process passed a limit. The argument is the limit's name, as an Outcome's status has it."""


class Process(contextlib.ExitStack):
    """A sandboxed process. Its streams are files, so the file size limit caps output, and nothing blocks."""

    def __init__(self, server: Server, order: dict[str, Any], request: dict[str, Any], stdin: str = "") -> None:
        super().__init__()
        self._server, self._most_bytes = server, order["output"]
        self._pending, self._received = bytearray(), 0
        self._next_look = time.monotonic() + _LOOK_SECONDS
        self._stdout, self._stderr = self._file(""), self._file("")
        streams = [self._file(stdin), self._stdout, self._stderr, self._file(json.dumps(request))]
        self._reports, theirs = os.pipe()
        self.callback(os.close, self._reports)
        try:
            server.start(order, [*(stream.fileno() for stream in streams), theirs])
        finally:
            os.close(theirs)

    def next_report(self, deadline: float) -> dict[str, Any] | None:
        """The process's next report; None once it has ended. The code can write one too, so it is not to be trusted."""
        while (end := self._pending.find(b"\n")) < 0:
            if not self._read(deadline):
                return None
        line = bytes(self._pending[:end])
        del self._pending[: end + 1]
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            return {}

    def output(self) -> tuple[str, str]:
        stdout, stderr = (os.pread(file.fileno(), self._most_bytes, 0) for file in (self._stdout, self._stderr))
        return stdout.decode(errors="replace"), stderr.decode(errors="replace")

    def _read(self, deadline: float) -> bool:
        waiting = select.poll()
        waiting.register(self._reports)
        while True:
            if time.monotonic() > deadline:
                raise OverLimit("timeout")
            if time.monotonic() > self._next_look:
                self._look()
            if waiting.poll(1000 * _LOOK_SECONDS):
                break
        chunk = os.read(self._reports, 1 << 20)
        self._pending += chunk
        self._received += len(chunk)
        if self._received > self._most_bytes:
            raise OverLimit("output")
        return bool(chunk)

    def _look(self) -> None:
        """Check the two limits that the kernel does not keep: threads, and the scratch folder's size."""
        if self._server.threads() > MOST_THREADS:
            raise OverLimit("threads")
        if self._server.holds_more_than(self._most_bytes):
            raise OverLimit("output")
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def _file(self, text: str) -> BinaryIO:
        file = self.enter_context(_nameless_file())
        file.write(text.encode(errors="replace"))
        file.seek(0)
        return file


def _nameless_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("sandbox"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
