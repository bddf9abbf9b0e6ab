"""`kit compare`."""

from os import PathLike
from pathlib import Path

from kit.evaluation.comparison import Comparison, compare_runs
from kit.report.overlay import write_overlay
from kit.runs import outputs
from kit.runs.sweep_folder import runs_in
from kit.support.errors import UsageError


def compare(*runs: str | PathLike[str], html: str | Path | None = None) -> Comparison:
    """Runs side by side: the settings that differ, and the results. A sweep stands for its trials.

    Runs that differ only in their seed are taken together. `html` names a file for a page with their curves.
    """
    if not runs:
        raise UsageError("Give at least one run to compare.")
    folders = [folder for path in runs for folder in runs_in(Path(path))]
    page = None if html is None else outputs.page_file(html, "--html")
    comparison = compare_runs(folders)
    if page:
        write_overlay(comparison, folders, page)
    return comparison
