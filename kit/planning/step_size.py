"""`grpo.prompts_per_step="auto"`: the largest step whose further samples are nearly free."""

from collections.abc import Callable

from kit.core.budget import Budget
from kit.planning.duration import Fill, hours, step_seconds
from kit.planning.speeds import Timing
from kit.recipe import Recipe

USUAL_PROMPTS = 2
_MOST_PROMPTS = 64  # for each process
_FEWEST_STEPS = 100  # that epochs or hours must still hold
_FEWEST_STEPS_A_PASS = 8  # so that the steps that are sampled at once share no prompt


def least_prompts(gpus: int, rows: int | None) -> int:
    return max(min(USUAL_PROMPTS, rows or USUAL_PROMPTS), gpus)


def prompts_for(
    least: Recipe, budget_of: Callable[[Recipe], Budget], timing: Callable[[bool], Timing], gpus: int, rows: int | None
) -> tuple[int, str]:
    """The prompts in a GPU's step, and why not more, as a clause.

    `least` has the smallest step, `timing` takes `at_best`, and `rows` counts the training prompts where that is known.
    """
    grpo, smallest = least.grpo, budget_of(least)

    def why_not(prompts: int) -> str | None:
        recipe = least.replace({"grpo.prompts_per_step": prompts})
        budget = budget_of(recipe)
        if rows and prompts * _FEWEST_STEPS_A_PASS > rows:
            return "the data is small"
        if budget.verdict != "fits" or Fill.of(recipe, budget, gpus).share > 1:
            return "there is no room for more"
        if budget.setup.steps_per_sample < smallest.setup.steps_per_sample:
            return "more would leave less room for carrying replies over"
        if rows and grpo.epochs and recipe.grpo.in_steps(rows).steps < _FEWEST_STEPS:
            return f"more would leave grpo.epochs under {_FEWEST_STEPS} steps"
        if grpo.hours and hours(recipe, budget, timing(False), gpus, _FEWEST_STEPS) > grpo.hours:
            return f"more could leave grpo.hours under {_FEWEST_STEPS} steps"
        sampling, update = step_seconds(recipe, budget, timing(True), gpus)
        return "with more, the update would take longer than sampling" if update > sampling else None

    prompts = grpo.settled_prompts
    while prompts < _MOST_PROMPTS * gpus:
        if reason := why_not(prompts + gpus):
            return prompts, reason
        prompts += gpus
    return prompts, "that is the most that it takes"
