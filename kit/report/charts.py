"""A run's curves, for the report and for notebooks."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

from kit.rewards.scoring import mean
from kit.support.text import printable

_HEALTH = {
    "held_out": "held-out score",
    "tied": "share of tied groups",
    "length": "length in tokens",
    "cut_off": "share truncated",
    "turns": "turns per episode",
    "tool_calls": "tool calls per episode",
    "tool_errors": "tool errors per episode",
    "kl": "KL",
    "entropy": "entropy",
    "tokens_per_second": "sampled tokens per second",
    "seconds": "seconds per step",
}
_COLUMNS = 3
_MOST_POINTS = 500


def curves(metrics: Sequence[dict[str, Any]]) -> Any:
    """A matplotlib Figure: each reward, then the run's health."""
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system

    names = {name: None for line in metrics for name in line.get("rewards", {})}
    series = [("total reward", [line.get("reward") for line in metrics], "#2563eb")]
    series += [(name, [line["rewards"].get(name) for line in metrics], "#2563eb") for name in names]
    series += [(title, [line.get(key) for line in metrics], "#b45309") for key, title in _HEALTH.items()]
    series = [entry for entry in series if any(value is not None for value in entry[1])]
    rows = max(-(-len(series) // _COLUMNS), 1)
    figure = Figure(figsize=(11, 2.2 * rows))
    figure.subplots_adjust(left=0.05, right=0.99, top=1 - 0.14 / rows, bottom=0.12 / rows, hspace=0.45)
    for index, (title, values, colour) in enumerate(series, 1):
        axes = figure.add_subplot(rows, _COLUMNS, index)
        points = [(line["step"], value) for line, value in zip(metrics, values, strict=True) if value is not None]
        _draw(axes, points, colour)
        axes.set_title(printable(title), loc="left", fontsize=10, parse_math=False)
    return figure


def as_svg(figure: Any) -> str:
    import matplotlib

    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure.savefig(text, format="svg")
    svg = text.getvalue()
    return re.sub(r"(?s)<metadata>.*?</metadata>", "", svg[svg.index("<svg") :])


def _draw(axes: Any, points: list[tuple[int, float]], colour: str) -> None:
    def averaged(size: int) -> list[list[float | None]]:
        chunks = [points[i : i + size] for i in range(0, len(points), size)]
        return [[mean(point[axis] for point in chunk) for chunk in chunks] for axis in (0, 1)]

    is_smoothed = len(points) >= 20
    raw = averaged(-(-len(points) // _MOST_POINTS))
    axes.plot(*raw, color=colour, linewidth=1, alpha=0.3 if is_smoothed else 1, marker="" if is_smoothed else ".")
    if is_smoothed:
        axes.plot(*averaged(max(len(points) // 25, 4)), color=colour, linewidth=1.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.2)
