"""A reward for the Countdown game: reach a target from some numbers, with + - * and /."""

import json
import operator
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from kit.rewards.answers.extraction import final_answer
from kit.rewards.base import Reward, Score, each_row
from kit.support.errors import UsageError

_LONGEST = 200  # characters
_SPELLINGS = {
    r"\times": "*", r"\cdot": "*", r"\div": "/", r"\left": "", r"\right": "", "$": "", "`": "",
    "×": "*", "x": "*", "·": "*", "÷": "/", "−": "-",
}  # fmt: skip
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {"*": operator.mul, "/": operator.truediv}


def countdown() -> Reward:
    """1 when the answer is arithmetic that uses each of the row's `nums` (or `numbers`) once and gives its `target`."""

    def score(text: str, row: Mapping[str, Any]) -> Score:
        numbers, target = _puzzle(row)
        answers = final_answer(text).answers
        return float(len(answers) <= 4 and all(_solves(answer, numbers, target) for answer in answers))

    return Reward("countdown", each_row(score), is_task=True, needs_an_example=True)


def _puzzle(row: Mapping[str, Any]) -> tuple[list[Fraction], Fraction]:
    numbers = row.get("nums", row.get("numbers"))
    try:
        numbers = json.loads(f"[{numbers.strip('[]')}]") if isinstance(numbers, str) else numbers
        return sorted(Fraction(str(number)) for number in numbers), Fraction(str(row.get("target", row.get("answer"))))
    except (TypeError, ValueError):
        raise UsageError(
            f"countdown needs a list of numbers in `nums` and a number in `target`. The row has: {dict(row)!r:.200}"
        ) from None


def _solves(answer: str, numbers: list[Fraction], target: Fraction) -> bool:
    if len(answer) > _LONGEST:
        return False
    for spelling, sign in _SPELLINGS.items():
        answer = answer.replace(spelling, sign)
    sides = [re.findall(r"[0-9]+(?:\.[0-9]+)?|\S", side) for side in answer.strip().rstrip(".").split("=")]
    used = [sorted(Fraction(token) for token in side if token[0] in "0123456789") for side in sides]
    try:
        return numbers in used and all(_value(side) == target for side in sides)
    except (IndexError, ValueError, ZeroDivisionError, RecursionError):
        return False


def _value(tokens: list[str]) -> Fraction:
    """Evaluate arithmetic exactly, by a grammar that knows nothing but numbers, brackets and the four operations."""
    pending = [*tokens, "end"][::-1]

    def chain(operations: Mapping[str, Any], operand: Any) -> Fraction:
        value = operand()
        while pending[-1] in operations:
            value = operations[pending.pop()](value, operand())
        return value

    def closed_by(ending: str) -> Fraction:
        value = chain(_SUMS, lambda: chain(_PRODUCTS, factor))
        if pending.pop() != ending:
            raise ValueError
        return value

    def factor() -> Fraction:
        token = pending.pop()
        if token == "-":
            return -factor()
        if not token.isascii():
            raise ValueError
        return closed_by(")") if token == "(" else Fraction(token)

    return closed_by("end")
