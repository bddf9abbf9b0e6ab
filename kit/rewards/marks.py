"""Marks: how well a sample did the task itself, apart from its format or its length."""

from collections.abc import Sequence

from kit.core.episodes import ROUNDING, Episode, Group, Row, episodes_of
from kit.recipe import Recipe
from kit.recipe.bundle import Member
from kit.rewards.answers.grading import DECIMAL_SIGN, final_gold, grade
from kit.rewards.base import Reward
from kit.rewards.calling import built_ins, columns_needed
from kit.rewards.measure import metric_of
from kit.rewards.scoring import score_named


def has_answers(recipe: Recipe, rows: Sequence[Row]) -> bool:
    """Whether replies are right or wrong, as opposed to near a reference text or judged on their form."""
    golds = {reward.gold for reward in built_ins(recipe.rewards.functions)}
    if golds - {None}:
        return "final" in golds
    is_read = any("answer" in columns_needed(function) for function in recipe.rewards.functions)
    return is_read and bool(recipe.rewards.layout) and all(final_gold(row.get("answer")) for row in rows)


def marks_in(groups: Sequence[Group], recipe: Recipe) -> list[list[float | None]] | None:
    """Each sample's score on what decides the verdict. None where that is the total reward."""
    if metric := metric_of(recipe):
        return scores_in(groups, metric)
    return grades_in(recipe, groups, lenient=False) if has_answers(recipe, [group.row for group in groups]) else None


def task_scores(groups: Sequence[Group], recipe: Recipe) -> list[list[float | None]]:
    """Each sample's mark. Where the total decides the verdict: its part that reads the gold, if it has one."""
    if (marks := marks_in(groups, recipe)) is not None:
        return marks
    members = _for_the_task(recipe)

    def score(episode: Episode) -> float | None:
        parts = [weight * value for name, _, weight in members if (value := episode.scores.get(name)) is not None]
        return sum(parts) if parts else None

    return [list(map(score, group.episodes)) for group in groups]


def _for_the_task(recipe: Recipe) -> list[Member]:
    return [member for member in recipe.rewards if "answer" in columns_needed(member.function)] or [*recipe.rewards]


def failures_in(group: Group, recipe: Recipe) -> list[bool]:
    """Which samples failed the task: those with no score, or one below another's, or below 1 from each reward."""
    (scores,) = task_scores([group], recipe)
    is_a_sum = not (metric_of(recipe) or has_answers(recipe, [group.row]))
    top = sum(max(member.weight, 0) for member in _for_the_task(recipe)) if is_a_sum else 1.0
    best = max([top, *(score for score in scores if score is not None)])
    return [score is None or score < best - ROUNDING for score in scores]


def full_marks(recipe: Recipe, rows: Sequence[Row]) -> float | None:
    """The top of `task_scores`. None where only the user knows it."""
    if metric := metric_of(recipe):
        functions = [function for name, function, _ in recipe.rewards if name == metric]
        return (
            1.0
            if any(isinstance(f, Reward) and (f.is_task or f.__name__ == "correctness") for f in functions)
            else None
        )
    return 1.0 if has_answers(recipe, rows) else None


def scores_in(groups: Sequence[Group], metric: str) -> list[list[float | None]]:
    return [[score_named(metric, each.scores, each.failures) for each in group.episodes] for group in groups]


def grades_in(recipe: Recipe, groups: Sequence[Group], lenient: bool) -> list[list[float | None]]:
    bare = any(reward.options.get("bare") for reward in built_ins(recipe.rewards.functions))
    size = len(groups[0].episodes)
    texts = [episode.text for group in groups for episode in group.episodes]
    golds = [group.row.get("answer") for group in groups for _ in range(size)]
    signs = [group.row.get(DECIMAL_SIGN) for group in groups for _ in range(size)]
    graded = zip(episodes_of(groups), grade(texts, golds, signs=signs, bare=bare, lenient=lenient), strict=True)
    grades = [score if isinstance(score, float) and not episode.has_failed else None for episode, score in graded]
    grades = [0.0 if each.broke_agent else mark for each, mark in zip(episodes_of(groups), grades, strict=True)]
    return [grades[i : i + size] for i in range(0, len(grades), size)]
