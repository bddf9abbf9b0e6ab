"""A run's set-up, in order: find its folder, resolve its recipe, check it, and write run.json."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kit.commands.preflight import Prepared, prepare
from kit.commands.train.fork import Parent, changes_to_fit
from kit.commands.train.resume import is_complete, require_resumable
from kit.core.ranks import Ranks
from kit.data.examples import notes_on
from kit.data.mapping.prompts import system_prompt
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS, all_schemas
from kit.evaluation.halves import prompts_of
from kit.evaluation.selection import Halves
from kit.planning.doctor import build_tools, installed, tested_versions
from kit.planning.plan_text import rough, without_vllm
from kit.planning.planner import plan_to_run, require_a_prompt_each
from kit.recipe import Recipe
from kit.rendering.tool_format import ToolFormat
from kit.rewards.predictions import labels_in
from kit.runs import files, images, outputs
from kit.runs.folder import RunFolder
from kit.runs.migrate import with_its_context
from kit.runs.records import FORMAT_VERSION, DeviceRecord, RecipeRecord, RunRecord
from kit.runs.snapshot import snapshot, with_recorded_bits
from kit.support.env_vars import global_rank, world_size
from kit.support.errors import KitError, UsageError, one_line
from kit.support.listing import source_of
from kit.support.text import redact

_RUNS = Path("runs")


@dataclass(frozen=True)
class RunSetup:
    prepared: Prepared
    recorded: RecipeRecord
    """The recipe, as run.json will hold it."""
    settled: dict[str, Any]
    """The settings that were worked out and not given, by dotted path."""
    parent: Parent | None
    notes: list[str]
    """What the user should hear about starting from the parent."""


def find_folder(recipe: Recipe, out: str | Path | None, resume: bool) -> RunFolder:
    """The run folder: `out`; or else the recipe's latest run, to resume; or else a new folder."""
    if out or not resume:
        return RunFolder(out or files.dated(_RUNS, f"{recipe.name}-"))
    pattern = rf"{re.escape(recipe.name)}-\d{{8}}-\d{{6}}"
    if not (runs := [path for path in _RUNS.glob("*") if re.fullmatch(pattern, path.name)]):
        raise UsageError(f"{_RUNS}/ holds no run of {recipe.name} to resume. Name its folder with --out.")
    return RunFolder(max(runs))


def require_writable(run: RunFolder, recipe: Recipe, resume: bool) -> None:
    if not (run.is_empty() or run.info_file.exists()):
        raise UsageError(f"{run.path} holds something other than a run. Give --out a new or empty folder.")
    if run.info_file.exists():
        if run.status() == "running":
            raise UsageError(f"Another process is writing {run.path}. Wait for it, or use another --out.")
        if not resume:
            raise UsageError(f"{run.path} already holds a run. Add --resume to go on with it, or use another --out.")
    outputs.require_apart(run.path, recipe)


def resolve(asked: Recipe, resumed: RunRecord | None, parent: Parent | None) -> RunSetup:
    """Resolve the recipe that was asked for to the one that trains. Nothing changes it afterwards.

    What the recipe leaves open is settled between the two snapshots, and is thereby printed and recorded.
    """
    inherited, notes = changes_to_fit(parent, asked) if parent else ({}, [])
    fitted = asked.replace(inherited)
    if resumed and resumed.predates_auto:
        fitted = with_its_context(fitted.replace(_defaults_kept(fitted, resumed.recipe)), resumed)
    unsettled = snapshot(fitted)  # before any of the user's code is called
    fitted = with_recorded_bits(fitted, resumed.recipe.model if resumed else parent.model if parent else None)
    if resumed and fitted.grpo.prompts_per_step == "auto":  # a fork is a new run, and settles its own
        fitted = fitted.replace({"grpo.prompts_per_step": resumed.recipe.grpo.prompts_per_step})
    if resumed and resumed.recipe.teacher and fitted.teacher and fitted.teacher.bits == "auto":
        fitted = fitted.replace({"teacher.bits": resumed.recipe.teacher.bits})
    require_a_prompt_each(fitted, world_size())
    prepared = prepare(plan_to_run(fitted), resumed, parent.trained if parent else None)
    recorded = snapshot(prepared.recipe, unsettled)
    recorded = recorded.replace(grpo=recorded.grpo.replace(epochs=fitted.grpo.epochs))  # they are steps by now
    given = unsettled.settings()
    settled = {path: value for path, value in recorded.settings().items() if value != given.get(path)}
    if hours := fitted.grpo.hours:  # the steps are known once some are timed, and hold until the hours change
        steps = resumed.recipe.grpo.steps if resumed and resumed.recipe.grpo.hours == hours else None
        recorded = recorded.replace(grpo=recorded.grpo.replace(steps=steps))
    return RunSetup(prepared, recorded, settled, parent, notes)


def _defaults_kept(recipe: Recipe, recorded: RecipeRecord) -> dict[str, Any]:
    """A run that began with a default that is now "auto" goes on with that number."""
    paths = ["grpo.learning_rate", "warm_start.learning_rate", "grpo.steps_per_sample"]
    now, then = snapshot(recipe).settings(), recorded.settings()
    return {path: then[path] for path in paths if now.get(path) == "auto" and path in then}


def require_one_step_size(recipe: Recipe, ranks: Ranks) -> None:
    """Each process plans for its own GPU, and GPUs of two kinds may settle on two sizes."""
    ours = recipe.grpo.settled_prompts
    if (first := ranks.broadcast(ours)) != ours:
        raise UsageError(f"These GPUs differ, and so do their plans. Set grpo.prompts_per_step={first}.")


def check(prepared: Prepared, model_free: bool) -> list[str]:
    """Run the checks before training, and return their warnings. An error stops the run here."""
    recipe, plan = prepared.recipe, prepared.plan
    if recipe.eval.patience and not prepared.prompts.held_out:
        raise UsageError("eval.patience watches the held-out prompts, and there are none. Set data.held_out.")
    if recipe.eval.patience:
        Halves.of(prompts_of(prepared.prompts.held_out))  # refuses a set with an empty half
    _log_in_to_wandb(recipe)
    findings = prepared.findings() if model_free else []
    if errors := [str(finding) for finding in findings if finding.level == "error"]:
        clues = [str(f) for f in findings if f.level == "warning" and f.reward and not f.by_design]
        way_out = "Nothing was trained. To train all the same, add --no-check (check=False)."
        raise KitError("\n".join([*clues, *errors, way_out]))
    notes = [str(finding).removeprefix("warning: ") for finding in findings if not finding.by_design]
    notes += prepared.prompts.warnings
    notes += notes_on(prepared.examples) if prepared.examples else []
    if not prepared.prompts.held_out:
        notes.append("No prompts are held out, so there will be no verdict. Set data.held_out.")
    wait = recipe.eval.patience
    if wait and not recipe.grpo.hours and recipe.grpo.steps <= (wait + 1) * (recipe.eval.every or 1):
        notes.append("eval.patience cannot end so short a run early, and only picks the best. Lower eval.every.")
    if plan.shape.why_rough:
        notes.append(rough(plan.shape.why_rough))
    if plan.verdict == "tight":
        notes.append(f"Memory is tight. {plan.advice}")
    if recipe.grpo.optim not in (None, plan.budget.setup.optimizer):
        notes.append(f"{recipe.grpo.optim} needs a GPU, so this run uses {plan.budget.setup.optimizer}.")
    if plan.why_not_vllm:
        notes.append(without_vllm(plan.why_not_vllm))
    if plan.backend.gpu:
        notes += [f"{item.name}: {item.found}. To fix it: {item.fix}" for item in build_tools() if item.fix]
    return notes


def _log_in_to_wandb(recipe: Recipe) -> None:
    """Now, since once training has begun its prompt would go to the log. If it is missing, the trainer says so."""
    is_wanted = "wandb" in (recipe.grpo.passed_through.get("report_to") or "")
    if is_wanted and global_rank() == 0 and importlib.util.find_spec("wandb"):
        try:
            importlib.import_module("wandb").login()
        except Exception as error:
            raise UsageError(f"Cannot log in to W&B ({one_line(error)}). Run: wandb login") from error


def begin(run: RunFolder, setup: RunSetup, command: Sequence[str]) -> bool:
    """Write or renew run.json, under the folder's lock. False when the run is already complete."""
    prepared, parent = setup.prepared, setup.parent
    if earlier := run.begun():  # read under the lock, since another process may have trained it since `resolve`
        is_proven = require_resumable(run, prepared, setup.recorded, command)
        if is_complete(run, prepared):
            return False
        if not is_proven:  # the pipeline makes them again, so the verdict has both its sides from one recipe
            for stage in ("before", "warm_start"):
                files.remove(run.replies_file(stage))
    else:  # a start that failed may have left these
        files.remove(run.replies_file("before"))
        files.remove(run.retention_start_file)
        files.remove(run.events_file)
        if parent and parent.weights_to_copy:
            files.remove(run.parent_weights.parent)
    run.write(_record(setup, earlier))
    if (file := prepared.recipe.file) and file.is_file() and file != run.recipe_file.resolve():
        files.write_text(run.recipe_file, redact(source_of(file)))
    files.write_lines(run.held_out_file, prepared.prompts.held_out)
    images.keep_whole(run.path, prepared.prompts.held_out)
    images.keep_thumbnails(run.path, prepared.prompts.held_out)
    return True


def _record(setup: RunSetup, earlier: RunRecord | None) -> RunRecord:
    prepared = setup.prepared
    recipe, plan, gpu = prepared.recipe, prepared.plan, prepared.plan.backend.gpu
    fields: dict[str, Any] = {
        "status": "running",
        "error": None,
        "recipe": setup.recorded,
        "data_fingerprint": prepared.fingerprint,
        "seed": recipe.grpo.seed,
        "system_prompt": system_prompt(recipe),
        "chat_template": prepared.chat.template,
        "template_time": prepared.chat.now,
        "data": prepared.prompts.record,
        "source_shape": prepared.prompts.shape,
        "labels": labels_in(setup.recorded.definitions, (row for row, _ in prepared.prompts.in_source_order())),
        "device": DeviceRecord(
            name=gpu.name if gpu else "cpu", driver=gpu.driver if gpu else None, precision=plan.budget.setup.precision
        ),
        "plan": plan.as_json(),
        "versions": {package: installed(package) for package in ["grpo-kit", *tested_versions()]},
    }
    if setup.parent:
        fields["parent"] = setup.parent.record
    if TOOL_SCHEMAS in prepared.prompts.columns:
        fields["tools"] = all_schemas(recipe)
        fields["tool_format"] = "native" if ToolFormat(prepared.chat).is_native else "plain"
    if prepared.prompts.most_images:
        fields["has_images"] = True
    if earlier:
        return earlier.replace(**fields)
    return RunRecord(format_version=FORMAT_VERSION, started=datetime.now(UTC).isoformat(timespec="seconds"), **fields)
