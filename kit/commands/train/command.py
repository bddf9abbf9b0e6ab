"""`kit train`."""

import contextlib
import io
import shlex
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from kit.commands.loaded_model import load_model
from kit.commands.preflight import Prepared, start_judges
from kit.commands.run import Run, RunLike
from kit.commands.train import fork, run_setup
from kit.commands.train.pipeline import Pipeline
from kit.commands.train.resume import how_to_go_further
from kit.commands.train.run_setup import RunSetup
from kit.commands.train.stop_signals import Stopper
from kit.commands.train.time_budget import Clock, require_time_to_load
from kit.evaluation.results import Evaluation
from kit.evaluation.retention import Retention
from kit.planning.planner import require_a_prompt_each
from kit.recipe.loading import RecipeLike, load_recipe
from kit.report.live import View
from kit.report.page import write_report
from kit.runs.folder import RunFolder
from kit.runs.migrate import migrated_recipe
from kit.runs.records import MemoryRecord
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
    `check=False` skips the model-free checks, and measuring the teacher.
    `parent` is a run to start from: its final weights, or its `checkpoint`, a step, "best", "last" or "warm_start".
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
    started: float | None = None,
) -> Run:
    """Train a recipe. `command` is the command line so far, from which the one that resumes is made.

    `started` is when the command began, by `time.perf_counter`, if that was before this call.
    """
    started = time.perf_counter() if started is None else started
    asked, processes, is_rank_0 = load_recipe(migrated_recipe(source)), world_size(), global_rank() == 0
    require_a_prompt_each(asked, processes)
    folder = run_setup.find_folder(asked, out, resume)
    if is_rank_0:
        run_setup.require_writable(folder, asked, resume)
    resumed = folder if resume and folder.info_file.exists() else None
    parent = fork.find_parent(resumed, start_from, checkpoint)
    setup = run_setup.resolve(asked, resumed.begun() if resumed else None, parent)
    notes = [*setup.notes, *run_setup.check(setup.prepared, check)]
    recipe, typed = setup.prepared.recipe, [*_program(processes), *command] if command else []

    with contextlib.ExitStack() as held:
        run = folder if is_rank_0 else RunFolder(held.enter_context(tempfile.TemporaryDirectory()))
        run_setup.require_writable(run, asked, resume)  # again, since reading the data may have taken long
        held.enter_context(run.locked())
        if run_setup.begin(run, setup, typed):
            if parent and is_rank_0:
                fork.keep_copy(parent, run)
            _carry_out(setup, run, Clock(run, started), notes, is_rank_0, _how_to_resume(run, typed), check)
        elif processes > 1:  # the others are waiting for this one, and the launcher ends them only on an error
            raise UsageError(how_to_go_further(run, recipe))
        else:
            print(how_to_go_further(run, recipe))
            write_report(run)
    return Run(run.path, recipe)


def _how_to_resume(run: RunFolder, command: Sequence[str]) -> str:
    if command:
        return shlex.join([*command, "--out", str(run.path), "--resume"])
    return f"kit.train(recipe, {str(run.path)!r}, resume=True)"


def _program(processes: int) -> list[str]:
    """The command that calls the kit from here: under make, it is not on the PATH."""
    if processes > 1:
        return ["accelerate", "launch", "--multi_gpu", "--num_processes", str(processes), "-m", "kit"]
    script = Path(sys.executable).with_name("kit")
    if shutil.which("kit") == str(script):
        return ["kit"]
    if not script.exists():
        return [sys.executable, "-m", "kit"]
    return [str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)]


def _carry_out(
    setup: RunSetup, run: RunFolder, clock: Clock, notes: list[str], is_shown: bool, resume_with: str, check: bool
) -> None:
    prepared, recipe = setup.prepared, setup.prepared.recipe
    with noise_to(run.log_file) as visible, View(visible if is_shown else io.StringIO()) as view:
        stopper = Stopper(view.say)
        try:
            with stopper.listening():
                view.say(_introduction(setup, run))
                if is_shown:
                    require_time_to_load(prepared, clock)
                    if warning := prepared.plan.why_short_of_time:  # the other notes wait for the model
                        view.say(f"Warning: {warning}", "yellow")
                view.phase(f"Loading {recipe.model.name}")
                start_judges(recipe)
                model = load_model(prepared.plan, prepared.chat, run.any_weights() or prepared.adapter)
                run_setup.require_one_step_size(recipe, model.policy.ranks)
                run.update(loaded_repository=model.policy.repository)
                Pipeline(prepared, model, run, view, stopper, clock).run(notes, check)
                _close(run, clock, "finished")
        except (Exception, KeyboardInterrupt) as error:
            problem = _explained(error, prepared, run)
            traceback.print_exc(file=sys.stderr)  # into the log
            with contextlib.suppress(Exception):  # the disk may be full
                _close(run, clock, "stopped" if isinstance(problem, Interrupted) else "failed", redact(str(problem)))
            saved = f"Step {steps[-1]} is saved. " if (steps := run.checkpoints.steps()) else ""
            raise type(problem)(f"{problem}\n{saved}To go on: {resume_with}") from error
        if record := run.evaluation():
            view.show(Evaluation(record))
        elif record := run.retention():
            view.show(Retention(record))
        view.say(f"Report: {run.report_file}\nTry it: {shlex.join([*_program(1), 'chat', str(run.path), '--base'])}")


def _introduction(setup: RunSetup, run: RunFolder) -> str:
    prepared, parent = setup.prepared, setup.parent and setup.parent.record
    gpu, prompts = prepared.plan.backend.gpu, prepared.prompts
    size = "generated" if prompts.training_size is None else f"{prompts.training_size:,}"
    dropped = "".join(f"; {count:,} dropped: {reason}" for reason, count in prompts.dropped.items() if count)
    settled = ", ".join(f"{path}={value}" for path, value in setup.settled.items())
    start = f", from step {parent.step} of {parent.run}" if parent else ""
    return (
        f"{prepared.recipe.name} on {gpu.name if gpu else 'the CPU'}, in {run.path}{start}\n"
        f"Prompts: {size} to train on, {len(prompts.held_out)} held out{dropped}"
    ) + (settled and f"\nSettled: {settled}")


def _close(run: RunFolder, clock: Clock, status: str, error: str | None = None) -> None:
    used = [line.get("memory_gib") or 0 for line in run.metrics()]
    memory = MemoryRecord(estimated_peak_gib=run.info().plan.peak_gib, measured_peak_gib=max(used, default=None))
    clock.write()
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
