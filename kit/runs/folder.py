"""One run's files. Reading them executes nothing, and no path inside them is needed to find another."""

import contextlib
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
from pydantic import ValidationError

from kit.runs import files, lock, outputs
from kit.runs.checkpoints import Checkpoints
from kit.runs.migrate import migrated, migrated_evaluation
from kit.runs.records import FORMAT_VERSION, RunRecord
from kit.support.errors import KitError, UsageError, one_line
from kit.support.strict_json import to_json

STAGES = ("before", "warm_start", "after")
"""When the held-out prompts are scored."""
Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = outputs.located(path)
        self.info_file = self.path / "run.json"
        self.recipe_file = self.path / "recipe.py"
        self.metrics_file = self.path / "metrics.jsonl"
        self.rollouts_file = self.path / "rollouts.jsonl"
        self.events_file = self.path / "events.jsonl"
        self.eval_file = self.path / "eval.json"
        self.retention_file = self.path / "retention.json"
        self.retention_start_file = self.path / "replies" / "retention_before.json"
        self.held_out_file = self.path / "held_out.jsonl"
        self.report_file = self.path / "report.html"
        self.log_file = self.path / "train.log"
        self.warm_start = self.path / "warm_start"
        self.warm_start_weights = self.warm_start / "weights"
        self.examples_file = self.warm_start / "examples.jsonl"
        self.parent_weights = self.path / "parent" / "weights"
        self.parent_prompts_file = self.path / "parent" / "trained_on.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "RunFolder":
        run = cls(Path(path))
        if not run.info_file.is_file():
            inside = min(run.path.glob("*/run.json"), default=None)
            example = f", such as {inside.parent}" if inside else ""
            raise UsageError(
                f"{run.path} is not a run folder: it has no run.json. Give the folder that training wrote{example}."
            )
        run.info()
        return run

    def info(self) -> RunRecord:
        """run.json, of whichever release, as today's record."""
        info = files.read_json(self.info_file)
        version = info.get("format_version") if isinstance(info, dict) else None
        if not isinstance(version, int):
            raise UsageError(f"{self.info_file} has no format_version, so grpo-kit did not write it.")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has run format {version}, which is newer than this grpo-kit reads "
                f"({FORMAT_VERSION}). Upgrade grpo-kit."
            )
        try:
            return RunRecord.model_validate(migrated(info, self.path))
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:  # too damaged to migrate
            problem = one_line(error)
        raise UsageError(f"{self.info_file} is damaged ({problem}). Restore it from a copy.")

    def begun(self) -> RunRecord | None:
        """The run's record. None where any recipe may start afresh: there is no run, or it failed before step 1."""
        info = self.info() if self.info_file.exists() else None
        is_void = info and info.status == "failed" and not (self.metrics() or self.warm_start.exists())
        return None if is_void else info

    def write(self, info: RunRecord) -> None:
        files.write_json(self.info_file, info.as_json())

    def update(self, **fields: Any) -> None:
        self.write(self.info().replace(**fields))

    def status(self) -> str:
        """The status: running, finished, stopped or failed; crashed when it says running and nothing holds the lock."""
        status = self.info().status
        return "crashed" if status == "running" and not lock.is_locked(self.path) else status

    def metrics(self) -> list[Record]:
        return list(files.read_lines(self.metrics_file))

    def last_step(self) -> int:
        return max((line["step"] for line in self.metrics()), default=0)

    def events(self, kind: str) -> list[Record]:
        return [event for event in files.read_lines(self.events_file) if event.get("kind") == kind]

    def add_event(self, kind: str, step: int, **fields: Any) -> None:
        files.append_lines(self.events_file, [{"kind": kind, "step": step, **fields}])

    def evaluation(self) -> Record | None:
        return migrated_evaluation(files.read_json(self.eval_file)) if self.eval_file.exists() else None

    def retention(self) -> Record | None:
        """The `retention` of eval.json, which a run has even if it held no prompts out."""
        return files.read_json(self.retention_file) if self.retention_file.exists() else None

    def add_evaluation(self, record: Record) -> None:
        """Keep a later evaluation under evals/, beside any that another process writes in the same second."""
        (folder := self.path / "evals").mkdir(exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (file := files.dated(folder, suffix=".json")).touch(exist_ok=False)
                return files.write_json(file, record)

    def replies_file(self, stage: str) -> Path:
        return self.path / "replies" / f"{stage}.jsonl"

    def replies(self, stage: str) -> list[Record]:
        return list(files.read_lines(self.replies_file(stage)))

    def replies_by_stage(self) -> dict[str, list[Record]]:
        return {stage: replies for stage in STAGES if (replies := self.replies(stage))}

    def has_replies(self, stage: str, rows: Sequence[Record]) -> bool:
        """Whether the stage's file holds a whole reply to each of these rows."""
        replies = self.replies(stage)
        is_whole = all(reply.keys() >= {"prompt", "text", "reward", "rewards"} for reply in replies)
        asked = to_json([row["prompt"] for row in rows])
        return is_whole and to_json([reply["prompt"] for reply in replies]) == asked

    @property
    def final_weights(self) -> Path:
        return self.path / ("adapter" if self.info().recipe.model.lora else "model")

    @property
    def has_final_weights(self) -> bool:
        return _has_whole_weights(self.final_weights)

    def starting_weights(self) -> Path | None:
        """The run's copy of the weights that it took from another run. None if it started from the base model."""
        if not (parent := self.info().parent):
            return None
        if not _has_whole_weights(self.parent_weights):
            raise UsageError(
                f"{self.parent_weights} is damaged or missing. Restore it from a copy, or from the weights of step "
                f"{parent.step} of {parent.run}."
            )
        return self.parent_weights

    def held_out(self) -> list[Record]:
        rows = list(files.read_lines(self.held_out_file))
        if len(rows) != self.info().data.held_out:
            raise UsageError(f"{self.held_out_file} is damaged or missing. Train with --resume to write it again.")
        return rows

    def weights(self, checkpoint: int | str | None = None) -> Path:
        """The final weights, or those of a step, of "best", of "last" or of "warm_start"."""
        steps = self.checkpoints.steps()
        if checkpoint is None:
            if self.has_final_weights:
                return self.final_weights
            advice = "Add --checkpoint last, or finish it with --resume." if steps else "Train it first."
            raise UsageError(f"{self.path} has no final weights, or they are damaged. {advice}")
        name = Path(str(checkpoint)).name.removeprefix("step-")
        if name == self.warm_start.name:
            if not _has_whole_weights(self.warm_start_weights):
                raise UsageError(f"{self.path} has no weights from a warm start, or they are damaged. Choose another.")
            return self.warm_start_weights
        step = {"best": self.checkpoints.best(), "last": max(steps, default=None)}.get(name)
        step = int(name) if name.isdecimal() else step
        if name == "best" and steps and step is None:
            raise UsageError(
                f"{self.path} has no best checkpoint, since nothing ranks them: that takes eval.every where "
                f"grpo.select chooses the groups. Choose from: {', '.join(map(str, steps))}, last."
            )
        if step is None or step not in steps:
            known = ", ".join([*map(str, steps), "best", "last"]) if steps else "none"
            raise UsageError(f"{self.path} has no checkpoint {checkpoint}. It has: {known}.")
        if not self.checkpoints.is_whole(step):
            raise KitError(f"The checkpoint {self.checkpoints.path(step)} is damaged. Choose another.")
        return self.checkpoints.path(step)

    def step_of(self, weights: Path) -> int:
        """How many steps trained the final weights, or a checkpoint's."""
        if weights == self.warm_start_weights:
            return 0
        if weights != self.final_weights:
            return int(weights.name.removeprefix("step-"))
        info = self.info()
        return info.picked.step if info.picked else self.last_step() or info.recipe.grpo.steps or 0

    def any_weights(self) -> Path | None:
        """A whole folder of weights that the run has saved. They all hold the same layers."""
        if self.has_final_weights:
            return self.final_weights
        for checkpoints in (self.checkpoints, Checkpoints(self.warm_start / "checkpoints")):
            if (step := checkpoints.latest()) is not None:
                return checkpoints.path(step)
        return next((folder for folder in (self.warm_start_weights, self.parent_weights) if folder.exists()), None)

    def is_empty(self) -> bool:
        """Whether a new run may begin here. A path among another run's files is refused."""
        outputs.require_usable(self.path, "--out")
        return outputs.is_vacant(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, and clear away the partial files that a kill left among the run's own."""
        with lock.locked(self.path):
            for entry in list(self.path.iterdir()):
                if (files.meant_for(entry) or entry.name) in outputs.RUN_NAMES:
                    for leftover in filter(files.meant_for, [entry, *entry.rglob(f"*{files.PARTIAL}")]):
                        files.remove(leftover)
            yield

    def rewind(self, step: int) -> None:
        """Forget all that came after a checkpoint, so that no step is on record twice."""
        self.checkpoints.drop_after(step)
        for log in (self.metrics_file, self.rollouts_file, self.events_file):
            files.drop_steps_after(log, step)

    def sync(self) -> None:
        for log in (self.metrics_file, self.rollouts_file, self.events_file, self.examples_file):
            files.sync(log)


def _has_whole_weights(folder: Path) -> bool:
    shards = list(folder.glob("*.safetensors"))
    return bool(shards) and all(map(_is_whole, shards))


def _is_whole(weights: Path) -> bool:
    """Whether saved weights are whole. Opening the file checks that it is as long as its header says."""
    try:
        with safetensors.safe_open(weights, "numpy"):
            return True
    except (safetensors.SafetensorError, OSError):
        return False
