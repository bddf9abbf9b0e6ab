"""Reading grades from a judge's answer, which is JSON or free text. An answer with two readings has no grade."""

import re
from collections.abc import Sequence
from typing import Any

from kit.rewards.base import Failure, Score
from kit.support.text import shorten

NO_GRADE = "the judge gave no grade"

_LABEL = r"\b(?:score|grade|rating)"
_NUMBER = r"\d+(?:\.\d+)?"
_DIGIT = r"([1-5])(?:\.0)?(?: ?(?:/|out of) ?5)?(?![\w/]|\.\d| ?(?:[/,–-]|out of|to|or) ?\d)"
_STATED = re.compile(
    rf"(?:{_LABEL}|\\boxed|\[\[)\W{{0,9}}{_DIGIT}"  # Score: 4, {"grade": 4}
    rf"|^[^\w\n]{{0,9}}{_DIGIT}[^\w\n]{{0,9}}$"  # on a line of its own
    rf"|\A\W{{0,9}}{_DIGIT}(?:(?<=/5)|\*\*| [-–—(]|,| because\b)",  # before its reason
    re.IGNORECASE | re.MULTILINE,
)
_MENTIONED = re.compile(
    rf"(?:{_LABEL}|\brate|\bgive it|\bdeserve|\bearn)[sd]?(?: [a-z]+){{0,3}}[^\w\n.]{{1,9}}({_NUMBER})"
    rf"|({_NUMBER}) ?(?:/|out of) ?5\b|\A\W{{0,9}}([1-5])[.:;] (?![\s\S]*^\W*2\.|.*{_LABEL}\W{{1,9}}\d)",
    re.IGNORECASE | re.MULTILINE,
)
_IN_PROSE = re.compile(rf"{_LABEL} (?:is|of)\W{{1,9}}{_DIGIT}", re.IGNORECASE)
_NOT_A_COUNT = re.compile(rf"(?<!/)(?<!out of )\b({_NUMBER})\b(?! [a-z]+s\b)")
_SUPPOSED = re.compile(r"(?<!\bI )\bwould\b|\b(?:could|if|not|max\w*|highest|best)\b|n't", re.IGNORECASE)
_LIST = re.compile(r"\[([\d\s.,]{1,1000})\]")


def schema_for(count: int) -> dict[str, Any]:
    """The JSON schema of an answer that grades `count` replies."""
    grade = {"type": "integer", "enum": [1, 2, 3, 4, 5]}
    grades = {"type": "array", "items": grade, "minItems": count, "maxItems": count}
    properties = {"grade": grade} if count == 1 else {"grades": grades}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def grades_in(answer: str, count: int) -> Sequence[Score] | Failure:
    """Scores from 0 to 1 for `count` replies."""
    readings = {(grade,) for grade in _single_grades(answer)} if count == 1 else _lists(answer)
    grades = readings.pop() if len(readings) == 1 else ()
    if len(grades) != count or not all(1 <= grade <= 5 for grade in grades):
        return Failure(f"{NO_GRADE}{f' for each of {count} replies' if count > 1 else ''}: {shorten(answer, 80)!r}")
    return [(grade - 1) / 4 for grade in grades]


def _single_grades(answer: str) -> set[float]:
    """The grade that is stated, with its rivals. A grade in passing is weaker, so more numbers rival it."""
    if stated := _numbers(_STATED, answer):
        return stated | _numbers(_MENTIONED, answer)
    sentences = [each for each in re.split(r"[.!?]\s|\n", answer) if not _SUPPOSED.search(each)]
    in_passing = _numbers(_IN_PROSE, "\n".join(sentences))
    return in_passing and in_passing | _numbers(_NOT_A_COUNT, answer) | _numbers(_MENTIONED, answer)


def _numbers(pattern: re.Pattern[str], text: str) -> set[float]:
    return {float(number) for match in pattern.finditer(text) for number in match.groups() if number}


def _lists(answer: str) -> set[tuple[float, ...]]:
    """Lists of several numbers. One alone, as in "reply [1]", names a reply."""
    lists = {tuple(map(float, re.findall(_NUMBER, inside))) for inside in _LIST.findall(answer)}
    return {numbers for numbers in lists if len(numbers) > 1}
