"""`kit eval RECIPE`."""

from typing import Any

from kit.commands.loaded_model import load_model
from kit.commands.preflight import prepare, require_answers_for_pass_at, start_judges
from kit.core.protocols import SamplingParams
from kit.evaluation.baseline import LITTLE, NOTHING, Baseline, baseline_record
from kit.evaluation.remedies import remedy_for
from kit.evaluation.replies import reply_to, samples_for_each
from kit.planning.planner import plan_to_run
from kit.recipe import GRPO, Recipe
from kit.report.meter import metering
from kit.rewards.marks import marks_in
from kit.rewards.measure import metric_of
from kit.support.errors import UsageError
from kit.support.log import quietly


def baseline(recipe: Recipe, has_other_prompts: bool = False) -> Baseline:
    """Score the model that GRPO would start from, on the prompts that would be held out, or on all the recipe's."""
    warnings = ["The warm start was not run, and may change all of this."] if recipe.fixed_warm_start else []
    if recipe.model.adapter:
        warnings.append(f"This is the model with its adapter, {recipe.model.adapter}.")
    changes: dict[str, Any] = {"warm_start": None, "teacher": None}
    if recipe.is_taught_alone:  # the groups are judged as GRPO would see them
        changes |= {"eval.metric": metric_of(recipe)} | {f"rewards.{name}": 1 for name, _, _ in recipe.rewards}
        changes |= {"grpo.group_size": GRPO().group_size} if recipe.grpo.group_size == 1 else {}
    if has_other_prompts:
        changes |= {"data.held_out": 0, "data.held_out_split": None, "data.held_out_source": None}
        changes |= {"data.prove": False}  # every row is scored, as for a run
    with metering() as meter:
        meter.phase("Reading the model's settings and the data")
        prepared = prepare(plan_to_run(recipe.replace(changes)))
        warm_start, recipe, prompts, grpo = recipe.warm_start, prepared.recipe, prepared.prompts, prepared.recipe.grpo
        rows = prompts.unseen() if has_other_prompts else prompts.held_out
        if not rows:
            raise UsageError(f"{recipe.name} holds no prompts out. Set data.held_out, or give some with --data.")
        require_answers_for_pass_at(recipe, rows)

        with quietly():
            meter.phase(f"Loading {recipe.model.name}")
            start_judges(recipe)
            model = load_model(prepared.plan, prepared.chat, prepared.adapter)
            if prepared.adapter:
                model.policy.load(prepared.adapter)
            times = samples_for_each(recipe) + grpo.group_size
            meter.phase(f"Answering {len(rows):,} prompts {times} times", len(rows) * times)
            replies = reply_to(meter.counting(model.collector(recipe)), recipe, rows)
            seed, collector = (
                model.policy.ranks.seed_for(grpo.seed, "evaluation"),
                meter.counting(model.collector(recipe)),
            )
            groups = collector.collect(rows, grpo.group_size, SamplingParams.of(grpo), seed).groups
    record = baseline_record(replies, groups, marks_in(groups, recipe), metric_of(recipe), grpo)
    record["groups"]["temperature"] = grpo.temperature
    record |= recipe.eval.model_dump(include={"temperature", "pass_at"})
    is_stuck = record["verdict"] in (LITTLE, NOTHING)
    remedy = remedy_for(groups, recipe.replace(warm_start=warm_start), prepared.chat) if is_stuck else None
    record["remedy"] = remedy and remedy.text
    dropped = dict(+prompts.dropped) if has_other_prompts else {}
    return Baseline(record | {"dropped": dropped, "warnings": [*warnings, *prompts.warnings]})
