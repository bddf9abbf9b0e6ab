"""A sweep that has ended, as the Python API hands it out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.evaluation import standings
from kit.evaluation.picking import Halves, ranked
from kit.evaluation.results import gain_text
from kit.evaluation.standings import Scores
from kit.recipe.grid import Setting, Trial
from kit.runs.folder import Record
from kit.runs.sweeps import SweepFolder
from kit.support.display import Block, Note, Shown, Table, number
from kit.support.errors import KitError
from kit.workflow.run import Run
from kit.workflow.sweep_checks import Checked

_UNSCORED = "Over a fifth of its held-out prompts went unscored. Its events.jsonl has each failure."
_PICKED_TWICE = "eval.patience picked its checkpoints on all the held-out prompts, which flatters that gain."


class Sweep(Shown):
    def __init__(self, path: Path, record: Record, run: Run, runs: Sequence[Run]) -> None:
        self.path, self._record = path, record
        self.run = run
        """The best setting's best trial."""
        self.runs = list(runs)
        """Every trial that began, in the grid's order."""

    @property
    def best(self) -> dict[str, Any]:
        """Each tried path's best value, as `recipe.replace` takes them."""
        return dict(self._record["best"])

    def as_json(self) -> Record:
        return self._record

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Sweep({str(self.path)!r}, best={self.best!r})"

    def _blocks(self) -> Sequence[Block]:
        record, groups = self._record, self._record["groups"]
        rows = []
        for group in groups:
            against = gain_text(group["against_best"]) if group["against_best"] else "-"
            counted = ", ".join(f"{count} {status}" for status, count in group["trials"].items())
            rows.append([group["label"], counted, number(group["score"]), "best" if group["is_best"] else against])
        header = ["setting", "trials", f"{record['measure']}, picking half", "against the best, all prompts"]

        best, result = groups[0], record["result"]
        verdict = "bold green" if result["gain_low"] > 0 else "bold yellow"
        sentences = [
            f"Best: {best['label']}, picked on {record['picked_on']:,} held-out prompts. On the other "
            f"{record['reported_on']:,}, {record['measure']} went from {number(result['before'])} to "
            f"{number(result['after'])}, a gain of {gain_text(result)}."
        ]
        if result["gain_low"] <= 0:
            sentences.append("That does not show that training helped.")
        sentences += record["warnings"]
        leads = [(group["label"], group["against_best"]) for group in groups if group["against_best"]]
        fewest = min(group["trials"]["finished"] for group in groups if group["score"] is not None)
        sentences += standings.on_the_best(best["label"], leads, fewest)
        if record["left_out"]:
            sentences.append(f"Left out: prompts that some trial has no score for ({record['left_out']:,}).")
        if any("stopped" in group["trials"] for group in groups):
            sentences.append("Those stopped were clearly behind. To finish them, run this again without --halving.")
        failures = [Note(f"{each['run']}: {each['error']}", "red") for each in record["trials"] if each["error"]]
        ending = f"Its best run: {record['best_run']}"
        return [Table(header, rows), *failures, Note(sentences[0], verdict), *sentences[1:], ending]


def conclude(
    sweep: SweepFolder,
    settings: Sequence[Setting],
    checked: Mapping[int, Checked],
    halves: Halves,
    errors: Mapping[str, str],
) -> Sweep:
    """`errors` are by trial."""
    measured = next(iter(checked.values()))
    scores: dict[str, Scores] = {}
    records: dict[str, Record] = {}
    for setting in settings:
        for trial in setting.trials:
            run, error = sweep.trial(trial.name), errors.get(trial.name)
            status = "failed" if error else "finished" if run.status() == "finished" else "stopped"
            if status == "finished" and (found := standings.scores_of(run, measured.metric)):
                scores[trial.name] = found
            elif status == "finished":
                status, error = "failed", _UNSCORED
            records[trial.name] = {
                "run": str(run.path),
                "settings": setting.values,
                "seed": trial.recipe.grpo.seed,
                "status": status,
                "steps": max((line["step"] for line in run.metrics()), default=0),
                "error": error,
            }

    def scored(setting: Setting) -> list[Trial]:
        return [trial for trial in setting.trials if trial.name in scores]

    finished = {i: [scores[trial.name] for trial in scored(each)] for i, each in enumerate(settings) if scored(each)}
    if not finished:
        first = next(record for record in records.values() if record["error"])
        raise KitError(f"No trial has a result. {first['run']}: {first['error']}\nFix that, and run the sweep again.")
    picking, reporting = halves.scored_in(finished)
    if not (picking and reporting):
        raise KitError(
            f"The trials in {sweep.path} are trained, but too few held-out prompts have a score in them all to pick "
            "one. Their events.jsonl has each failure of a reward, and `kit compare` shows what there is."
        )

    order = ranked(finished, picking)
    best = order[0]
    groups: list[Record] = []
    for place in [*order, *(place for place in range(len(settings)) if place not in finished)]:
        statuses = [records[trial.name]["status"] for trial in settings[place].trials]
        lead = None
        if place in order[1:]:
            lead = standings.lead_over(finished[best], finished[place], [*picking, *reporting])
        groups.append(
            {
                "label": settings[place].label,
                "settings": settings[place].values,
                "trials": {status: statuses.count(status) for status in statuses},
                "score": standings.mean_of(finished[place], picking) if place in finished else None,
                "is_best": place == best,
                "against_best": lead,
            }
        )
    winner = max(scored(settings[best]), key=lambda trial: standings.mean_of([scores[trial.name]], picking))
    leads = [group["against_best"] for group in groups if group["against_best"]]
    record = {
        "sweep": str(sweep.path),
        "best": settings[best].values,
        "best_run": records[winner.name]["run"],
        "is_clear": all(lead["gain_high"] < 0 for lead in leads) if leads else None,
        "measure": measured.headline,
        "picked_on": len(picking),
        "reported_on": len(reporting),
        "left_out": max(len(each.prompts) for each in checked.values()) - len(picking) - len(reporting),
        "result": standings.gain_over_seeds(finished[best], reporting),
        "warnings": [_PICKED_TWICE] if winner.recipe.eval.patience else [],
        "groups": groups,
        "trials": list(records.values()),
    }
    begun = set(sweep.begun())
    trials = (trial for setting in settings for trial in setting.trials if trial.name in begun)
    runs = {trial.name: Run(sweep.path / trial.name, trial.recipe) for trial in trials}
    return Sweep(sweep.path, record, runs[winner.name], list(runs.values()))
