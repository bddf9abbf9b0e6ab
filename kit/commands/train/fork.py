"""`kit train --from`: a run that starts from another's weights, and then needs nothing of that run's folder."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kit.backends.loading.unsloth_tables import canonical
from kit.commands import run_prompts
from kit.commands.run import RunLike
from kit.data.seen_prompts import SeenPrompts
from kit.evaluation.halves import picked_on
from kit.recipe import Lora, Recipe
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.runs.records import ModelRecord, ParentRecord
from kit.support.errors import UsageError

_TRAINING_STATE = shutil.ignore_patterns("optimizer*", "reference.*", "progress.json", "checkpoint.json")


@dataclass(frozen=True)
class Parent:
    record: ParentRecord
    trained: SeenPrompts
    model: ModelRecord
    """The settings that its weights were trained under."""
    weights_to_copy: Path | None = None
    """None once the run has its copy."""


def find_parent(own: RunFolder | None, given: RunLike | None, checkpoint: int | str | None) -> Parent | None:
    """Find the parent run. `own`, the run that is resumed, remembers its parent, which need not be given again."""
    if checkpoint is not None and given is None:
        raise UsageError("--checkpoint chooses among the weights of another run. Name that run with --from (parent=).")
    if own and given is not None and Path(given).expanduser().resolve() == own.path.resolve():
        raise UsageError(f"{own.path} cannot start from itself. To resume it, leave out --from; or use another --out.")
    if own is None or (given is not None and not own.begun()):
        return None if given is None else _opened(RunFolder.open(given), checkpoint)
    record = own.info().parent
    if given is not None:
        _require_same_parent(own, record, Path(given).expanduser().resolve(), checkpoint)
    if not record:
        return None
    if not (own.parent_weights.exists() or own.metrics() or own.warm_start.exists()):  # killed while it copied them
        parent = _opened(RunFolder.open(record.run), record.checkpoint and (record.step or record.checkpoint))
        return replace(parent, record=parent.record.replace(checkpoint=record.checkpoint, was_picked=record.was_picked))
    own.starting_weights()
    return Parent(record, SeenPrompts(run_prompts.inherited_signatures(own)), own.info().recipe.model)


def _opened(run: RunFolder, checkpoint: int | str | None) -> Parent:
    weights, info = run.weights(checkpoint), run.info()
    earlier = info.parent
    step, warnings = run.step_of(weights), [*(earlier.warnings if earlier else []), *run_prompts.gaps(run)]
    trained = SeenPrompts(run_prompts.recorded_signatures(run, step))
    if (picked := picked_on(run, checkpoint)) == "all":
        name = run.path.resolve().name
        warnings.append(f'The weights of {name} were picked on all its held-out prompts, so "before" is optimistic.')
    record = ParentRecord(
        run=str(run.path.resolve()),
        checkpoint=None if checkpoint is None else str(checkpoint),
        step=step,
        had_warm_start=bool(info.warm_start_steps or (earlier and earlier.had_warm_start)),
        was_picked=picked == "half",
        marks=len(trained.signatures),
        warnings=warnings,
    )
    return Parent(record, trained, info.recipe.model, weights)


def _require_same_parent(
    own: RunFolder, record: ParentRecord | None, given: Path, checkpoint: int | str | None
) -> None:
    if record:
        is_same_step = checkpoint is None or str(checkpoint) in (record.checkpoint, str(record.step))
        if given == Path(record.run) and is_same_step:
            return
    start = f"step {record.step} of {record.run}" if record else "the base model"
    raise UsageError(
        f"{own.path} started from {start}. To resume it, leave out --from and --checkpoint; for a new run, use "
        "another --out."
    )


def changes_to_fit(parent: Parent, recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    """The changes that give the recipe the LoRA of the parent's weights, and what the user should hear."""
    model, theirs, name = recipe.model, parent.model, parent.record.run
    notes = [*parent.record.warnings, *_about_the_base(recipe, theirs, name)]
    _require_same_kind(recipe, theirs, name)
    changes: dict[str, Any] = {}
    if model.lora and theirs.lora and model.lora != (lora := Lora(**theirs.lora.as_json())):
        changes["model.lora"] = lora
        if _shape(lora) != _shape(model.lora):
            notes.append(f"The LoRA is that of {name} ({_shape(lora)}), and not the recipe's ({_shape(model.lora)}).")
    if model.adapter:
        changes["model.adapter"] = None
        notes.append(f"model.adapter is not used, since this run starts from {name}.")
    if recipe.fixed_warm_start and parent.record.had_warm_start:
        notes.append(
            f"{name} had a warm start, and this run does one on top of all that it learnt. To go straight to GRPO, "
            "start again with: --set warm_start=none"
        )
    return changes, notes


def _about_the_base(recipe: Recipe, theirs: ModelRecord, name: str) -> list[str]:
    model, notes = recipe.model, []
    if Path(theirs.name).is_absolute() and not Path(theirs.name).exists():
        notes.append(f"{name} was trained on {theirs.name}, which is gone. {model.name} is taken to be that model.")
    elif canonical(model.name) != canonical(theirs.name):
        raise UsageError(
            f"{name} was trained on {theirs.name}, and its weights mean nothing on {model.name}. To start from "
            f"it, add: --set model.name={theirs.name}"
        )
    if model.revision != theirs.revision:
        raise UsageError(
            f"{name} was trained on another revision of {theirs.name}. To start from it, add: "
            f"--set model.revision={theirs.revision}"
        )
    if model.bits not in ("auto", theirs.bits):
        notes.append(f"{name} was trained in {theirs.bits} bits, so in {model.bits} it may answer otherwise.")
    return notes


def _require_same_kind(recipe: Recipe, theirs: ModelRecord, name: str) -> None:
    merged = "`kit export RUN --format merged`, and name that folder in model.name"
    if recipe.model.lora and not theirs.lora:
        raise UsageError(
            f"{name} tuned every weight, and this recipe trains a LoRA. To tune every weight again, add: --set "
            f"model.lora=none --set model.bits=16. For a LoRA on top of it, run {merged}."
        )
    if theirs.lora and not recipe.model.lora:
        raise UsageError(
            f"{name} trained a LoRA, and this recipe tunes every weight. To go on with its LoRA, add: --set "
            f"model.lora.rank={theirs.lora.rank}. To tune every weight of it, run {merged}."
        )


def _shape(lora: Lora) -> str:
    layers = ", ".join(sorted(lora.targets)) if lora.targets else "the usual layers"
    return f"rank {lora.rank}, alpha {lora.alpha or lora.rank}, on {layers}"


def keep_copy(parent: Parent, run: RunFolder) -> None:
    """Copy what is needed of the parent into the run: the parent may be pruned, trained further or deleted."""
    if not parent.weights_to_copy:
        return
    files.remove(run.replies_file("before"))
    with files.replacing(run.parent_weights.parent) as partial:
        files.write_lines(
            partial / run.parent_prompts_file.name, (signature._asdict() for signature in parent.trained.signatures)
        )
        try:
            shutil.copytree(parent.weights_to_copy, partial / run.parent_weights.name, ignore=_TRAINING_STATE)
        except OSError as error:
            reason = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror
            raise UsageError(
                f"Cannot copy {parent.weights_to_copy} to {run.path}: {reason}. See that it is still there and that "
                "the disk has room, and add --resume."
            ) from error
