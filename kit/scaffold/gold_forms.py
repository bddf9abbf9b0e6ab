"""Golds that a comparison of values, or of whole labels, would misread: codes, versions and lists."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kit.data.mapping.columns import Columns, cell
from kit.rewards.answers.comparing import compare
from kit.rewards.answers.grading import final_gold
from kit.scaffold.source_head import SourceHead, is_worked, most

_NUMBER = re.compile(r"\\d?frac\{\d+\}\{\d+\}|-?\d+(?:[./]\d+)?%?")
_VERSION = re.compile(r"(?<![a-z])(?:version|release)s?(?![a-z])", re.IGNORECASE)


def formed_gold(sample: SourceHead, columns: Columns) -> str | None:
    """A gold that shows the column's spelling to be the answer, so that an equal value would be a wrong reply."""
    if most(sample.golds(columns), is_worked):
        return None
    pairs = _asked_and_golds(sample, columns)
    asked, golds = [text for text, _ in pairs], [gold for _, gold in pairs]
    # Contests pad their results to three digits.
    is_a_contest = most(asked, re.compile(r"\$[^$]*[\\^=_][^$]*\$|\$[a-zA-Z]\$").search)
    dotted = _matching(golds, r"\d+(?:\.\d+)+")
    are_versions = _VERSION.search(str(columns.answer)) or most(asked, _VERSION.search)
    restated = [gold for text, gold in pairs if _is_restated(gold, text)]
    signs = [
        ([] if is_a_contest else _matching(golds, r"0\d+"), 0.01),
        (_matching(golds, r"\d+(?:\.\d+){2,}"), 0.1),
        (dotted if are_versions else [], 0.5),
        (restated, 0.25),
    ]
    return next((found[0] for found, share in signs if len(found) > share * len(golds)), None)


def refuse_likely_versions(sample: SourceHead, columns: Columns) -> None:
    """Refuse a column such as 3.9, 3.10. Prices and measurements keep one number of places, or drop their zeros."""
    golds = [gold for _, gold in _asked_and_golds(sample, columns)]
    short, zeroed = _matching(golds, r"\d+\.\d"), _matching(golds, r"\d+\.[1-9]0")
    if short and zeroed and golds == _matching(golds, r"\d+\.\d\d?") and not formed_gold(sample, columns):
        problem = f"The gold {zeroed[0]!r} could be a number, or a name that differs from {zeroed[0][:-1]!r}."
        raise sample.refusal(problem, "--task maths for numbers, or --task choice for names")


def refuse_joined_labels(sample: SourceHead, columns: Columns) -> None:
    """Refuse golds that list labels. Unlike the halves of `Lyon, France`, those come in any place, and alone."""
    places: dict[str, set[tuple[int, int]]] = defaultdict(set)
    joined: dict[str, list[str]] = {}
    for asked, gold in _asked_and_golds(sample, columns):
        parts = re.split(r"\s*[,;|]\s*", gold)
        for place, part in enumerate(parts):
            places[part].add((place, len(parts)))
        if len(parts) > 1 and not all(part in asked for part in parts):  # copied items may be there to be sorted
            joined[gold] = parts
    labels = list({part for parts in joined.values() for part in parts})
    if most(labels, lambda label: len(places[label]) > 1 and any(map(str.isalpha, label))):
        gold, parts = next(iter(joined.items()))
        problem = f"Golds such as {gold!r} are lists of labels, or single labels with a separator in them."
        listed = ", ".join(f'"{part}"' for part in parts)
        raise sample.refusal(
            problem, f"--task json for the first, with each gold written as [{listed}]; or --task choice for the second"
        )


def _asked_and_golds(sample: SourceHead, columns: Columns) -> list[tuple[str, str]]:
    reader = sample.reader(columns, sample.varied)
    pairs = [
        (question.text, final_gold(cell(row, columns.answer) if columns.answer else question.reply))
        for row, question in reader.questions()
    ]
    return [(asked, gold) for asked, gold in pairs if gold]


def _matching(golds: Sequence[Any], pattern: str) -> list[str]:
    return [gold for gold in golds if re.fullmatch(pattern, gold)]


def _is_restated(gold: str, asked: str) -> bool:
    """Whether the question holds the gold's value in another form, as 2/22 is 1/11's."""
    if not _NUMBER.fullmatch(gold):
        return False
    others = [number for number in _NUMBER.findall(asked)[:20] if not (number + gold).isdecimal()]
    return any(number != gold and compare(number, gold) is True for number in others)
