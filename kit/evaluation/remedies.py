"""What to change when sampled groups give GRPO little to learn from."""

from collections.abc import Sequence
from typing import NamedTuple

from kit.core.episodes import Group, episodes_of, varies
from kit.data.lessons import TRIED_ROWS, NoRoom, lesson_for, usual_marks
from kit.recipe import GRPO, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.marks import full_marks, task_scores
from kit.support.errors import KitError
from kit.training.cold_start import COLD, is_at_bottom, is_cold, probe_of

_ABOVE_ZERO = 1e-6
_EASIER = "Add partial credit or a data.example, or use easier prompts or a larger model."


class Remedy(NamedTuple):
    text: str
    is_in_hand: bool = False
    """Whether the recipe's own warm start is the remedy."""


def remedy_for(groups: Sequence[Group], recipe: Recipe, chat: ChatFormat, is_training: bool = False) -> Remedy:
    """From the groups whose score on the task does not vary. In training, any warm start is over."""
    grpo, rows, lesson, why_not = recipe.grpo, [group.row for group in groups][:TRIED_ROWS], None, ""
    lacks_room = False
    try:
        lesson = lesson_for(recipe, chat, rows)
    except KitError as error:
        why_not, lacks_room = str(error).rstrip("."), isinstance(error, NoRoom)
    top = usual_marks(lesson, rows) if lesson else full_marks(recipe, rows)
    tied = [pair for pair in zip(groups, task_scores(groups, recipe), strict=True) if not varies(pair[1])]
    # Where nothing says what full marks are, only a score of 0 or less is known to be the bottom.
    low = [group for group, scores in tied if is_at_bottom(group, scores, top or _ABOVE_ZERO)]
    is_stuck = is_cold(probe_of(groups, recipe, top or _ABOVE_ZERO))
    if not is_training and (recipe.fixed_warm_start or (recipe.warm_start and lesson and is_stuck)):
        return Remedy("The warm start, which was not run, should change that.", is_in_hand=True)
    if top and len(tied) - len(low) >= COLD * len(groups):
        return Remedy("They tie at the top: give harder prompts in data.source, or use a smaller model.")
    if is_stuck and lacks_room:
        return Remedy(f"A right reply does not fit: {why_not}.")

    stuck, causes = low or [group for group, _ in tied], []
    if is_stuck and lesson and not recipe.warm_start:
        causes.append(
            f'{len(low)} of {len(groups)} groups tie at the bottom: set warm_start="auto", which first teaches the '
            f"{lesson.source}."
        )
    if 2 * sum(episode.is_truncated for episode in episodes_of(stuck)) > len(episodes_of(stuck)):
        causes.append(f"Most of their replies end at the limit of {grpo.max_new_tokens}: raise grpo.max_new_tokens.")
    repeats = 2 * sum(len({tuple(e.completion_ids) for e in group.episodes}) == 1 for group in stuck) > len(stuck)
    # A little more heat does not move a model that is sure of a wrong answer, and teaching does.
    if repeats and (not lesson or grpo.temperature < 1 or grpo.top_p < 1 or grpo.top_k):
        causes.append(f"Most repeat a single reply: set {_looser_sampling(grpo)}.")
    if causes:
        return Remedy(" ".join(causes))
    if len(low) >= COLD * len(groups):
        return Remedy(f"They tie at the bottom. {_EASIER}{_about_a_warm_start(recipe, why_not)}")
    if not top and len(tied) - len(low) >= COLD * len(groups):
        return Remedy(
            "Different replies get the same score. If it is the best, use harder prompts; if not, add partial credit."
        )
    return Remedy(f"Some prompts are too easy or too hard, and others may teach: set {_more_choice(grpo)}.")


def _looser_sampling(grpo: GRPO) -> str:
    changes = [f"grpo.temperature={max(1.0, grpo.temperature + 0.2):g}"]
    return " and ".join(changes + ["grpo.top_p=1"] * (grpo.top_p < 1) + ["grpo.top_k=0"] * bool(grpo.top_k))


def _about_a_warm_start(recipe: Recipe, why_not: str) -> str:
    if stage := recipe.fixed_warm_start:
        return f" Or teach for longer first, with warm_start.steps={4 * stage.steps}."
    if recipe.is_multi_turn:
        return " Or give a warm start some conversations that succeed, in warm_start.data."
    return f" A warm start has nothing to teach: {why_not}." if why_not else ""


def _more_choice(grpo: GRPO) -> str:
    if grpo.select == "uniform":
        return 'grpo.select="learnable"' + " and grpo.resample_tied=0" * bool(grpo.resample_tied)
    if grpo.screening < grpo.group_size:
        return f"grpo.screen_size={grpo.group_size}"
    return f"grpo.group_size={2 * grpo.group_size}"
