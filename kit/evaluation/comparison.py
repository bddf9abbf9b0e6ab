"""`kit compare`: runs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kit.evaluation.halves import half_of, picked_on, prompts_of
from kit.evaluation.pairs import pair_headline
from kit.evaluation.ranking import PICKED_ON_ALL, are_alike, is_relative, measure_of, on_the_best, rewards_behind
from kit.evaluation.results import gain_of, gain_text, is_fair
from kit.evaluation.seed_groups import groups_of
from kit.runs.folder import RunFolder
from kit.runs.snapshot import differing_paths
from kit.support.display import Block, Note, Shown, Table, number

_MOST_COLUMNS = 6


@dataclass(frozen=True)
class Comparison(Shown):
    runs: Sequence[dict[str, Any]]
    groups: Sequence[dict[str, Any]] = ()
    """The settings, each with its seeds taken together, from the best down."""

    def as_json(self) -> dict[str, Any]:
        return {"runs": list(self.runs), "groups": list(self.groups)}

    def _blocks(self) -> Sequence[Block]:
        runs = self.runs
        blocks: list[Block] = [self._by_column() if len(runs) <= _MOST_COLUMNS else self._by_row()]
        if runs[0]["eval"] and any(run["eval"] and not run["against_first"] for run in runs[1:]):
            blocks.append(
                Note("Some runs do not compare: their prompts or rewards differ, or many went unscored.", "yellow")
            )
        if len(runs) > 1 and any(group["result"] for group in self.groups):
            blocks += [self._ranking(), *self._sentences()]
        return blocks

    def _by_column(self) -> Table:
        def row(title: str, cells: Any) -> list[str]:
            return [title, *map(str, cells)]

        def changes(run: dict[str, Any]) -> dict[str, Any]:
            return run["eval"]["metrics"] | run["eval"]["overall"] if run["eval"] else {}

        runs = self.runs
        rows = [row(key, (run[key] for run in runs)) for key in ("status", "steps")]
        rows += [row(path, (run["settings"][path] for run in runs)) for path in runs[0]["settings"]]
        for name in {name: None for run in runs for name in changes(run)}:
            rows.append(row(name, (_moved(changes(run).get(name)) for run in runs)))
        rows.append(row("verdict", (run["eval"]["verdict"] if run["eval"] else "-" for run in runs)))
        rows.append(row("against the first", (_gain(run["against_first"]) for run in runs)))
        return Table(["", *(run["run"] for run in runs)], rows)

    def _by_row(self) -> Table:
        rows = []
        for run in self.runs:
            record = run["eval"]
            result = [_moved(record["overall"][record["headline"]]), record["verdict"]] if record else ["-", "-"]
            rows.append([run["run"], run["status"], str(run["steps"]), *result, _gain(run["against_first"])])
        return Table(["run", "status", "steps", "held-out score", "verdict", "against the first"], rows)

    def _ranking(self) -> Table:
        rows = []
        for group in self.groups:
            seeds, runs = group["seeds"], len(group["runs"])
            against = "best" if group["is_best"] else _gain(group["against_best"])
            counted = str(seeds) if seeds == runs else f"{seeds} of {runs}"
            rows.append([group["label"], counted, _moved(group["result"]), _gain(group["result"]), against])
        return Table(["setting", "seeds", "held-out score", "gain (95% interval)", "against the best"], rows)

    def _sentences(self) -> list[str]:
        if not (scored := [group for group in self.groups if group["result"]]):
            return ["No run has a held-out result."]
        first, behind = scored[0], [group for group in self.groups if group["is_ranked"] and not group["is_best"]]
        leads = [(group["label"], group["against_best"]) for group in behind]
        sentences = on_the_best(self.groups[0]["label"], leads, min(group["seeds"] for group in scored))
        if any(group["is_optimistic"] for group in scored):
            sentences = [PICKED_ON_ALL]
        if behind or len(scored) == 1:
            apart_from = " The settings were ranked on the other held-out prompts." if behind else ""
            sentences.append(f"The score is {first['measure']}, on {first['n']:,} prompts.{apart_from}")
        if apart := sum(not group["is_ranked"] for group in scored[1:]):
            sentences.append(f"Settings that are not ranked, since their prompts or measure differ: {apart:,}.")
        return sentences


def compare_runs(runs: Sequence[RunFolder]) -> Comparison:
    recipes = [run.info().recipe.settings() for run in runs]
    differing = differing_paths(recipes)
    records = [
        {
            "run": str(run.path),
            "status": run.status(),
            "steps": run.last_step(),
            "settings": {path: recipe.get(path) for path in differing},
            "eval": run.evaluation(),
            "against_first": _paired(runs[0], run) if i else None,
        }
        for i, (run, recipe) in enumerate(zip(runs, recipes, strict=True))
    ]
    return Comparison(records, groups_of(runs, recipes))


def _moved(change: dict[str, Any] | None) -> str:
    return f"{number(change['before'])} -> {number(change['after'])}" if change else "-"


def _gain(change: dict[str, Any] | None) -> str:
    return gain_text(change) if change else "-"


def _paired(first: RunFolder, other: RunFolder) -> dict[str, Any] | None:
    """The second run's final headline score less the first's, where they answered the same questions."""
    ours, theirs = first.replies("after"), other.replies("after")
    if prompts_of(ours) != prompts_of(theirs):
        return None
    metric, headline = measure_of(first)
    if not (ours and headline) or headline != measure_of(other)[1]:
        return None
    rewards = [rewards_behind(metric, headline, run.info().recipe.rewards) for run in (first, other)]
    if not are_alike(*rewards) or any(map(is_relative, rewards)):
        return None
    if "half" in (picked_on(first), picked_on(other)):
        ours, theirs = half_of(ours, picking=False), half_of(theirs, picking=False)
    if not ours:
        return None
    paired = pair_headline({"before": ours, "after": theirs}, metric, first.info().recipe.reward_weights)
    return {"measure": headline} | gain_of(paired) if is_fair(paired) else None
