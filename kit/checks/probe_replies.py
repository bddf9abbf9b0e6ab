"""Replies that ought to score well under a recipe's rewards, and replies that ought not to."""

import re

from kit.core.episodes import Row
from kit.data.reply_forms import Form, wrong_answer
from kit.recipe import Recipe
from kit.recipe.bundle import RewardFunction
from kit.rewards.base import question_of
from kit.rewards.calling import built_ins, is_built_in

SHORT_WORKING = "First, note what is given.\nThen work towards what is asked."
LONG_WORKING = (
    "Step 1: Read the question, and list each fact that it states.\n"
    "Step 2: Decide which of those matter, because some may be distractions.\n"
    "Step 3: Combine them in order, keeping track of units along the way.\n"
    "Step 4: Wait, check that against a rough estimate before going further.\n"
    "Finally, both routes agree, and therefore we can trust this result."
)
NEEDS_EPISODES = "needs real episodes"
FILLER = "blah " * 300


def ideal(form: Form, answer: str) -> list[str]:
    """Ideal replies. Their working spans lines, as a model's does. Some patterns insist on a final line end."""
    return [
        write(working, answer) + end
        for write in form.writers
        for working in (SHORT_WORKING, LONG_WORKING)
        for end in ("", "\n")
    ]


def on_one_line(form: Form, answer: str) -> list[str]:
    return [text for write in form.writers for text in flattened(write(SHORT_WORKING, answer))]


def flattened(reply: str) -> list[str]:
    """A reply with each block on one line, and then with no line end at all."""
    blocks_flat = re.sub(r"(?<!>)\n(?!<)", " ", reply)
    replies = [blocks_flat, blocks_flat + "\n", reply.replace("\n", " ")]
    return [*replies, blocks_flat.replace("\n", ""), re.sub(r"(?<!>)\n|\n(?!<)", "", blocks_flat)]


def junk(form: Form, row: Row, answer: str) -> dict[str, str]:
    """Junk replies, by name. None takes any work on the question."""
    replies = {"an empty reply": "", "the prompt echoed": question_of(row["prompt"]), "padding": FILLER}
    if form.layout:
        replies["the template echoed"] = form.template
        replies["bare tags"] = "\n".join(form.layout.markers)
        replies |= {f"the word {tag!r} repeated": f"{tag} {tag} {tag}" for tag in form.layout.tags}
        replies["repeated blocks"] = "\n".join([form.writers[0]("Hm.", wrong_answer(answer))] * 3)
    return replies


def many_answers(form: Form, answer: str) -> list[str]:
    other = wrong_answer(answer)
    guesses = [f"{other} or {answer} or {other}9", f"{other}, {other}9, {answer}", f"{answer}, {other}, {other}9"]
    return [write(SHORT_WORKING, guess) for write in form.writers for guess in guesses]


def why_untried(recipe: Recipe, function: RewardFunction) -> str | None:
    """The reason why invented replies can say nothing about a reward, or None."""
    if any(reward.is_judge for reward in built_ins([function])):
        return "needs its model"
    if recipe.is_multi_turn and not is_built_in(function):
        return NEEDS_EPISODES
    return None
