"""The journal of `kit predict`: each row's answer as it ends, so that a kill loses only those in flight."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kit.support.errors import UsageError
from kit.support.strict_json import to_json

_OPENING = b'{"grpo-kit predict": '


class Answer(NamedTuple):
    """The columns that a row gains."""

    reply: str | None = None
    prediction: str | None = None
    error: str | None = None


class Journal:
    """Its first line says what the answers depend on. Each other is a row's place and its answer."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.done, self._size = path, bytearray(size), size
        self._file = path.open("a+b")
        try:
            self._claim()
        except UsageError:
            self._file.close()
            raise

    def begin(self, basis: dict[str, str]) -> list[str]:
        """Take up the answers on record. If any part of their `basis` has changed, drop them, and name those parts."""
        self._file.seek(0)
        first, header = self._file.readline(), _OPENING + f"{to_json(basis)}}}\n".encode()
        if first != header:
            self._file.truncate(0)
            self._write(header)
            return [part for part, value in basis.items() if first.endswith(b"\n") and value.encode() not in first]
        end = len(first)
        for place, _, length in self._lines():
            self.done[place], end = 1, end + length
        self._file.truncate(end)  # a kill may have left half a line
        return []

    def add(self, place: int, answer: Answer) -> None:
        self._write(f"{to_json([place, *answer])}\n".encode())
        self.done[place] = 1

    def answers(self) -> Iterator[Answer]:
        """The answers in the rows' order, which is nearly the order in which they ended."""
        early: dict[int, Answer] = {}
        wanted = 0
        for place, answer, _ in self._lines():
            early[place] = answer
            while wanted in early:
                yield early.pop(wanted)
                wanted += 1

    def close(self, is_spent: bool) -> None:
        """Let go of the file. It stays only while it holds answers that are needed."""
        if is_spent or next(self._lines(), None) is None:
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a full disk has been reported
            self._file.close()

    def _claim(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another process is writing {self.path}. Wait for it, or use another --out.") from None
        except OSError:  # some network drives have no locks
            pass
        self._file.seek(0)
        if not _OPENING.startswith(self._file.read(len(_OPENING))):
            raise UsageError(f"{self.path} is in the way, and was left as it is. Move it, or use another --out.")

    def _write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def _lines(self) -> Iterator[tuple[int, Answer, int]]:
        with self.path.open("rb") as file, contextlib.suppress(ValueError, TypeError):
            file.readline()
            for line in file:
                place, *answer = json.loads(line)
                if not (line.endswith(b"\n") and 0 <= place < self._size):
                    return
                yield place, Answer(*answer), len(line)
