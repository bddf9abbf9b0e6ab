"""Grading a reply's final answer against the gold."""

import math
import re
from collections.abc import Sequence
from typing import Any

from kit.rendering.tags import blocks, boxed
from kit.rewards.answers.comparing import LONGEST_ANSWER, Algebra, compare, gold_quantity, has_parts
from kit.rewards.answers.extraction import final_answer, hash_lines, is_number
from kit.rewards.answers.forms import has_form
from kit.rewards.answers.notation import words_of
from kit.rewards.answers.quantities import last_number, read_with_commas
from kit.rewards.answers.symbolic_worker import settle
from kit.rewards.base import Failure, Score, question_of

DECIMAL_SIGN = "decimal_sign"
"""The column that holds "," where a row's gold was written with the decimal comma."""
_MOST_RESTATEMENTS = 4

_Reading = list[bool | Algebra]  # one way for a reply to be right: all of these must hold


def final_gold(gold: Any) -> str | None:
    """The final answer in a gold, which may be a number or a whole worked solution. None if there is none.

    Of a list of several accepted golds, the first that has one.
    """
    return next(iter(_final_golds(gold)), None)


def grade(
    texts: Sequence[str],
    golds: Sequence[Any],
    prompts: Sequence[Any] = (),
    signs: Sequence[str | None] | None = None,
    *,
    bare: bool = False,
    lenient: bool = False,
) -> list[Score]:
    """1 for each right reply and 0 for each wrong one; None where there is no gold. A list means any of its golds."""
    rows = zip(texts, golds, prompts or [""] * len(texts), signs or [None] * len(texts), strict=True)
    replies = [_readings(text, _final_golds(gold), prompt, sign, bare, lenient) for text, gold, prompt, sign in rows]
    questions = [each for readings in replies for reading in readings for each in reading if isinstance(each, Algebra)]
    settled = settle(questions)
    return [_score(readings, settled) for readings in replies]


def _final_golds(gold: Any) -> list[str]:
    accepted = gold if isinstance(gold, list | tuple) else [gold]
    return [final for each in accepted if (final := _final(each))]


def _final(gold: Any) -> str | None:
    """One gold's final answer. The data's fingerprint holds it, so a change here stops old runs from resuming."""
    if isinstance(gold, float):
        return f"{gold:.15g}" if math.isfinite(gold) else None
    if gold is None or isinstance(gold, list | tuple | dict):
        return None
    text = str(gold).strip()
    marked = [block.content for block in blocks(text, "answer")] or hash_lines(text) or boxed(text)
    if marked:
        text = (boxed(marked[-1]) or marked)[-1].strip()
    elif "\n" in text and len(words_of(text)) > 8:  # working that never marks its result
        return None
    return text if text and len(text) <= LONGEST_ANSWER else None


def _readings(text: str, golds: list[str], prompt: Any, sign: str | None, bare: bool, lenient: bool) -> list[_Reading]:
    if not golds:
        return []
    final = final_answer(text)
    if lenient:
        last = last_number(read_with_commas(final.visible) if sign == "," else final.visible)
        if any(number.value == last for gold in golds if (number := gold_quantity(gold))):
            return [[True]]
    answers = final.marked
    if not answers and (bare or lenient) and stands_alone(final.visible):
        answers = [final.visible.strip()]
    if sign == ",":  # the warm start teaches the gold as it is spelt now
        answers = [answer if answer in golds else read_with_commas(answer) for answer in answers]
    readings: list[_Reading] = []
    for gold in golds:
        if 0 < len(answers) <= _MOST_RESTATEMENTS:  # every one must be right, so hedging earns nothing
            readings.append([_verdict(answer, gold, prompt) for answer in answers])
        if len(answers) > 1 and has_parts(gold):  # a box for each part
            readings.append([compare(", ".join(answers), gold)])
    if any(all(verdict is True for verdict in reading) for reading in readings):
        return [[True]]
    return [reading for reading in readings if False not in reading] or [[False]]


def _verdict(answer: str, gold: str, prompt: Any) -> bool | Algebra:
    verdict = compare(answer, gold)
    return False if isinstance(verdict, Algebra) and not has_form(answer, gold, question_of(prompt)) else verdict


def _score(readings: list[_Reading], settled: dict[Algebra, bool | Failure]) -> Score:
    if not readings:
        return None
    for reading in readings:
        verdicts = [settled[each] if isinstance(each, Algebra) else each for each in reading]
        for verdict in verdicts:
            if isinstance(verdict, Failure):
                return verdict
        if all(verdicts):
            return 1.0
    return 0.0


def stands_alone(text: str) -> bool:
    """Whether a whole reply is a number and nothing else, or a few words."""
    text = text.strip()
    return is_number(text) or (len(text) <= 100 and not re.search(r"[\d\n]", text))
