"""Rewards for the answer."""

import math

from kit.rewards.answers.comparing import stated_quantity
from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.grading import DECIMAL_SIGN, grade
from kit.rewards.base import Batch, Reward, Score, each_text
from kit.support.arguments import refusing_bools
from kit.support.errors import UsageError


def correctness(*, bare: bool = False, lenient: bool = False) -> Reward:
    """1 when the answer block, else the boxed answer, else the `#### N` line equals the gold.

    Drafts in the thinking do not count. A gold that is a list means any of its items.

    `bare` also accepts a reply that is the answer and nothing else. `lenient` also accepts the last number
    anywhere; it is for evaluation, since a model that trains on it can stop answering.
    """
    return Reward(
        "correctness",
        lambda batch: _graded(batch, bare=bare, lenient=lenient),
        {"bare": bare, "lenient": lenient},
        gold="final",
        waits=True,
    )


def _graded(batch: Batch, *, bare: bool = False, lenient: bool = False) -> list[Score]:
    return grade(batch.texts, batch.golds, batch.prompts, batch.columns.get(DECIMAL_SIGN), bare=bare, lenient=lenient)


def integer() -> Reward:
    """1 when the reply commits to one whole number."""

    def score(text: str) -> bool:
        answers = final_answer(text).marked
        number = stated_quantity(answers[0]) if len(answers) == 1 else None
        return number is not None and number.value.denominator == 1 and not (number.unit or number.in_sentence)

    return Reward("integer", each_text(score))


@refusing_bools
def cosine(
    max_length: int,
    *,
    right_short: float = 1.0,
    right_long: float = 0.5,
    wrong_short: float = -0.5,
    wrong_long: float = 0.0,
) -> Reward:
    """Correctness scaled by length in tokens: be brief when right, and think longer when wrong."""
    if max_length < 1:
        raise UsageError(f"cosine's max_length is a number of tokens, at least 1; got {max_length}.")

    def scale(is_right: float, tokens: int) -> float:
        short, long = (right_short, right_long) if is_right else (wrong_short, wrong_long)
        return long + (short - long) * (1 + math.cos(math.pi * min(tokens / max_length, 1))) / 2

    def score(batch: Batch) -> list[Score]:
        graded = zip(_graded(batch), batch.lengths, strict=True)
        return [scale(right, tokens) if isinstance(right, float) else right for right, tokens in graded]

    options = {
        "max_length": max_length,
        "right_short": right_short,
        "right_long": right_long,
        "wrong_short": wrong_short,
        "wrong_long": wrong_long,
    }
    return Reward("cosine", score, options, gold="final", waits=True)
