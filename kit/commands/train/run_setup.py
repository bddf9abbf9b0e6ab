"""Choosing a run's folder, and deciding whether a recipe may write to it."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kit.commands.preflight import Prepared
from kit.commands.train.fork import Parent
from kit.commands.train.resume import reward_changes
from kit.data.mapping.prompts import system_prompt
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS, all_schemas
from kit.planning.doctor import installed, tested_versions
from kit.recipe import Recipe
from kit.rendering.tool_format import ToolFormat
from kit.runs import files, images, outputs
from kit.runs.folder import RunFolder
from kit.runs.snapshot import changes_since
from kit.support.errors import UsageError
from kit.support.listing import source_of
from kit.support.strict_json import to_json
from kit.support.text import redact

_RUNS = Path("runs")


def choose_folder(recipe: Recipe, out: str | Path | None, resume: bool) -> RunFolder:
    if out is None and resume:
        out = _latest_run(recipe)
        if out is None:
            raise UsageError(f"{_RUNS}/ holds no run of {recipe.name} to resume. Name its folder with --out.")
    run = RunFolder(out or files.dated(_RUNS, f"{recipe.name}-"))
    refuse_overwriting(run, resume)
    outputs.require_apart(run.path, recipe)
    return run


def to_resume(recipe: Recipe, out: str | Path | None) -> RunFolder | None:
    out = out or _latest_run(recipe)
    return run if out is not None and (run := RunFolder(out)).info_file.exists() else None


def begun(recipe: Recipe, out: str | Path | None) -> RunFolder | None:
    run = to_resume(recipe, out)
    return None if run is None or run.has_never_trained() else run


def _latest_run(recipe: Recipe) -> Path | None:
    pattern = rf"{re.escape(recipe.name)}-\d{{8}}-\d{{6}}"
    return max((path for path in _RUNS.glob("*") if re.fullmatch(pattern, path.name)), default=None)


def refuse_overwriting(run: RunFolder, resume: bool) -> None:
    if not (run.is_empty() or run.info_file.exists()):
        raise UsageError(f"{run.path} holds something other than a run. Give --out a new or empty folder.")
    if run.info_file.exists():
        if run.status() == "running":
            raise UsageError(f"Another process is writing {run.path}. Wait for it, or use another --out.")
        if not resume:
            raise UsageError(f"{run.path} already holds a run. Add --resume to go on with it, or use another --out.")


def begin(
    run: RunFolder, prepared: Prepared, record: dict[str, Any], parent: Parent | None, command: Sequence[str]
) -> bool:
    """Write or renew run.json, with `record` as its recipe. False when the run is already complete."""
    recipe, plan = prepared.recipe, prepared.plan
    identity = {"recipe": record, "data_fingerprint": fingerprint_of(prepared)}
    if run.info_file.exists():
        old = run.info()
        if run.has_never_trained():
            files.remove(run.replies_file("before"))
            files.remove(run.events_file)
            if parent and parent.weights_to_copy:
                files.remove(run.parent_weights.parent)
        else:
            _refuse(run, _changes(old, identity) or _other_split(run, prepared), command)
            _require_weights(run, old, identity)
            changes, is_proven = reward_changes(run, recipe, record, prepared)
            _refuse(run, changes, command)
            is_finished = old["status"] == "finished" and old["recipe"]["grpo"]["steps"] == recipe.grpo.steps
            is_finished = is_finished and _patience(old["recipe"]) == recipe.eval.patience
            if is_finished and _has_all_results(run, prepared):
                return False
            if not is_proven:  # the pipeline makes them again, so the verdict has both its sides from one recipe
                for stage in ("before", "warm_start"):
                    files.remove(run.replies_file(stage))
    gpu = plan.backend.gpu
    run.update(
        status="running",
        error=None,
        started=run.info().get("started")
        if run.info_file.exists()
        else datetime.now(UTC).isoformat(timespec="seconds"),
        **identity,
        **({"parent": parent.record} if parent else {}),
        seed=recipe.grpo.seed,
        system_prompt=system_prompt(recipe),
        chat_template=prepared.chat.template,
        **_tools_shown(prepared),
        **({"has_images": True} if prepared.prompts.most_images else {}),
        template_time=prepared.chat.now.isoformat(),
        data=prepared.prompts.record,
        device={
            "name": gpu.name if gpu else "cpu",
            "driver": gpu and gpu.driver,
            "precision": plan.budget.setup.precision,
        },
        plan=plan.as_json(),
        versions={package: installed(package) for package in ["grpo-kit", *tested_versions()]},
    )
    if recipe.file and recipe.file.is_file() and recipe.file != run.recipe_file.resolve():
        files.write_text(run.recipe_file, redact(source_of(recipe.file)))
    files.write_lines(run.held_out_file, prepared.prompts.held_out)
    images.keep_whole(run.path, prepared.prompts.held_out)
    images.keep_thumbnails(run.path, prepared.prompts.held_out)
    return True


def _tools_shown(prepared: Prepared) -> dict[str, Any]:
    """For chat and exports. The list is empty where each row brings its own."""
    if TOOL_SCHEMAS not in prepared.prompts.columns:
        return {}
    tool_format = "native" if ToolFormat(prepared.chat).is_native else "plain"
    return {"tools": all_schemas(prepared.recipe), "tool_format": tool_format}


def fingerprint_of(prepared: Prepared) -> str:
    fingerprints = [prompts.fingerprint for prompts in (prepared.prompts, prepared.examples) if prompts]
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16]


def _patience(record: dict[str, Any]) -> int | None:
    return record["eval"]["patience"]


def _has_all_results(run: RunFolder, prepared: Prepared) -> bool:
    held_out = prepared.prompts.held_out
    stages = ["before", "warm_start", "after"] if run.warm_start.exists() else ["before", "after"]
    has_replies = all(run.has_replies(stage, held_out) for stage in stages)
    try:
        return run.has_final_weights and has_replies and bool(run.held_out()) == bool(run.evaluation())
    except UsageError:  # one of those files is damaged
        return False


def _refuse(run: RunFolder, changes: list[str], command: Sequence[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UsageError(
            f"{run.path} cannot be resumed, since this differs:{listed}\n"
            f"Undo that, or start a new run{_from_its_weights(run, command)}"
        )


def _from_its_weights(run: RunFolder, command: Sequence[str]) -> str:
    """The end of a sentence: the command that goes on from the run's latest weights, if it has any."""
    info = run.info()
    step = None if info["status"] == "finished" and run.has_final_weights else run.checkpoints.latest(lambda _: None)
    if step is None and not run.has_final_weights:
        return "."
    has_warm_start = bool(info["recipe"]["warm_start"])  # which its weights have had
    if command:
        flags = ["--set", "warm_start=none"] * has_warm_start + ["--from", str(run.path)]
        return f" from its weights: {shlex.join([*command, *flags, *['--checkpoint', str(step)] * bool(step)])}"
    recipe = "recipe.replace(warm_start=None)" if has_warm_start else "recipe"
    checkpoint = f", checkpoint={step}" if step else ""
    return f" from its weights (--from): kit.train({recipe}, parent={str(run.path)!r}{checkpoint})"


def _other_split(run: RunFolder, prepared: Prepared) -> list[str]:
    """Of the same rows, others may be held out now, or kept from training for being too like those that are."""
    then, now = run.info()["data"], prepared.prompts.record
    stored = [row.get("prompt") for row in files.read_lines(run.held_out_file)]
    is_whole = len(stored) == then["held_out"]  # if not, it is written again
    is_same = not is_whole or to_json(stored) == to_json([row["prompt"] for row in prepared.prompts.held_out])
    if is_same and all(then[count] == now[count] for count in ("train", "held_out")):
        return []
    return ["which of the rows are held out, and which are trained on"]


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = changes_since(old["recipe"], new["recipe"])
    steps_were, steps_are = (record["recipe"]["grpo"]["steps"] for record in (old, new))
    if steps_are < steps_were:
        changes.append(f"grpo.steps: {steps_were} -> {steps_are} (it may only go up)")
    if old["data_fingerprint"] != new["data_fingerprint"]:
        changes.append(
            "the data's prompts, golds or order, or the environment's held-out tasks: "
            f"fingerprint {old['data_fingerprint']} -> {new['data_fingerprint']}"
        )
    return changes


def _require_weights(run: RunFolder, old: dict[str, Any], new: dict[str, Any]) -> None:
    steps_were, steps_are = (record["recipe"]["grpo"]["steps"] for record in (old, new))
    if old["status"] != "finished" or run.checkpoints.latest(lambda _: None) is not None:
        return
    if not run.has_final_weights:
        raise UsageError(f"{run.path} has lost its weights, and has no whole checkpoint. Restore them from a copy.")
    if steps_are > steps_were or _patience(old["recipe"]) != _patience(new["recipe"]):
        raise UsageError(
            f"{run.path} has no whole checkpoint to go on from. Start a new run from its weights, with --from."
        )
