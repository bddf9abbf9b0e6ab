"""A policy's scored replies to held-out prompts."""

from collections.abc import Sequence
from typing import Any

from kit.core.episodes import Group, Row
from kit.core.protocols import Decoding
from kit.evaluation.pairs import Reply
from kit.recipe import Recipe
from kit.rewards.answers import final_gold, grade
from kit.rewards.calling import built_ins, columns_needed
from kit.rewards.reward import Score
from kit.training.collect import Collector


def reply_to(collector: Collector, recipe: Recipe, rows: Sequence[Row]) -> list[Reply]:
    """The decoding and the seed are the same at every stage."""
    seed = collector.ranks.seed_for(recipe.grpo.seed, "evaluation")
    groups = collector.collect(rows, 1, Decoding.of(recipe.grpo, recipe.eval.temperature), seed).groups
    replies = [
        {
            "prompt": group.row["prompt"],
            "answer": group.row.get("answer"),
            "text": episode.text,
            "reward": episode.reward,
            "rewards": episode.scores,
            "failures": episode.failures,
            "length": episode.length,
            "cut_off": episode.is_truncated,
        }
        for group in groups
        for episode in group.episodes
    ]
    if has_answers(recipe, rows):
        columns = {
            "strict_accuracy": _solved(recipe, groups, lenient=False),
            "lenient_accuracy": _solved(recipe, groups, lenient=True),
        }
        if k := recipe.eval.pass_at:
            sampled = collector.collect(rows, k, Decoding.of(recipe.grpo), seed).groups
            columns["pass_at_k"] = _solved(recipe, sampled, lenient=False)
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


def _solved(recipe: Recipe, groups: Sequence[Group], lenient: bool) -> list[Any]:
    """For each group, whether any of its replies is right."""
    bare = any(reward.options.get("bare") for reward in built_ins(recipe.rewards.functions))
    size = len(groups[0].episodes)
    texts = [episode.text for group in groups for episode in group.episodes]
    golds = [group.row.get("answer") for group in groups for _ in range(size)]
    grades = grade(texts, golds, bare=bare, lenient=lenient)
    return [_any_right(grades[i : i + size]) for i in range(0, len(grades), size)]


def _any_right(grades: Sequence[Score]) -> float | None:
    """None when a reply that could not be graded might have been the right one."""
    if 1.0 in grades:
        return 1.0
    return 0.0 if all(isinstance(grade, float) for grade in grades) else None
