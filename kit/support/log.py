"""Sending the libraries' noise to a file, so that the terminal shows the run."""

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from kit.support.text import printable, redact


class _Stream(io.TextIOBase):
    """A stream that forwards to the current log, since libraries keep the one that they were imported under."""

    encoding = "utf-8"

    def __init__(self, name: str, descriptor: int) -> None:
        self.log: TextIO | None = None
        self._name, self._descriptor = name, descriptor

    def write(self, text: str) -> int:
        target = self.log or getattr(sys, self._name)
        with contextlib.suppress(OSError):  # a full disk is reported by whatever matters more than the log
            if target is not self:
                target.write(redact(text))
        return len(text)

    def fileno(self) -> int:
        return self._descriptor


_stdout, _stderr = _Stream("stdout", 1), _Stream("stderr", 2)
_stderr_copies: list[int] = []


def terminal() -> int:
    """The descriptor of the standard error that the user sees, wherever the noise is going."""
    return _stderr_copies[0] if _stderr_copies else 2


@contextlib.contextmanager
def noise_to(path: Path) -> Iterator[TextIO]:
    """Redirect Python's and native code's output. Yields the stream that the user still sees."""
    with contextlib.ExitStack() as undo:
        undo.callback(_scrub, path)
        log = path.open("a", encoding="utf-8", errors="replace", buffering=1)
        undo.callback(_close, log)
        visible = sys.stdout
        visible.flush()
        sys.stderr.flush()
        if visible is sys.__stdout__:  # not in a notebook, whose kernel has its own use for the descriptors
            copy = os.fdopen(os.dup(1), "w", 1, encoding=sys.stdout.encoding, errors="replace")
            visible = undo.enter_context(copy)
            for descriptor in (1, 2):
                saved = os.dup(descriptor)
                undo.callback(os.close, saved)
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(log.fileno(), descriptor)
            _stderr_copies.append(saved)
            undo.callback(_stderr_copies.pop)
        for stream, redirect in ((_stdout, contextlib.redirect_stdout), (_stderr, contextlib.redirect_stderr)):
            undo.callback(setattr, stream, "log", stream.log)
            stream.log = log
            undo.enter_context(redirect(stream))
        yield visible


def _close(log: TextIO) -> None:
    with contextlib.suppress(OSError):
        log.close()


def _scrub(path: Path) -> None:
    """Redact a log file: what native code wrote did not pass through `redact`."""
    with contextlib.suppress(OSError):
        text = path.read_text(encoding="utf-8", errors="replace")
        if (clean := redact(text)) != text:
            path.write_text(clean, encoding="utf-8")


@contextlib.contextmanager
def quietly(announcement: str = "") -> Iterator[None]:
    """Discard the libraries' output, for work that has no run folder to log to."""
    if announcement:
        print(printable(announcement), file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch, noise_to(Path(scratch, "log")):
        yield
