"""The metric: the reward that says whether the model got better."""

from kit.recipe import Recipe
from kit.rewards.base import Reward
from kit.rewards.calling import built_ins
from kit.support.errors import UsageError


def metric_of(recipe: Recipe) -> str | None:
    """`eval.metric`, or else the one built-in reward for the task. None leaves it to accuracy, or to the total."""
    if recipe.eval.metric:
        return recipe.eval.metric
    if any(reward.gold == "final" for reward in built_ins(recipe.rewards.functions)):
        return None
    tasks = [name for name, function, _ in recipe.rewards if isinstance(function, Reward) and function.is_task]
    if not any(recipe.rewards.weights) and len(tasks) != 1:  # as beside a teacher. The total is always 0
        tasks = [name for name, _, _ in recipe.rewards]
        if len(tasks) > 1:
            raise UsageError(f"Every reward has weight 0. Name the verdict's in eval.metric: {', '.join(tasks)}.")
    return tasks[0] if len(tasks) == 1 else None


def watched_metric(recipe: Recipe) -> str | None:
    """The reward that the others must not rise against."""
    parts = ((name, part) for name, function, _ in recipe.rewards for part in built_ins([function]))
    return metric_of(recipe) or next((name for name, part in parts if part.__name__ == "correctness"), None)
