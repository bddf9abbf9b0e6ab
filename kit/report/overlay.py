"""`kit compare --html`: one page that works offline, with the runs' curves overlaid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from kit.report import charts, time_spent
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.text import printable, shorten

_COLOURS = ["#2563eb", "#d55e00", "#009e73", "#b5338a", "#e6ab02", "#56b4e9", "#5b21b6", "#7f4f24"]
_GREY = "#c9ced6"
_LONGEST_TEXT = 500


def write_overlay(comparison: Any, runs: Sequence[RunFolder], out: Path) -> None:
    metrics = {str(run.path): run.metrics() for run in runs}
    groups = comparison.groups
    colours = [*_COLOURS, *[_GREY] * len(groups)][: len(groups)]
    settings = [
        (colour, [metrics[run] for run in group["runs"]]) for colour, group in zip(colours, groups, strict=True)
    ]
    curves = {}
    if any(metrics.values()):
        curves = {by: charts.as_svg(charts.overlaid(settings, by == "time")) for by in ("step", "time")}

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["text"] = lambda value: printable(shorten(str(value), _LONGEST_TEXT))
    page = templates.get_template("overlay.html.j2").render(
        groups=groups,
        colours=colours,
        coloured=len(_COLOURS),
        sentences=comparison._sentences(),
        standings=comparison._ranking(),
        runs=comparison._by_row(),
        caveat=time_spent.caveat([run.info() for run in runs]),
        curves=curves,
    )
    files.write_text(out.resolve(), page)
