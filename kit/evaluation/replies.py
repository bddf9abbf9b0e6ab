"""A policy's scored replies to held-out prompts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kit.data.sources import Row
from kit.evaluation.results import Reply
from kit.recipe import Recipe
from kit.rewards.answers import final_gold, grade
from kit.rewards.calling import built_ins, columns_needed
from kit.rewards.scoring import Scorer

if TYPE_CHECKING:
    from kit.engine.policy import Policy
    from kit.engine.rollouts import Group


def reply_to(policy: "Policy", recipe: Recipe, rows: Sequence[Row]) -> list[Reply]:
    """The decoding and the seed are the same at every stage."""
    from kit.engine.rollouts import make_groups, seed_for
    from kit.engine.sampling import Decoding

    scorer = Scorer(recipe.rewards, recipe.grpo.reward_timeout)
    seed = seed_for(recipe.grpo.seed, "evaluation")
    groups = make_groups(policy, scorer, rows, 1, Decoding.of(recipe.grpo, recipe.eval.temperature), seed)
    replies = [
        {
            "prompt": group.row["prompt"],
            "answer": group.row.get("answer"),
            "text": rollout.text,
            "reward": rollout.reward,
            "rewards": rollout.scores,
            "failures": rollout.failures,
            "length": len(rollout.ids),
            "cut_off": rollout.cut_off,
        }
        for group in groups
        for rollout in group.rollouts
    ]
    if has_answers(recipe, rows):
        columns = {
            "strict_accuracy": _solved(recipe, groups, lenient=False),
            "lenient_accuracy": _solved(recipe, groups, lenient=True),
        }
        if k := recipe.eval.pass_at:
            columns["pass_at_k"] = _solved(
                recipe, make_groups(policy, scorer, rows, k, Decoding.of(recipe.grpo), seed), False
            )
        for name, values in columns.items():
            for reply, value in zip(replies, values, strict=True):
                reply[name] = value
    return replies


def has_answers(recipe: Recipe, rows: Sequence[Row]) -> bool:
    """Whether replies are right or wrong, as opposed to near a reference text or judged on their form."""
    golds = {reward.gold for reward in built_ins(recipe.rewards.functions)}
    if golds - {None}:
        return "final" in golds
    is_read = any("answer" in columns_needed(function) for function in recipe.rewards.functions)
    return is_read and bool(recipe.rewards.layout) and all(final_gold(row.get("answer")) for row in rows)


def _solved(recipe: Recipe, groups: Sequence["Group"], lenient: bool) -> list[Any]:
    """For each group, whether any of its replies is right."""
    bare = any(reward.options.get("bare") for reward in built_ins(recipe.rewards.functions))
    size = len(groups[0].rollouts)
    texts = [rollout.text for group in groups for rollout in group.rollouts]
    golds = [group.row.get("answer") for group in groups for _ in range(size)]
    grades = grade(texts, golds, bare=bare, lenient=lenient)
    return [float(1.0 in grades[i : i + size]) for i in range(0, len(grades), size)]
