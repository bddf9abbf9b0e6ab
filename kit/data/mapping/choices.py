"""Multiple choice: where a row keeps its choices, and which of them its gold names."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from kit.core.episodes import Row
from kit.data.mapping.messages import clean, plain
from kit.data.mapping.prompt_template import MISSING, lookup
from kit.rewards.answers.grading import final_gold

INSTRUCTION = "Give the letter of the correct choice as your answer."
LABEL, TEXT, FROM_0, FROM_1 = "a choice's label", "a choice's text", "a 0-based index", "a 1-based index"
READINGS = {"label": LABEL, "text": TEXT, "index": FROM_0, "index_from_1": FROM_1}  # by `data.gold_is`
LISTS = ("choices", "options", "endings", "answer_choices", "multiple_choice_targets", "question.choices")
_ONE_CHOICE = re.compile(r"(|op|option|choice|answer|ending|sol)[ _]?([a-z]|\d)", re.IGNORECASE)


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]
    """As the source has them. The model always sees letters."""

    def listing(self) -> str:
        lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False)]
        return "\n".join([*lines, "", INSTRUCTION])

    def are_listed_in(self, question: str, marks: Sequence[object]) -> bool:
        pairs = zip(marks, self.texts, strict=False)
        return all(
            text in question and re.search(rf"(?<!\w)(?i:{mark})\W{{1,6}}{re.escape(text)}", question)
            for mark, text in pairs
        )

    def are_named_in(self, question: str) -> bool:
        return all(text in question and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", question) for text in self.texts)

    def letter(self, gold: Any, reading: str) -> Any:
        """The letter that a gold names, read in one way; a list for several. None if it names no choice."""
        if isinstance(gold, list | tuple):
            letters = [self.letter(each, reading) for each in gold]
            return None if not letters or None in letters else letters[0] if len(letters) == 1 else letters
        mark = re.sub(r"^(?:OPTION|CHOICE)[ _]?", "", (final_gold(gold) or "").upper()).strip("().: ")
        if reading == TEXT:
            given = _text(gold)
            names, mark = self.texts, given
            if given not in names:
                names, mark = [text.casefold() for text in names], given.casefold()
        elif reading == LABEL:
            names = self.labels if mark in self.labels else list(LETTERS[: len(self.texts)])
            mark = marked[1] if (marked := _marked(mark)) and self._is_choice(marked) else mark
        else:
            first = 0 if reading == FROM_0 else 1
            names = [str(first + i) for i in range(len(self.texts))]
        return LETTERS[names.index(mark)] if mark in names else None

    def _is_choice(self, marked: re.Match[str]) -> bool:
        """Whether a gold such as "B. Lima" gives a letter and that letter's text."""
        return (marked[1], marked[2]) in zip(
            LETTERS, (text.upper().strip("().: ") for text in self.texts), strict=False
        )


def choice_columns(sample: Sequence[Row], present: Sequence[str]) -> tuple[str, ...]:
    """Find the choices' columns: one with all the choices, or a column for each."""
    for name in LISTS:
        if any(_unpacked(lookup(row, name)) for row in sample):
            return (next((column for column in present if column.lower() == name), name),)
    families: dict[str, dict[str, str]] = {}
    for column in present:
        if match := _ONE_CHOICE.fullmatch(column):
            families.setdefault(match[1].lower(), {})[match[2].upper()] = column
    for prefix, family in families.items():
        marks = "".join(sorted(family))
        is_numbered = prefix not in ("", "answer") and marks in ("0123456789"[: len(marks)], "123456789"[: len(marks)])
        if len(marks) > 1 and (LETTERS.startswith(marks) or is_numbered):
            return tuple(family[mark] for mark in marks)
    return ()


def choices_in(row: Row, columns: Sequence[str]) -> Choices | None:
    if len(columns) == 1:
        return _unpacked(lookup(row, columns[0]))
    return _choices([lookup(row, column) for column in columns], [column[-1] for column in columns])


def need_golds(columns: Sequence[str]) -> bool:
    """Whether only golds can show these to be choices: `a` and `b` are as likely to be the numbers of a sum."""
    if len(columns[0]) == 1:
        return list(columns[:3]) != ["A", "B", "C"]
    return len(columns) > 1 and columns[0].lower().startswith(("answer", "sol"))


def readings(columns: Sequence[str], cases: Sequence[tuple[Choices, Any]]) -> list[str]:
    """The ways to read these golds that fit the most rows and differ, the likeliest first.

    There are none if most golds name no choice: the columns are then something else.
    """
    is_number = all(isinstance(gold, int | float) for _, gold in cases)
    ways = [LABEL, FROM_0, FROM_1, TEXT] if is_number else [LABEL, TEXT, FROM_0, FROM_1]
    if need_golds(columns) and not cases:
        return []
    if need_golds(columns) and len(columns[0]) == 1:
        ways = [LABEL]
    letters = {way: [choices.letter(gold, way) for choices, gold in cases] for way in ways}
    fewest = min((each.count(None) for each in letters.values()), default=0)
    best: dict[str, str] = {}
    for way, each in letters.items():
        if each.count(None) == fewest and 2 * fewest <= len(cases):
            best.setdefault(repr(each), way)
    return list(best.values())


def _unpacked(cell: Any) -> Choices | None:
    cell = plain(literal(cell) if isinstance(cell, str) else cell)
    if isinstance(cell, dict) and "text" in cell:  # ARC, on the hub
        texts, labels = plain(cell["text"]), plain(cell.get("label"))
        return _choices(texts, labels if isinstance(labels, list) else []) if isinstance(texts, list) else None
    if isinstance(cell, dict):  # MedQA
        labels = sorted(cell, key=str)
        return _choices([cell[key] for key in labels], labels) if all(len(str(key)) == 1 for key in cell) else None
    if not isinstance(cell, list | tuple):
        return None
    if all(isinstance(each, dict) for each in cell):  # ARC, in its own files
        texts = [each.get("text", each.get("value")) for each in cell]
        return _choices(texts, [each.get("label", each.get("key")) for each in cell])
    return _choices(cell, [])


def _choices(cells: Sequence[Any], labels: Sequence[Any]) -> Choices | None:
    if any(isinstance(cell, dict | list) for cell in cells):
        return None
    texts = [_text(cell) for cell in cells]
    while texts and not texts[-1]:  # a table is as wide as its longest row
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):
        return None
    marked = [match for text in texts if (match := _marked(text))]
    if "".join(match[1].upper() for match in marked) == LETTERS[: len(texts)]:  # AQuA's come as "A)21"
        texts = [match[2] for match in marked]
    return Choices(texts, [str(label).upper() for label in labels[: len(texts)]])


def _marked(text: str) -> re.Match[str] | None:
    return re.fullmatch(r"\(?([A-Za-z]) ?[.):]\s*(.+)", text, re.DOTALL)


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return final_gold(cell) or ""
    return "" if cell is None or cell is MISSING else clean(str(cell))


def literal(text: str) -> Any:
    """A list or a dict, as a CSV file holds it."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
