"""Progress and time left for `kit check`, `kit eval` and `kit predict`, which have no run for the live view to show."""

import contextlib
import dataclasses
import html
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TextIO

from kit.report.live import in_notebook
from kit.rollouts.collector import Collector
from kit.support.text import printable

_SECONDS_IN_PLACE, _SECONDS_IN_A_PIPE = 1, 15  # between two lines


class Meter:
    """One line: redrawn in a terminal or a notebook, and printed again now and then in a pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._display: Any = None
        if in_notebook():
            from IPython.display import HTML, display

            self._display = display(HTML(""), display_id=True)
        self._name, self._done, self._total = "", 0, 0
        self._since = self._drawn = time.monotonic()

    def phase(self, name: str, episodes: int = 0) -> None:
        """Begin some work, which samples so many episodes through `counting`."""
        with self._lock:
            self._name, self._done, self._total, self._since = name, 0, episodes, time.monotonic()
            self._draw(f"{name}...")

    def counting(self, collector: Collector) -> Collector:
        return dataclasses.replace(collector, on_episode=lambda *_: self.count())

    def count(self) -> None:
        self._done += 1
        self.tick()

    def tick(self) -> None:
        wait = _SECONDS_IN_PLACE if self._display or self._is_terminal else _SECONDS_IN_A_PIPE
        with self._lock:
            if self._name and time.monotonic() - self._drawn >= wait:
                self._draw(self._line(time.monotonic() - self._since))

    def close(self) -> None:
        if self._display or self._is_terminal:
            self._draw("")

    def _line(self, seconds: float) -> str:
        line = f"{self._name}  {timedelta(seconds=round(seconds))}"
        line += f"  {self._done:,}/{self._total:,}" if self._total else ""
        if 0 < self._done < self._total:
            line += f"  {timedelta(seconds=round(seconds * (self._total / self._done - 1)))} left"
        return line

    def _draw(self, line: str) -> None:
        line, self._drawn = printable(line), time.monotonic()
        if self._display:
            from IPython.display import HTML

            self._display.update(HTML(html.escape(line)))
            return
        # With wrapping off, a line that is wider than the terminal is still replaced whole.
        text = f"\x1b[K\x1b[?7l{line}\x1b[?7h\r" if self._is_terminal else f"{line}\n"
        with contextlib.suppress(OSError):  # its reader has gone, and the result may go elsewhere
            print(text, end="", file=self._stream, flush=True)


@contextlib.contextmanager
def metering() -> Iterator[Meter]:
    """A meter on standard error, whose clock runs while the caller is busy. Enter it before `quietly`."""
    with contextlib.ExitStack() as undo:
        stream = sys.stderr
        if stream is sys.__stderr__:  # `quietly` takes the descriptor
            stream = undo.enter_context(os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace"))
        meter, has_ended = Meter(stream), threading.Event()

        def keep_time() -> None:
            while not has_ended.wait(_SECONDS_IN_PLACE):
                meter.tick()

        clock = threading.Thread(target=keep_time, daemon=True)
        clock.start()
        undo.callback(meter.close)
        undo.callback(clock.join)
        undo.callback(has_ended.set)
        yield meter
