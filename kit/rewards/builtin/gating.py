"""Making one reward depend on another."""

from kit.recipe.bundle import Bundle, RewardFunction
from kit.rewards.base import Batch, Reward, Score
from kit.rewards.calling import call
from kit.rewards.definition import definition_of
from kit.support.arguments import refusing_bools


@refusing_bools
def gate(reward: RewardFunction, *, when: RewardFunction, above: float = 0.0) -> Reward:
    """`reward`, but it counts only where `when` scores over `above`.

    A penalty passes through a closed gate: otherwise failing `when` would be a way to dodge it.
    """
    inner, condition = Bundle([reward, when])

    def one(earned: Score, passed: Score) -> Score:
        if not isinstance(passed, float):
            return passed
        return min(earned, 0.0) if isinstance(earned, float) and passed <= above else earned

    def score(batch: Batch) -> list[Score]:
        return list(map(one, call(inner.name, reward, batch), call(condition.name, when, batch)))

    options = {"reward": definition_of(reward), "when": definition_of(when), "above": above}
    gated = Reward(f"gated_{inner.name}", score, options, parts=(reward, when))
    if isinstance(reward, Reward):
        gated.on_failure, gated.timeout, gated.is_task = reward.on_failure, reward.timeout, reward.is_task
    return gated
