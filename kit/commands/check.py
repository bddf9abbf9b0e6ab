"""`kit check`: whether a recipe can learn."""

import contextlib

from kit.checks.findings import Check, Finding
from kit.checks.model_free import model_free
from kit.checks.sampled import with_samples
from kit.commands.loaded_model import load_model
from kit.commands.preflight import chat_format_or_guess, prepare, proved_prompts, start_judges
from kit.commands.teacher_check import with_teacher
from kit.core.protocols import SamplingParams
from kit.data.examples import notes_on, worked_examples
from kit.data.hint_survey import survey
from kit.data.splits import Prompts
from kit.planning.planner import plan_to_run
from kit.planning.shapes import positions_of
from kit.recipe import Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.recipe.locations import is_local
from kit.rendering.chat_format import ChatFormat
from kit.report.meter import metering
from kit.support.arguments import refusing_bools
from kit.support.errors import KitError, UsageError
from kit.support.log import quietly


@refusing_bools
def check(recipe: RecipeLike, *, model: bool = True, groups: int = 8) -> Check:
    """Whether a recipe can learn. `model=False` tries the rewards and the data alone, with no weights."""
    recipe = load_recipe(recipe)
    if groups < 1:
        raise UsageError(f"The check needs at least one group; got {groups}.")
    if not model:
        chat, warnings = chat_format_or_guess(recipe)
        positions = None
        with contextlib.suppress(KitError):  # the warning above has said why
            positions = positions_of(recipe.model.name, recipe.model.revision)
        notes = [Finding("warning", None, warning) for warning in warnings]
        prompts = proved_prompts(recipe, chat)
        if hints := survey(recipe, chat, prompts):
            prompts.warnings += hints.warnings
            recipe = recipe.replace({"teacher.hint_tokens": hints.room})
        return Check([*notes, *_about_examples(recipe, chat, prompts), *model_free(recipe, prompts, chat, positions)])

    with metering() as meter:
        meter.phase("Reading the data, and trying the rewards")
        prepared = prepare(plan_to_run(recipe))
        recipe, findings, rows = prepared.recipe, prepared.findings(), prepared.prompts.first(groups)
        with quietly():
            meter.phase(f"Loading {recipe.model.name}")
            start_judges(recipe)
            loaded, grpo = load_model(prepared.plan, prepared.chat, prepared.adapter), recipe.grpo
            if prepared.adapter:
                loaded.policy.load(prepared.adapter)
            meter.phase(f"Sampling {len(rows)} groups", len(rows) * grpo.group_size)
            collector = meter.counting(loaded.collector(recipe))
            sampled = collector.collect(rows, grpo.group_size, SamplingParams.of(grpo), grpo.seed).groups
            found = with_samples(findings, sampled, recipe, prepared.chat)
            return with_teacher(found, loaded, prepared.prompts, sampled, meter)


def _about_examples(recipe: Recipe, chat: ChatFormat, prompts: Prompts) -> list[Finding]:
    if not ((stage := recipe.fixed_warm_start) and chat.backend):
        return []
    try:
        examples = worked_examples(recipe, chat, prompts.held_out, prompts.held_out_tasks)
    except KitError as error:  # the hub may only be out of reach
        is_sure = is_local((stage.data or recipe.data).source)
        return [Finding("error" if is_sure else "warning", None, str(error))]
    return [Finding("warning", None, note) for note in notes_on(examples)]
