"""Choosing a run's folder, and deciding whether a recipe may write to it."""

import hashlib
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kit.data.prompts import system_prompt
from kit.planning.doctor import installed, tested_versions
from kit.recipe import Recipe
from kit.rewards.calling import describe
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.runs.snapshot import differences, snapshot
from kit.support.errors import UsageError
from kit.support.listing import source_of
from kit.workflow.preflight import Prepared

_RUNS = Path("runs")


def choose_folder(recipe: Recipe, out: str | Path | None, resume: bool) -> RunFolder:
    if out is None and resume:
        earlier = [
            path for path in _RUNS.glob("*") if re.fullmatch(rf"{re.escape(recipe.name)}-\d{{8}}-\d{{6}}", path.name)
        ]
        if not earlier:
            raise UsageError(f"{_RUNS}/ holds no run of {recipe.name} to resume. Name its folder with --out.")
        out = max(earlier)
    run = RunFolder(out or _RUNS / f"{recipe.name}-{datetime.now():%Y%m%d-%H%M%S}")
    refuse_overwriting(run, resume)
    return run


def refuse_overwriting(run: RunFolder, resume: bool) -> None:
    if run.path.is_file() or not (run.is_empty() or run.info_file.exists()):
        raise UsageError(f"{run.path} holds something other than a run. Give --out a new or empty folder.")
    if run.info_file.exists():
        if run.status() == "running":
            raise UsageError(f"Another process is writing {run.path}. Wait for it, or use another --out.")
        if not resume:
            raise UsageError(f"{run.path} already holds a run. Add --resume to go on with it, or use another --out.")


def recipe_record(recipe: Recipe) -> dict[str, Any]:
    return snapshot(recipe, {name: describe(function) for name, function, _ in recipe.rewards})


def begin(run: RunFolder, prepared: Prepared) -> bool:
    """Write or renew run.json. False when the run is already complete."""
    recipe, plan = prepared.recipe, prepared.plan
    fingerprints = [prompts.fingerprint for prompts in (prepared.prompts, prepared.examples) if prompts]
    identity = {
        "recipe": recipe_record(recipe),
        "data_fingerprint": hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16],
    }
    if run.info_file.exists():
        old = run.info()
        if old["status"] == "failed" and not (run.metrics() or run.warm_start.exists()):
            files.remove(run.replies_file("before"))  # it never took a step, so any recipe may start it afresh
            files.remove(run.events_file)
        else:
            _refuse_changes(run, old, identity)
            if old["status"] == "finished" and old["recipe"]["grpo"]["steps"] == recipe.grpo.steps:
                return False
    gpu = plan.backend.gpu
    run.update(
        status="running",
        error=None,
        started=run.info().get("started")
        if run.info_file.exists()
        else datetime.now(UTC).isoformat(timespec="seconds"),
        **identity,
        seed=recipe.grpo.seed,
        system_prompt=system_prompt(recipe),
        chat_template=prepared.chat.template,
        data={
            "train": prepared.prompts.training_size,
            "held_out": len(prepared.prompts.held_out),
            "dropped": prepared.prompts.dropped,
        },
        device={
            "name": gpu.name if gpu else "cpu",
            "driver": gpu and gpu.driver,
            "precision": plan.budget.setup.precision,
        },
        plan=plan.as_json(),
        versions={package: installed(package) for package in ["grpo-kit", *tested_versions()]},
    )
    if recipe.file and recipe.file.is_file() and recipe.file != run.recipe_file.resolve():
        files.write_text(run.recipe_file, source_of(recipe.file))
    files.write_lines(run.held_out_file, prepared.prompts.held_out)
    return True


def _refuse_changes(run: RunFolder, old: dict[str, Any], new: dict[str, Any]) -> None:
    changes = differences(old["recipe"], new["recipe"])
    steps_were, steps_are = (record["recipe"]["grpo"]["steps"] for record in (old, new))
    if steps_are < steps_were:
        changes.append(f"grpo.steps: {steps_were} -> {steps_are} (it may only go up)")
    if old["data_fingerprint"] != new["data_fingerprint"]:
        changes.append(
            f"the data's prompts, golds or order: fingerprint {old['data_fingerprint']} -> {new['data_fingerprint']}"
        )
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UsageError(f"{run.path} cannot be resumed, since this differs:{listed}\nUndo that, or start a new run.")
    if old["status"] == "finished" and steps_are > steps_were and run.checkpoints.latest(lambda _: None) is None:
        raise UsageError(
            f"{run.path} has no whole checkpoint to go on from. Start a new run with model.adapter set to its adapter."
        )
