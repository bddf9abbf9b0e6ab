"""Runs' curves, for the pages and for notebooks."""

import io
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

from kit.rewards.scoring import mean
from kit.support.text import printable, shorten

_HEALTH = {
    "held_out": "held-out score",
    "tied": "share of tied groups",
    "length": "length in tokens",
    "cut_off": "share truncated",
    "turns": "turns per episode",
    "tool_calls": "tool calls per episode",
    "tool_errors": "tool errors per episode",
    "forked": "share of episodes that forked",
    "kl": "KL",
    "teacher_kl": "KL to the teacher",
    "distilled": "share graded by the teacher",
    "learning_rate": "learning rate",
    "entropy": "entropy",
    "tokens_per_second": "sampled tokens per second",
    "seconds": "seconds per step",
}
_COLUMNS = 3
_MOST_POINTS = 500
_OVERLAID_POINTS = 40
_MOST_REWARDS = 12
_TIME_UNITS = [("hours of training", 3600), ("minutes of training", 60), ("seconds of training", 1)]

Metrics = Sequence[dict[str, Any]]


def curves(metrics: Sequence[dict[str, Any]]) -> Any:
    """A matplotlib Figure: each reward, then the run's health."""
    names = {name: None for line in metrics for name in line.get("rewards", {})}
    series = [("total reward", [line.get("reward") for line in metrics], "#2563eb")]
    series += [(name, [line["rewards"].get(name) for line in metrics], "#2563eb") for name in names]
    series += [(title, [line.get(key) for line in metrics], "#b45309") for key, title in _HEALTH.items()]
    series = [entry for entry in series if any(value is not None for value in entry[1])]
    figure, panels = _grid([title for title, _, _ in series], height=2.2, top=0.14, bottom=0.12)
    for axes, (_, values, colour) in zip(panels, series, strict=True):
        points = [(line["step"], value) for line, value in zip(metrics, values, strict=True) if value is not None]
        _draw(axes, points, colour)
    return figure


def overlaid(settings: Sequence[tuple[str, Sequence[Metrics]]], by_time: bool) -> Any:
    """A Figure with every run in each panel. A setting is a colour and its runs' metrics; the first is drawn on top."""
    from matplotlib.collections import LineCollection

    runs = [(colour, metrics) for colour, seeds in settings for metrics in seeds][::-1]
    places = [_seconds(metrics) if by_time else [line["step"] for line in metrics] for _, metrics in runs]
    longest = max((along[-1] for along in places if along), default=0)
    unit, size = "step", 1
    if by_time:
        unit, size = next((each for each in _TIME_UNITS if longest >= 3 * each[1]), _TIME_UNITS[-1])

    def of_reward(name: str) -> list[list[Any]]:
        return [[line.get("rewards", {}).get(name) for line in metrics] for _, metrics in runs]

    def of_key(key: str) -> list[list[Any]]:
        return [[line.get(key) for line in metrics] for _, metrics in runs]

    names = list({name: None for _, metrics in runs[::-1] for line in metrics for name in line.get("rewards", {})})
    panels = [("total reward", of_key("reward")), (_HEALTH["held_out"], of_key("held_out"))]
    panels += [(name, of_reward(name)) for name in names[:_MOST_REWARDS] if len(names) > 1]
    panels += [(_HEALTH[key], of_key(key)) for key in ("tied", "length", "cut_off", "kl", "teacher_kl", "entropy")]
    panels = [(title, values) for title, values in panels if any(v is not None for run in values for v in run)]

    figure, grid = _grid([shorten(title, 40) for title, _ in panels], height=2.8, top=0.11, bottom=0.16)
    for axes, (_, values) in zip(grid, panels, strict=True):
        lines, colours = [], []
        for (colour, _), along, own in zip(runs, places, values, strict=True):
            points = [(place / size, value) for place, value in zip(along, own, strict=True) if value is not None]
            if len(points) == 1:
                axes.plot(*points[0], marker=".", color=colour)
            elif points:
                lines.append(list(zip(*_averaged(points, -(-len(points) // _OVERLAID_POINTS)), strict=True)))
                colours.append(colour)
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=1.3, alpha=0.85))
        axes.autoscale_view()
        axes.set_xlabel(unit, fontsize=8)
    return figure


def _seconds(metrics: Metrics) -> list[float]:
    """The steps' own time, so that loading, evaluation and a pause before resuming do not count."""
    return list(itertools.accumulate(line.get("seconds") or 0 for line in metrics))


def as_svg(figure: Any) -> str:
    import matplotlib

    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure.savefig(text, format="svg")
    svg = text.getvalue()
    return re.sub(r"(?s)<metadata>.*?</metadata>", "", svg[svg.index("<svg") :])


def _draw(axes: Any, points: list[tuple[int, float]], colour: str) -> None:
    is_smoothed = len(points) >= 20
    raw = _averaged(points, -(-len(points) // _MOST_POINTS))
    axes.plot(*raw, color=colour, linewidth=1, alpha=0.3 if is_smoothed else 1, marker="" if is_smoothed else ".")
    if is_smoothed:
        axes.plot(*_averaged(points, max(len(points) // 25, 4)), color=colour, linewidth=1.8)


def _averaged(points: Sequence[tuple[float, float]], size: int) -> list[list[float | None]]:
    chunks = [points[i : i + size] for i in range(0, len(points), size)]
    return [[mean(point[axis] for point in chunk) for chunk in chunks] for axis in (0, 1)]


def _grid(titles: Sequence[str], height: float, top: float, bottom: float) -> tuple[Any, list[Any]]:
    """A Figure and a panel for each title. `height` is a row's, in inches, and the margins are shares of a row."""
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system

    rows = max(-(-len(titles) // _COLUMNS), 1)
    figure = Figure(figsize=(11, height * rows))
    figure.subplots_adjust(left=0.05, right=0.99, top=1 - top / rows, bottom=bottom / rows, hspace=0.45)
    for index, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, _COLUMNS, index)
        axes.set_title(printable(title), loc="left", fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.2)
    return figure, figure.axes
