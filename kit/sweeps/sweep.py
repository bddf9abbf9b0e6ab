"""`kit sweep`. All its state is in the trials' folders, so resuming is doing it again."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.evaluation.ranking import scores_of
from kit.evaluation.selection import RUNGS, Halves, clear_losers
from kit.recipe import Recipe
from kit.recipe.loading import RecipeLike, find, load_recipe
from kit.runs.folder import RunFolder
from kit.runs.sweep_folder import SweepFolder, rung_stage
from kit.support.env_vars import world_size
from kit.support.errors import Interrupted, UsageError
from kit.support.text import printable, redact
from kit.sweeps import trial_checks
from kit.sweeps.grid import Setting, Trial, settings_of
from kit.sweeps.launcher import Launcher, Slot, gpu_slots
from kit.sweeps.serialise import SentFile, SentObject
from kit.sweeps.sweep_result import Sweep, conclude
from kit.sweeps.trial_checks import Checked


def sweep(
    recipe: RecipeLike,
    grid: Mapping[str, Iterable[Any]],
    out: str | Path | None = None,
    *,
    seeds: int = 1,
    halving: bool = False,
    changes: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Sweep:
    """Train every combination of the grid's values, such as `{"grpo.learning_rate": [1e-5, 1e-4]}`, and pick the best.

    The trials are run folders in `out` (by default, runs/NAME-sweep), and calling this again resumes them.
    `halving` stops clear losers early. `changes` sets fields in every trial. `check=False` skips the model-free checks.
    """
    if world_size() > 1:
        raise UsageError("A sweep starts a process on each GPU by itself. Run it without accelerate or torchrun.")
    base = load_recipe(recipe)
    settings = settings_of(base, grid, seeds, changes or {})
    if halving and any(setting.trials[0].recipe.grpo.hours for setting in settings):
        raise UsageError(
            "Halving compares trials after a share of their steps, which grpo.hours leaves open. Leave out --halving, "
            "and each trial has those hours; or add --set grpo.steps=N."
        )
    if not base.rewards.functions:
        raise UsageError("A sweep ranks its trials by a reward, and this recipe has none. Add one, with weight 0.")
    sent = SentObject(recipe) if isinstance(recipe, Recipe) else SentFile(find(recipe))
    folder = SweepFolder(out or Path("runs", f"{base.name}-sweep"))
    folder.refuse_overwriting()

    settings = trial_checks.with_common_step(trial_checks.with_common_bits(settings, folder), folder)
    checked, errors = _checked(settings, folder)
    halves = trial_checks.common_halves(list(checked.values()))
    trial_checks.require_one_measure(settings, checked)
    names = [trial.name for setting in settings for trial in setting.trials]
    with folder.locked():
        trial_checks.refuse_changes(folder, settings, checked)
        folder.write(names)
        slots = _slots(settings, checked)
        done = sum(_is_finished(folder.trial(name)) for name in names)
        _say(f"{len(names)} trials in {folder.path}, {len(slots)} at a time{f'; {done} are finished' if done else ''}.")
        if others := set(folder.begun()) - set(names):
            _say(f"Trials of an earlier grid stay there, and take no part: {len(others)}.")
        launcher = Launcher(sent, folder, slots, check, _say)
        runnable = {place: settings[place] for place in checked}
        try:
            if halving:
                errors |= _halve(launcher, folder, runnable, next(iter(checked.values())).metric, halves)
            else:
                errors |= launcher.run(_to_train(folder, runnable.values(), errors))
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped. {folder.path} keeps the trials. To go on, run the same sweep again.") from None
        result = conclude(folder, settings, checked, halves, errors)
        folder.write(names, result=result.as_json())
    return result


def _checked(settings: Sequence[Setting], folder: SweepFolder) -> tuple[dict[int, Checked], dict[str, str]]:
    """The settings that can run, and the errors of the others' trials."""
    checked, problems = trial_checks.check_settings(settings, folder)
    if not checked:
        raise problems[0]
    errors: dict[str, str] = {}
    for place, problem in problems.items():
        _say(f"{settings[place].label} cannot run, and is left out: {problem}")
        errors |= {trial.name: redact(str(problem)) for trial in settings[place].trials}
    return checked, errors


def _slots(settings: Sequence[Setting], checked: Mapping[int, Checked]) -> list[Slot]:
    if not any(each.has_gpu for each in checked.values()):
        return [{}]
    torch = sys.modules.get("torch")
    if torch and torch.cuda.memory_reserved() > 2**30:
        _say(
            "Warning: this process holds a model on the GPU, which leaves less for the trials. If they run out "
            "of memory, restart it and run the sweep before anything that loads a model."
        )
    if any("://" in setting.trials[0].recipe.model.sampler for setting in settings):
        return [{}]  # a vLLM server samples for one run at a time
    return gpu_slots()


def _halve(
    launcher: Launcher, folder: SweepFolder, settings: Mapping[int, Setting], metric: str | None, halves: Halves
) -> dict[str, str]:
    """Successive halving: train to each rung, and stop the clear losers. Returns the errors by trial."""
    errors: dict[str, str] = {}
    while True:
        alive = dict(settings)
        for rung in RUNGS:
            if len(alive) > 1:
                errors |= launcher.run(_to_train(folder, alive.values(), errors, rung), rung)
                alive = _survivors(folder, alive, errors, rung, metric, halves)
        errors |= launcher.run(_to_train(folder, alive.values(), errors))
        standing = {place: setting for place, setting in settings.items() if not _has_failed(setting, errors)}
        if len(standing) == len(settings):
            return errors
        settings = standing  # a leader that failed later must not keep the others stopped


def _has_failed(setting: Setting, errors: Mapping[str, str]) -> bool:
    return all(trial.name in errors for trial in setting.trials)


def _to_train(
    folder: SweepFolder, settings: Iterable[Setting], errors: Mapping[str, str], rung: float | None = None
) -> list[Trial]:
    """The trials to train, seed by seed, so that every setting has a result before any has two."""
    trials = []
    for of_one_seed in zip(*(setting.trials for setting in settings), strict=True):
        for trial in of_one_seed:
            run = folder.trial(trial.name)
            is_at_rung = rung is not None and run.replies_file(rung_stage(rung)).exists()
            if not (trial.name in errors or is_at_rung or _is_finished(run)):
                trials.append(trial)
    return trials


def _survivors(
    folder: SweepFolder,
    alive: Mapping[int, Setting],
    errors: Mapping[str, str],
    rung: float,
    metric: str | None,
    halves: Halves,
) -> dict[int, Setting]:
    """The settings that go on from a rung. One with a trial that has no score there, as when past it, is not judged."""
    judged = {}
    alive = {place: setting for place, setting in alive.items() if not _has_failed(setting, errors)}
    for place, setting in alive.items():
        runs = [folder.trial(trial.name) for trial in setting.trials if trial.name not in errors]
        scores = [found for run in runs if (found := scores_of(run, metric, rung_stage(rung)))]
        if len(scores) == len(runs):
            judged[place] = scores
    losers = clear_losers(judged, halves)
    for place in losers:
        _say(f"{alive[place].label} is clearly behind after {rung:.0%} of its steps, and goes no further.")
    return {place: setting for place, setting in alive.items() if place not in losers}


def _is_finished(run: RunFolder) -> bool:
    """Whether a run has finished, with all its results. Resuming makes any again that were lost."""
    if not (run.info_file.exists() and run.status() == "finished"):
        return False
    counts = {len(run.replies(stage)) for stage in ("before", "after")}
    return run.has_final_weights and run.eval_file.exists() and counts == {run.info().data.held_out}


def _say(text: str) -> None:
    print(printable(redact(text)), flush=True)
