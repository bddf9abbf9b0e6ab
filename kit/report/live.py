"""The live view of training: a panel in a terminal or a notebook, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live

from kit.rewards.scoring import mean
from kit.support.display import Block, Note, Shown, Table, number, to_html, to_rich
from kit.support.text import printable, shorten

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 30
_RECENT = 10  # steps that the time left and the "now" column are averaged over


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class View:
    """The live view, as a context manager."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = Console(file=stream, force_jupyter=False, width=None if stream.isatty() else 120)
        self._phase, self._since, self._total = "Starting", time.monotonic(), 0
        self._began = self._since
        self._ends_at: float | None = None
        self._latest: dict[str, Any] = {}
        self._sample = ""
        self._durations: deque[float] = deque(maxlen=_RECENT)
        self._trends: dict[str, list[float | None]] = {}
        self._live: Live | None = None
        self._display: Any = None
        self._drawn = 0.0

    def __enter__(self) -> "View":
        if in_notebook():
            from IPython.display import HTML, display

            self._display = display(HTML(""), display_id=True)
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console,
                get_renderable=lambda: to_rich(self._blocks()),
                refresh_per_second=1,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._phase, self._since = "Ended after", self._began
        self._redraw()
        if self._live:
            self._live.stop()

    def phase(self, name: str, steps: int = 0) -> None:
        self._phase, self._since = name, time.monotonic()
        if steps:
            self._total = steps
            self._durations.clear()
        if not (self._live or self._display):
            self.say(f"{name}...")
        self._redraw()

    def expect(self, steps: int, seconds_left: float) -> None:
        """For a run by hours: its estimated steps, and the time until the whole command ends."""
        self._total, self._ends_at = steps, time.monotonic() + seconds_left

    def say(self, text: str, style: str = "") -> None:
        self._console.print(to_rich([Note(text, style)]), soft_wrap=True)

    def show(self, result: Shown) -> None:
        if not self._display:  # a notebook shows the result that the cell returns
            self._console.print(result)

    def remember(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.get("rewards", {}).items():
            self._trends.setdefault(name, []).append(value)

    def step(self, metrics: dict[str, Any], sample: str = "") -> None:
        self.remember(metrics)
        self._latest, self._sample = metrics, sample
        self._durations.append(metrics["seconds"])
        if not (self._live or self._display):
            rewards = "".join(f"  {name} {number(value)}" for name, value in metrics.get("rewards", {}).items())
            line = f"step {metrics['step']}/{self._total}{rewards}  {self._gauges()}  {self._time_left()} left"
            print(printable(line), file=self._stream, flush=True)
        elif time.monotonic() - self._drawn > 1 or metrics["step"] == self._total:
            self._redraw()

    def _redraw(self) -> None:
        if self._display:
            from IPython.display import HTML

            self._display.update(HTML(to_html(self._blocks())))
            self._drawn = time.monotonic()

    def _blocks(self) -> Sequence[Block]:
        heading = f"{self._phase}  {_clock(time.monotonic() - self._since)}"
        if self._durations:
            done = round(_WIDTH * self._latest["step"] / self._total)
            heading += (
                f"  {'━' * done}{'╌' * (_WIDTH - done)}  {self._latest['step']}/{self._total}  {self._time_left()} left"
            )
        blocks: list[Block] = [Note(heading, "bold")]
        if rows := [
            (name, number(mean(values[:_RECENT])), _sparkline(values), number(mean(values[-_RECENT:])))
            for name, values in list(self._trends.items())
        ]:
            blocks.append(Table(["reward", "start", "trend", "now"], rows))
        if self._latest:
            blocks.append(self._gauges())
        if self._sample:
            blocks.append(Note("latest: " + shorten(self._sample.strip().replace("\n", " ⏎ "), 400), "dim"))
        return blocks

    def _gauges(self) -> str:
        if "rewards" not in self._latest:  # the warm start. GRPO's own loss says nothing
            return f"loss {number(self._latest['loss'])}"
        formats = {
            "tied": "tied {:.0%}",
            "cut_off": "truncated {:.0%}",
            "turns": "turns {:.1f}",
            "tool_calls": "calls {:.1f}",
            "tool_errors": "errors {:.1f}",
            "kl": "KL {:.4f}",
            "teacher_kl": "KL to the teacher {:.3f}",
            "tokens_per_second": "{:,.0f} tokens/s",
            "memory_gib": "memory {:.1f} GiB",
            "held_out": "held-out {:.3f}",
        }
        if self._latest.get("replaced_groups"):
            formats["tied"] += f" ({self._latest['replaced_groups']} more left out)"
        return "  ".join(
            text.format(self._latest[key]) for key, text in formats.items() if self._latest.get(key) is not None
        )

    def _time_left(self) -> str:
        if self._ends_at is not None:
            return _clock(max(self._ends_at - time.monotonic(), 0))
        return _clock((mean(list(self._durations)) or 0) * (self._total - self._latest["step"]))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _sparkline(values: Sequence[float | None]) -> str:
    size = -(-len(values) // _WIDTH)
    points = [mean(values[i : i + size]) or 0.0 for i in range(0, len(values), size)]
    low, span = min(points), max(points) - min(points) or 1
    return "".join(_BARS[round((point - low) / span * (len(_BARS) - 1))] for point in points)
