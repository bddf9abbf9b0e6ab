"""`kit runs`."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kit.commands.train.early_stopping import held_out_scores
from kit.evaluation.results import label_of
from kit.rewards.scoring import mean
from kit.runs import files
from kit.runs.folder import Record, RunFolder
from kit.support.display import Block, Note, Shown, Table, number
from kit.support.errors import KitError, UsageError, one_line

_MOST_FOLDERS = 50_000
_RECENT = 10  # steps
_KEYS = (
    "run", "status", "step", "steps", "hours", "hours_spent", "metric", "value", "before", "verdict", "picked_step",
    "parent", "started", "updated", "age_seconds", "problem",
)  # fmt: skip


@dataclass(frozen=True)
class RunList(Shown):
    runs: Sequence[Record]
    """The one that was written to last comes first."""
    folder: Path

    def as_json(self) -> dict[str, Any]:
        return {"runs": list(self.runs)}

    def _blocks(self) -> Sequence[Block]:
        if not self.runs:
            return [f"There are no runs in {self.folder}. `kit train RECIPE` starts one."]
        rows = [
            (run["run"], run["status"], _progress(run), _score(run), run["verdict"] or "-", _age(run["age_seconds"]))
            for run in self.runs
        ]
        problems = [Note(f"{run['run']}: {run['problem']}", "yellow") for run in self.runs if run["problem"]]
        return [Table(["run", "status", "step", "metric", "verdict", "updated"], rows), *problems]


def list_runs(folder: str | os.PathLike[str] | None = None) -> RunList:
    """The run folders in `folder` (by default, ./runs) at any depth, with their status, step, metric and age."""
    root = Path("runs" if folder is None else folder).expanduser()
    if folder is not None and not root.is_dir():
        raise UsageError(f"There is no folder {root}. Give the one that holds your runs.")
    runs = [_entry(RunFolder(path)) for path in _run_folders(root)]
    return RunList(sorted(runs, key=lambda run: run["updated"] or "", reverse=True), root)


def _run_folders(root: Path) -> Iterator[Path]:
    seen: set[Path] = set()
    for place, folders, names in os.walk(root, followlinks=True):
        if (real := Path(place).resolve()) in seen:  # through a link
            folders.clear()
            continue
        seen.add(real)
        if len(seen) > _MOST_FOLDERS:
            raise UsageError(f"{root} holds over {_MOST_FOLDERS:,} folders. Give the one that holds your runs.")
        folders[:] = sorted(name for name in folders if not name.startswith(".") and not name.endswith(files.PARTIAL))
        if "run.json" in names or {"metrics.jsonl", "rollouts.jsonl"} <= set(names):
            yield Path(place)


def _entry(run: RunFolder) -> Record:
    """A run's entry in the list, with as much as can be read. Nothing in the folder is executed."""
    entry: Record = dict.fromkeys(_KEYS) | {"run": str(run.path), "status": "damaged"}
    try:
        updated = max(file.stat().st_mtime for file in (run.info_file, run.metrics_file) if file.exists())
        entry["updated"] = datetime.fromtimestamp(updated, UTC).isoformat(timespec="milliseconds")
        entry["age_seconds"] = max(round(time.time() - updated), 0)
        info, metrics = RunFolder.open(run.path).info(), run.metrics()
        entry |= {
            "status": run.status(),
            "step": int(metrics[-1]["step"]) if metrics else 0,
            "steps": info.recipe.grpo.steps,
            "hours": info.recipe.grpo.hours,
            "hours_spent": info.clock and info.clock.seconds / 3600,
            "picked_step": info.picked and info.picked.step,
            "parent": info.parent and info.parent.run,
            "started": info.started,
        }
        entry |= _so_far(metrics)
        entry |= _result(record) if (record := run.evaluation()) else {}
    except KitError as error:
        entry["problem"] = str(error)
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        entry["problem"] = f"A file of it cannot be read ({one_line(error)})."
    return entry


def _so_far(metrics: Sequence[Record]) -> Record:
    if scores := held_out_scores(metrics):
        return {"metric": "held_out", "value": float(scores[-1])}
    reward = mean(line.get("reward") for line in metrics[-_RECENT:])
    return {} if reward is None else {"metric": "training_reward", "value": reward}


def _result(record: Record) -> Record:
    change = record["metrics"][record["metric"]] if record.get("metric") else record["overall"][record["headline"]]
    before, after = (None if change[stage] is None else float(change[stage]) for stage in ("before", "after"))
    return {"metric": str(record["headline"]), "value": after, "before": before, "verdict": str(record["verdict"])}


def _progress(run: Record) -> str:
    if run["step"] is None:
        return "-"
    done = f"{run['step']}/{run['steps']}"
    if run["hours"]:
        done = f"{run['step']}, {run['hours_spent'] or 0:.2f}/{run['hours']:g} h"
    return done + (f", kept {run['picked_step']}" if run["picked_step"] else "")


def _score(run: Record) -> str:
    if run["value"] is None:
        return "-"
    start = "" if run["before"] is None else f"{number(run['before'])} -> "
    return f"{label_of(run['metric'])} {start}{number(run['value'])}"


def _age(seconds: int | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size} {unit} ago"
    return f"{seconds} s ago"
