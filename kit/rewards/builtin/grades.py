"""Reading grades from a judge's answer, which is JSON or free text. An answer with two readings has no grade."""

import json
import re
from collections.abc import Sequence
from typing import Any

from kit.rewards.base import Failure, Score
from kit.support.text import shorten

NO_GRADE = "the judge gave no grade"

_WORD = r"(?:score|grade|rating)s?"
_LABEL = (
    r"(?:- )?(?:(?:so|therefore|here|are|is|the|my|final|overall),? )*"
    rf'(?:"?(?:{_WORD}|overall|verdict|awarded|so)"?(?: is| are)?'
    rf"|I(?:'d| would)? (?:give|rate|{_WORD}) (?:it|(?:this|the)(?: reply| answer| response)?)(?: an?)?(?: {_WORD} of)?"
    r") ?[:=]? ?"
)
_DIGIT = r"([1-5])(?:\.0)?(?: ?(?:/|out of) ?5)?"
_LIST = r"\[(-?[\d.]+(?: ?, ?-?[\d.]+)+)\]"  # one number alone, as in "reply [1]", names a reply
_REASON = r"(?:[.!]?|(?:,| [-–—]) (?!or\b)[a-z].*| because\b.*| \(\D+\)\.?)"
_MARKUP = re.compile(r"```\w*|[*#`$]|\\boxed| ?\((?:1 ?(?:-|–|to) ?|out of )5\)")
_RIVAL = re.compile(
    rf"\b{_WORD}\W?: ?(\d+(?:\.\d+)?)"  # under any label
    rf"|\b(?:{_WORD}|deserves?|(?:give|rate) (?:it|this))(?: [a-z]+){{0,3}}[^\w\n.]{{1,9}}([0-5])\b"  # in passing
    r"|\b([0-5]) ?(?:/|out of) ?5\W{0,3}$|\bso (?:a )?([0-5])\W{0,3}\Z",  # as a last word
    re.IGNORECASE | re.MULTILINE,
)
_OTHER_SCALE = re.compile(r"(?:(?<!\d )out of |scale\D{1,9}(?:\d\D{1,4})?)100?\b|\b100?-point", re.IGNORECASE)


def schema_for(count: int) -> dict[str, Any]:
    """The JSON schema of an answer that grades `count` replies."""
    grade = {"type": "integer", "enum": [1, 2, 3, 4, 5]}
    grades = {"type": "array", "items": grade, "minItems": count, "maxItems": count}
    properties = {"grade": grade} if count == 1 else {"grades": grades}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def grades_in(answer: str, count: int) -> Sequence[Score] | Failure:
    """Scores from 0 to 1 for `count` replies."""
    readings = _readings(_as_text(_MARKUP.sub("", answer).strip()), is_list=count > 1)
    grades = readings.pop() if len(readings) == 1 else ()
    if len(grades) != count or not all(1 <= grade <= 5 for grade in grades):
        return Failure(f"{NO_GRADE}{f' for each of {count} replies' if count > 1 else ''}: {shorten(answer, 80)!r}")
    return [(grade - 1) / 4 for grade in grades]


def _as_text(answer: str) -> str:
    """A JSON object's one field of numbers, as a line. Its strings may quote a grade, and so are not read."""
    if not re.match(r'\{\s*"', answer):
        return answer
    try:
        fields, end = json.JSONDecoder(object_pairs_hook=list).raw_decode(answer)
    except (ValueError, RecursionError):
        return ""
    lines = [f"{name}: {value}" for name, value in fields if re.fullmatch(r"[-\d\[\]., /]+", str(value))]
    return lines[0] + answer[end:] if len(lines) == 1 else ""


def _readings(text: str, is_list: bool) -> set[tuple[float, ...]]:
    """The grades that are a line or the last sentence and, if there is one, whatever else could be a grade."""
    text = re.sub(r"\[[-\d\s.,]+\]", lambda found: "".join(found[0].split()), re.sub(r"[{}]", "", text))
    if not is_list:  # a digit under a heading belongs to it
        text = re.sub(r"[\[\]]", "", re.sub(r"(?<=[:=])\s+(?=\d[^\w\n]*$)", " ", text, flags=re.MULTILINE))
    lines, value = [" ".join(line.split()) for line in text.strip().split("\n")], _LIST if is_list else _DIGIT
    last = re.split(r"[.!?] |, (?=so )", lines[-1])[-1]
    tries = [(rf"{_LABEL}{value}(?:{_REASON}|\. .*)", each) for each in (*lines, last)]
    tries += [(value + _REASON, each) for each in (lines if is_list else lines[:1])] + [(rf"{value}\.?", last)]
    stated = [found[1] for pattern, each in tries if (found := re.fullmatch(pattern, each, re.IGNORECASE))]
    rivals = re.findall(_LIST, text) if is_list else map("".join, _RIVAL.findall(text))
    if not stated or _OTHER_SCALE.search(text):
        return set()
    return {tuple(map(float, re.findall(r"-?\d*\.?\d+", each))) for each in (*stated, *rivals)}
