"""`kit train`."""

import contextlib
import io
import shlex
import shutil
import sys
import tempfile
import traceback
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from kit.commands.loaded_model import load_model
from kit.commands.preflight import Prepared, prepare, start_judges
from kit.commands.run import Run, RunLike
from kit.commands.train import early_stopping, fork, run_setup
from kit.commands.train.pipeline import Pipeline
from kit.commands.train.stop_signals import Stopper
from kit.data.examples import notes_on
from kit.evaluation.halves import prompts_of
from kit.evaluation.results import Evaluation
from kit.evaluation.selection import Halves
from kit.planning.doctor import build_tools
from kit.planning.planner import plan_to_run, require_a_prompt_each, rough, without_vllm
from kit.recipe import Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.report.live import View
from kit.report.page import write_report
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.runs.snapshot import snapshot
from kit.support.env_vars import global_rank, world_size
from kit.support.errors import Interrupted, KitError, OutOfMemory, UsageError, is_disk_full, one_line
from kit.support.log import noise_to
from kit.support.text import redact


def train(
    recipe: RecipeLike,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    check: bool = True,
    parent: RunLike | None = None,
    checkpoint: int | str | None = None,
) -> Run:
    """Train a recipe, and write its run folder to `out` (by default, under ./runs).

    `resume` goes on from the folder's last whole checkpoint, and starts afresh if there is no run there yet.
    `check=False` skips the model-free checks.
    `parent` is a run to start from: its final weights, or its `checkpoint`, which is a step, "best" or "last".
    """
    return train_from_command(recipe, out, resume, check, (), parent, checkpoint)


def train_from_command(
    source: RecipeLike,
    out: str | Path | None,
    resume: bool,
    check: bool,
    command: Sequence[str],
    start_from: RunLike | None = None,
    checkpoint: int | str | None = None,
) -> Run:
    """`command` is the command line so far, from which the one that resumes is made."""
    recipe = load_recipe(source)
    processes, is_rank_0 = world_size(), global_rank() == 0
    require_a_prompt_each(recipe, processes)
    with contextlib.ExitStack() as held:
        if is_rank_0:
            run = run_setup.choose_folder(recipe, out, resume)
        else:
            run = RunFolder(held.enter_context(tempfile.TemporaryDirectory()))
        begun = run_setup.begun(recipe, out) if resume else None
        now = begun.template_time() if begun else datetime.now()
        parent = fork.find_parent(run_setup.to_resume(recipe, out) if resume else None, start_from, checkpoint)
        recipe, notes = fork.fitted_to(parent, recipe) if parent else (recipe, [])
        record = snapshot(recipe)  # before any reward is called, and changes its own state
        was_same_game = bool(begun and begun.info()["data"]["same_game"])
        prepared = prepare(plan_to_run(recipe), now, parent.trained if parent else None, was_same_game)
        recipe, record["grpo"]["steps"] = prepared.recipe, prepared.recipe.grpo.steps  # epochs are steps by now
        notes += _preflight(prepared, check)
        run_setup.refuse_overwriting(run, resume)
        held.enter_context(run.locked())
        if run_setup.begin(run, prepared, record, parent, [*_program(processes), *command] if command else []):
            if parent and is_rank_0:
                fork.keep_copy(parent, run)
            how = f"kit.train(recipe, {str(run.path)!r}, resume=True)"
            if command:
                how = shlex.join([*_program(processes), *command, "--out", str(run.path), "--resume"])
            _carry_out(prepared, run, notes, is_rank_0, how)
        elif processes > 1:  # the others are waiting for this one, and the launcher ends them only on an error
            raise UsageError(_complete(run, recipe))
        else:
            print(_complete(run, recipe))
            write_report(run)
    return Run(run.path, recipe)


def _complete(run: RunFolder, recipe: Recipe) -> str:
    metrics, length = run.metrics(), "grpo.epochs" if run.info()["recipe"]["grpo"].get("epochs") else "grpo.steps"
    limits = [length] if len(metrics) == recipe.grpo.steps else []
    if early_stopping.has_stalled(early_stopping.held_out_scores(metrics), recipe.eval.patience):
        limits.append("eval.patience")
    if not limits and recipe.grpo.select == "learnable":
        return "This run is already complete: no prompt was left to learn from. For harder data, use --from."
    return f"This run is already complete. To go further, raise {' and '.join(limits) or length}."


def _program(processes: int) -> list[str]:
    """How to call the kit from here: under make, it is not on the PATH."""
    if processes > 1:
        return ["accelerate", "launch", "--multi_gpu", "--num_processes", str(processes), "-m", "kit"]
    script = Path(sys.executable).with_name("kit")
    if shutil.which("kit") == str(script):
        return ["kit"]
    if not script.exists():
        return [sys.executable, "-m", "kit"]
    return [str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)]


def _preflight(prepared: Prepared, check: bool) -> list[str]:
    """What the user should hear before training. An error stops it here."""
    recipe, plan = prepared.recipe, prepared.plan
    if recipe.eval.patience and not prepared.prompts.held_out:
        raise UsageError("eval.patience watches the held-out prompts, and there are none. Set data.held_out.")
    if recipe.eval.patience:
        Halves.of(prompts_of(prepared.prompts.held_out))  # refuses a set with an empty half
    findings = prepared.findings() if check else []
    if errors := [str(finding) for finding in findings if finding.level == "error"]:
        clues = [str(f) for f in findings if f.level == "warning" and f.reward and not f.by_design]
        way_out = "Nothing was trained. To train all the same, add --no-check (check=False)."
        raise KitError("\n".join([*clues, *errors, way_out]))
    notes = [str(finding).removeprefix("warning: ") for finding in findings if not finding.by_design]
    notes += prepared.prompts.warnings
    notes += notes_on(prepared.examples) if prepared.examples else []
    if not prepared.prompts.held_out:
        notes.append("No prompts are held out, so there will be no verdict. Set data.held_out.")
    if (wait := recipe.eval.patience) and recipe.grpo.steps <= (wait + 1) * (recipe.eval.every or 1):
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


def _carry_out(prepared: Prepared, run: RunFolder, notes: list[str], is_shown: bool, resume_with: str) -> None:
    recipe = prepared.recipe
    with noise_to(run.log_file) as visible, View(visible if is_shown else io.StringIO()) as view:
        stopper = Stopper(view.say)
        try:
            with stopper.listening():
                view.say(_introduction(prepared, run))
                view.phase(f"Loading {recipe.model.name}")
                start_judges(recipe)
                model = load_model(prepared.plan, prepared.chat, run.any_weights() or prepared.adapter)
                run.update(loaded_repository=model.policy.repository)
                Pipeline(prepared, model, run, view, stopper).run(notes)
                _close(run, "finished")
        except (Exception, KeyboardInterrupt) as error:
            problem = _explained(error, prepared, run)
            traceback.print_exc(file=sys.stderr)  # into the log
            with contextlib.suppress(Exception):  # the disk may be full
                _close(run, "stopped" if isinstance(problem, Interrupted) else "failed", redact(str(problem)))
            saved = f"Step {steps[-1]} is saved. " if (steps := run.checkpoints.steps()) else ""
            raise type(problem)(f"{problem}\n{saved}To go on: {resume_with}") from error
        if record := run.evaluation():
            view.show(Evaluation(record))
        view.say(f"Report: {run.report_file}\nTry it: {shlex.join([*_program(1), 'chat', str(run.path), '--base'])}")


def _introduction(prepared: Prepared, run: RunFolder) -> str:
    gpu, prompts = prepared.plan.backend.gpu, prepared.prompts
    size = "generated" if prompts.training_size is None else f"{prompts.training_size:,}"
    dropped = "".join(f"; {count:,} dropped: {reason}" for reason, count in prompts.dropped.items() if count)
    parent = run.info().get("parent")
    start = f", from step {parent['step']} of {parent['run']}" if parent else ""
    return (
        f"{prepared.recipe.name} on {gpu.name if gpu else 'the CPU'}, in {run.path}{start}\n"
        f"Prompts: {size} to train on, {len(prompts.held_out)} held out{dropped}"
    )


def _close(run: RunFolder, status: str, error: str | None = None) -> None:
    used = [line.get("memory_gib") or 0 for line in files.read_lines(run.metrics_file)]
    memory = {"estimated_peak_gib": run.info()["plan"]["peak_gib"], "measured_peak_gib": max(used, default=None)}
    run.update(status=status, error=error, memory=memory)
    write_report(run)


def _explained(error: BaseException, prepared: Prepared, run: RunFolder) -> KitError:
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Stopped.")
    if isinstance(error, OutOfMemory):
        return OutOfMemory(f"{error} {prepared.plan.advice}")
    if isinstance(error, KitError):
        return error
    if is_disk_full(error):
        return KitError(f"The disk that holds {run.path} is full. Free some space; the last checkpoint is whole.")
    return KitError(f"Training failed with {one_line(error)}\nThe traceback is in {run.log_file}.")
