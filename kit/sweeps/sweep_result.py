"""A sweep that has ended, as the Python API hands it out."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.commands.run import Run
from kit.evaluation import ranking
from kit.evaluation.halves import picked_on
from kit.evaluation.ranking import Scores
from kit.evaluation.results import compare_replies, gain_text
from kit.evaluation.selection import Halves, ranked
from kit.report.page import write_report
from kit.runs import files
from kit.runs.folder import Record, RunFolder
from kit.runs.sweep_folder import SweepFolder
from kit.support.display import Block, Note, Shown, Table, number
from kit.support.errors import KitError
from kit.sweeps.grid import Setting, Trial
from kit.sweeps.trial_checks import Checked

_UNSCORED = "Over a fifth of its held-out prompts went unscored. Its events.jsonl has each failure."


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
        header = ["setting", "trials", f"{record['measure']}, picking half", "against the best, other half"]

        best, result = groups[0], record["result"]
        verdict = "bold green" if result["gain_low"] > 0 and not record["warnings"] else "bold yellow"
        sentences = [
            f"Best: {best['label']}, picked on {record['picked_on']:,} held-out prompts. On the other "
            f"{record['reported_on']:,}, {record['measure']} went from {number(result['before'])} to "
            f"{number(result['after'])}, a gain of {gain_text(result)}."
        ]
        if result["gain_low"] <= 0:
            sentences.append("That does not show that training helped.")
        leads = [(group["label"], group["against_best"]) for group in groups[1:] if group["score"] is not None]
        fewest = min(group["trials"]["finished"] for group in groups if group["score"] is not None)
        sentences += record["warnings"] or ranking.on_the_best(best["label"], leads, fewest)
        if record["left_out"]:
            sentences.append(
                f"Some trial has no score for {record['left_out']:,} of the prompts. A missing score counts as the "
                "worst in picking, and the intervals allow for any."
            )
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
    """Rank a sweep's settings, and make its result. `errors` are by trial."""
    measured = next(iter(checked.values()))
    scores: dict[str, Scores] = {}
    records: dict[str, Record] = {}
    for setting in settings:
        for trial in setting.trials:
            run, error = sweep.trial(trial.name), errors.get(trial.name)
            status = "failed" if error else "finished" if run.status() == "finished" else "stopped"
            if status == "finished" and (found := ranking.scores_of(run, measured.metric)):
                scores[trial.name] = found
            elif status == "finished":
                status, error = "failed", _UNSCORED
            records[trial.name] = {
                "run": str(run.path),
                "settings": setting.values,
                "seed": trial.recipe.grpo.seed,
                "status": status,
                "steps": run.last_step(),
                "error": error,
            }

    def scored(setting: Setting) -> list[Trial]:
        return [trial for trial in setting.trials if trial.name in scores]

    finished = {i: [scores[trial.name] for trial in scored(each)] for i, each in enumerate(settings) if scored(each)}
    if not finished:
        first = next(record for record in records.values() if record["error"])
        raise KitError(f"No trial has a result. {first['run']}: {first['error']}\nFix that, and run the sweep again.")
    picking, reporting = halves
    by_seed = ranked(finished, picking)
    order = list(by_seed)
    if not (order and (result := ranking.gain_over_seeds(finished[order[0]], reporting))):
        raise KitError(
            f"The trials in {sweep.path} are trained, but too few held-out prompts have a score in them all to pick "
            "one. Their events.jsonl has each failure of a reward, and `kit compare` shows what there is."
        )

    best = order[0]
    groups: list[Record] = []
    for place in [*order, *(place for place in range(len(settings)) if place not in finished)]:
        statuses = [records[trial.name]["status"] for trial in settings[place].trials]
        lead = None
        if place in order[1:]:
            lead = ranking.lead_over(finished[best], finished[place], reporting)
        groups.append(
            {
                "label": settings[place].label,
                "settings": settings[place].values,
                "trials": {status: statuses.count(status) for status in statuses},
                "score": statistics.fmean(by_seed[place]) if place in finished else None,
                "is_best": place == best,
                "against_best": lead,
            }
        )
    winner = scored(settings[best])[by_seed[best].index(max(by_seed[best]))]
    if len(records) > 1:
        _judge_as_picked(sweep.trial(winner.name))
    leads = [group["against_best"] for group in groups[1 : len(order)]]
    is_optimistic = any(each.picked_on == "all" for each in scores.values())
    scored_in_all = ranking.lined_up(list(scores.values()), [*picking, *reporting]).size
    record = {
        "sweep": str(sweep.path),
        "best": settings[best].values,
        "best_run": records[winner.name]["run"],
        "is_clear": not is_optimistic and all(lead and lead["gain_high"] < 0 for lead in leads) if leads else None,
        "measure": measured.headline,
        "picked_on": len(picking),
        "reported_on": ranking.lined_up(finished[best], reporting).size,
        "left_out": max(len(each.prompts) for each in checked.values()) - scored_in_all,
        "result": result,
        "warnings": [ranking.PICKED_ON_ALL] if is_optimistic else [],
        "groups": groups,
        "trials": list(records.values()),
    }
    begun = set(sweep.begun())
    trials = (trial for setting in settings for trial in setting.trials if trial.name in begun)
    runs = {trial.name: Run(sweep.path / trial.name, trial.recipe) for trial in trials}
    return Sweep(sweep.path, record, runs[winner.name], list(runs.values()))


def _judge_as_picked(run: RunFolder) -> None:
    """Judge the winner again: its verdict, report and model card must not rest on the prompts that it won on."""
    with run.locked():
        run.update(won_sweep=True)
        record = run.evaluation() or {}
        stages, weights = run.replies_by_stage(), run.info().recipe.reward_weights
        judged = record | compare_replies(stages, record.get("metric"), weights, picked_on(run))
        if judged != record:
            files.remove(run.report_file)  # so that a kill leaves none with the old verdict
            files.write_json(run.eval_file, judged)
            write_report(run)
