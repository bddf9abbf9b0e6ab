"""`kit compare`: runs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kit.evaluation.pairs import headline_of, pair_headline
from kit.evaluation.results import gain_of, gain_text, is_fair
from kit.rewards.base import PART
from kit.runs.folder import RunFolder
from kit.runs.snapshot import differences, flatten, with_defaults
from kit.support.display import Block, Note, Shown, Table, number


@dataclass(frozen=True)
class Comparison(Shown):
    runs: Sequence[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        return {"runs": list(self.runs)}

    def _blocks(self) -> Sequence[Block]:
        def row(title: str, cells: Any) -> list[str]:
            return [title, *map(str, cells)]

        def changes(run: dict[str, Any]) -> dict[str, Any]:
            return run["eval"]["metrics"] | run["eval"]["overall"] if run["eval"] else {}

        def moved(change: dict[str, Any] | None) -> str:
            return f"{number(change['before'])} -> {number(change['after'])}" if change else "-"

        runs = self.runs
        rows = [row(key, (run[key] for run in runs)) for key in ("status", "steps")]
        rows += [row(path, (run["settings"][path] for run in runs)) for path in runs[0]["settings"]]
        for name in {name: None for run in runs for name in changes(run)}:
            rows.append(row(name, (moved(changes(run).get(name)) for run in runs)))
        rows.append(row("verdict", (run["eval"]["verdict"] if run["eval"] else "-" for run in runs)))
        rows.append(
            row("against the first", (gain_text(run["against_first"]) if run["against_first"] else "-" for run in runs))
        )
        blocks: list[Block] = [Table(["", *(run["run"] for run in runs)], rows)]
        if runs[0]["eval"] and any(run["eval"] and not run["against_first"] for run in runs[1:]):
            blocks.append(
                Note("Some runs do not compare: their prompts or rewards differ, or many went unscored.", "yellow")
            )
        return blocks


def compare_runs(runs: Sequence[RunFolder]) -> Comparison:
    recipes = [dict(flatten(with_defaults(run.info()["recipe"]))) for run in runs]
    paths = {path: None for recipe in recipes for path in recipe if path != "file"}
    differing = [path for path in paths if len({repr(recipe.get(path)) for recipe in recipes}) > 1]
    return Comparison(
        [
            {
                "run": str(run.path),
                "status": run.status(),
                "steps": max((metrics["step"] for metrics in run.metrics()), default=0),
                "settings": {path: recipe.get(path) for path in differing},
                "eval": run.evaluation(),
                "against_first": _paired(runs[0], run) if i else None,
            }
            for i, (run, recipe) in enumerate(zip(runs, recipes, strict=True))
        ]
    )


def _paired(first: RunFolder, other: RunFolder) -> dict[str, Any] | None:
    """The second run's final headline score less the first's, where they answered the same questions."""
    ours, theirs = first.replies("after"), other.replies("after")
    if not ours or [reply["prompt"][-1] for reply in ours] != [reply["prompt"][-1] for reply in theirs]:
        return None
    metric, other_metric = ((run.evaluation() or {}).get("metric") for run in (first, other))
    headline = metric or headline_of(ours[0])
    if headline != (other_metric or headline_of(theirs[0])):
        return None
    if metric or headline == "reward":
        rewards = [_behind(metric, run.info()["recipe"]["rewards"]) for run in (first, other)]
        # A judge that compares has scored each run against its own start.
        if differences(rewards[0], rewards[1]) or "compare=True" in str(rewards):
            return None
    paired = pair_headline({"before": ours, "after": theirs}, metric)
    return {"measure": headline} | gain_of(paired) if is_fair(paired) else None


def _behind(metric: str | None, rewards: dict[str, Any]) -> dict[str, Any]:
    """The part of a recipe's record that a metric depends on, or that the total does."""
    if metric:
        name = metric.partition(PART)[0]
        rewards = {name: rewards[name] | {"weight": 1}}
    return {"rewards": rewards}
