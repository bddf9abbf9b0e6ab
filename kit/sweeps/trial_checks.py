"""A sweep's checks before it trains: which settings can run, and that their trials will compare."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from kit.commands.preflight import Prepared, prepare
from kit.commands.train.resume import reward_changes, setting_changes
from kit.evaluation.halves import Prompt, prompts_of
from kit.evaluation.ranking import are_alike, is_relative, rewards_behind
from kit.evaluation.selection import Halves
from kit.planning.planner import plan_to_run
from kit.planning.step_size import USUAL_PROMPTS
from kit.recipe import Recipe
from kit.rewards.marks import has_answers
from kit.rewards.measure import metric_of
from kit.runs.folder import RunFolder
from kit.runs.snapshot import snapshot
from kit.runs.sweep_folder import SweepFolder
from kit.support.errors import KitError, UsageError
from kit.support.strict_json import to_json
from kit.sweeps.grid import Setting

# Settings that differ in nothing else have the same prompts, so the data is read once for them all.
_NOT_OF_THE_DATA = (
    "grpo.learning_rate", "grpo.beta", "grpo.temperature", "grpo.top_", "grpo.epsilon", "grpo.loss_type",
    "grpo.group_size", "grpo.prompts_per_step", "grpo.scale_rewards", "grpo.warmup_steps", "grpo.lr_scheduler_type",
    "grpo.weight_decay", "grpo.num_iterations", "grpo.steps", "grpo.hours",
)  # fmt: skip


@dataclass(frozen=True)
class Checked:
    """The prompts and the measure that a setting's trials will be scored on."""

    prompts: list[Prompt]
    metric: str | None
    headline: str
    has_gpu: bool
    prepared: Prepared


def with_common_bits(settings: Sequence[Setting], sweep: SweepFolder) -> list[Setting]:
    """Settle `model.bits="auto"` once for each model, or its trials would differ in more than what is tried.

    It is what the trials that have begun recorded; with none, the fewest that any setting's plan takes.
    """

    def kind_of(setting: Setting) -> tuple[str, bool] | None:
        model = setting.trials[0].recipe.model
        return (model.name, bool(model.lora)) if model.bits == "auto" else None

    def bits_of(alike: Sequence[Setting]) -> int | str:
        if begun := [info for each in alike for trial in each.trials if (info := sweep.trial(trial.name).begun())]:
            return begun[0].recipe.model.bits
        planned = []
        for each in alike:
            with contextlib.suppress(KitError):  # `check_settings` tells it
                planned.append(plan_to_run(each.trials[0].recipe).recipe.model.settled_bits)
        return min(planned, default="auto")

    kinds = list(map(kind_of, settings))
    bits = {kind: bits_of([each for each in settings if kind_of(each) == kind]) for kind in set(kinds) if kind}
    return [each.changed({"model.bits": bits[k]}) if k else each for each, k in zip(settings, kinds, strict=True)]


def with_common_step(settings: Sequence[Setting], sweep: SweepFolder) -> list[Setting]:
    """Settle `grpo.prompts_per_step="auto"` once: as the trials that have begun did, or as the smallest plan does."""
    unsettled = [each for each in settings if each.trials[0].recipe.grpo.prompts_per_step == "auto"]
    if begun := [info for each in unsettled for trial in each.trials if (info := sweep.trial(trial.name).begun())]:
        prompts = begun[0].recipe.grpo.prompts_per_step
    else:
        plans = []
        for each in unsettled:
            with contextlib.suppress(KitError):  # `check_settings` tells it
                plans.append(plan_to_run(each.trials[0].recipe))
        if not plans:
            return list(settings)
        plan = min(plans, key=lambda plan: (plan.recipe.grpo.settled_prompts, plan.recipe.grpo.epochs or 0))
        if plan.recipe.grpo.settled_prompts > USUAL_PROMPTS:  # the data may be too small for that
            with contextlib.suppress(KitError):
                plan = prepare(plan).plan
        prompts = plan.recipe.grpo.settled_prompts
    return [each.changed({"grpo.prompts_per_step": prompts}) if each in unsettled else each for each in settings]


def check_settings(settings: Sequence[Setting], sweep: SweepFolder) -> tuple[dict[int, Checked], dict[int, KitError]]:
    """By their place in the grid: the settings that can run, and why the others cannot."""
    checked: dict[int, Checked] = {}
    problems: dict[int, KitError] = {}
    read: dict[str, Checked] = {}
    for place, setting in enumerate(settings):
        recipe, begun = setting.trials[0].recipe, sweep.trial(setting.trials[0].name).begun()
        of_the_data = {path: value for path, value in setting.values.items() if not path.startswith(_NOT_OF_THE_DATA)}
        key = to_json([of_the_data, bool(begun and begun.data.same_game)])
        try:
            plan = plan_to_run(recipe)
            if key not in read:
                prepared = prepare(plan, begun)
                rows, metric = prepared.prompts.held_out, metric_of(recipe)
                headline = metric or ("strict_accuracy" if has_answers(recipe, rows) else "reward")
                read[key] = Checked(prompts_of(rows), metric, headline, False, prepared)
            checked[place] = dataclasses.replace(read[key], has_gpu=plan.backend.gpu is not None)
        except KitError as error:
            problems[place] = error
    return checked, problems


def common_halves(checked: Sequence[Checked]) -> Halves:
    most = max(len(each.prompts) for each in checked)
    if most < 2:
        raise UsageError(
            "A sweep picks on half of the held-out prompts and reports on the rest, so it needs 2 or more; this "
            f"recipe has {most}. Raise data.held_out."
        )
    shared = set.intersection(*(set(each.prompts) for each in checked))
    if len(shared) < max(most / 2, 2):
        raise UsageError(
            f"These settings share only {len(shared)} of {most} held-out prompts, so their scores would not compare. "
            "Give them all one data.held_out_source, and try no field that changes its questions."
        )
    return Halves.of(list(shared))


def require_one_measure(settings: Sequence[Setting], checked: dict[int, Checked]) -> None:
    way_out = "Name one reward to judge them all by, with --set eval.metric=NAME."
    if len(headlines := {each.headline for each in checked.values()}) > 1:
        raise UsageError(f"These settings would be judged by different measures: {sorted(headlines)}. {way_out}")
    behind = [
        rewards_behind(each.metric, each.headline, snapshot(settings[place].trials[0].recipe).rewards)
        for place, each in checked.items()
    ]
    if not all(are_alike(behind[0], other) for other in behind):
        raise UsageError(f"These settings weigh the rewards differently, so their totals would not compare. {way_out}")
    if is_relative(behind[0]):
        raise UsageError(f"A judge with compare=True scores each trial against its own start alone. {way_out}")


def refuse_changes(sweep: SweepFolder, settings: Sequence[Setting], checked: dict[int, Checked]) -> None:
    """Trials that were trained on one recipe must not be ranked among those of another."""
    for place, each in checked.items():
        for trial in settings[place].trials:
            run = sweep.trial(trial.name)
            if run.begun() and (changes := _changes(run, trial.recipe, each)):
                listed = "".join(f"\n  {change}" for change in changes)
                raise UsageError(
                    f"{sweep.path} cannot go on, since this differs from its trial {trial.name}:{listed}\n"
                    "Undo that, or use another --out."
                )


def _changes(run: RunFolder, recipe: Recipe, checked: Checked) -> list[str]:
    """The changes since a trial began. More steps count too: a longer run has another schedule from its start."""
    info, record = run.info(), snapshot(recipe)
    changes = setting_changes(info, record, checked.prepared.fingerprint)
    then, now = info.recipe.settings(), record.settings()
    for path in ("grpo.epochs" if record.grpo.epochs else "grpo.steps", "grpo.hours", "eval.patience"):
        if then[path] != now[path]:
            changes.append(f"{path}: {then[path]} -> {now[path]}")
    return changes or reward_changes(run, recipe, record, checked.prepared).changes
