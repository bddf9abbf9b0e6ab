"""Rewards for short answers that are not maths: one of some choices, a label, or a few words."""

import contextlib
import itertools
import json
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from kit.rendering.tags import without_thinking
from kit.rewards.answers.extraction import final_answer
from kit.rewards.base import Failure, Reward, Score, each_row
from kit.support.text import shorten

_LONGEST = 1000  # characters in an answer
FROM_1 = "If the golds count from 1, take 1 off them with data.map"
# With any lines after it that hold a lone letter, which go on listing guesses.
_ANNOUNCED = re.compile(
    r"\b(?:answer|correct (?:option|choice))(?: is\b[*:]{0,3}|\*{0,2}:|\**(?=\n))\**\s{0,4}"
    r"([^\n]*(?:\n\W{0,3}[A-Z]\W{0,3}(?=\n|\Z)){0,3})",
    re.IGNORECASE,
)
_LETTER = re.compile(
    r"(?:(?i:option|choice) )?[(\[]?([A-Za-z])(?:[)\].:]+\s*|\s+-\s+|,\s*|\s+(?=\(|because)|$)(.*)", re.DOTALL
)
# What follows a letter, if it names another.
_HEDGE = re.compile(
    r"^\W*(?i:or|and)\b|^\W*[A-Za-z]\W*(?:$|,|or\b|and\b)|\b(?i:or|and|maybe) \(?[A-Z]\b|\([A-Z]\)|\n\W*[A-Z][.)]"
    r"|\b(?i:it is|it's|be|actually|rather),? [A-Z](?:[.!,]|$)"
)
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_WRAPPING = " \n\"'`*“”‘’«»"
_EDGES = " .,;:!?\"'`*_“”‘’«»。()"
_LINK = r"(?:and|or|of|in|on|at|to|for|by|with|from|as|is)"
# An article opens a phrase. Elsewhere "a" is a name or a letter, as in "vitamin A deficiency" and "a b c".
_ARTICLE = re.compile(
    rf"(^\W{{0,4}}|\b{_LINK} |, )(?:the|an|a(?= \W{{0,3}}(?:\w[.'&-]?\w|\d%))) "
    rf"(?=[\"'“‘«*$£€(]{{0,3}}\w)(?!{_LINK}(?: |$))"
)
# A formula, an address or code, in which every sign counts.
_NOTATION = re.compile(r"[=<>@^\\|+/\[\]{}]|[\w)](?:\*| \* )[\w(]|[\w)] ?- ?\(|\) ?- ?\w|\b[a-z]-[a-z]\b|\d!")
_INITIALS = re.compile(r"(?<![\w.])(?:[^\W\d]{1,2}\.)+[^\W\d](?!\.?\w)")


def choice() -> Reward:
    """1 when the reply picks the gold choice and no other, by its letter or its text.

    The gold is a letter, a text, or an index from 0 into the column `choices` or `options`.
    """

    def score(text: str, row: Mapping[str, Any]) -> Score:
        if row.get("answer") is None:
            return None
        choices = _choices_of(row)
        right = _right_places(row["answer"], choices)
        if None in right:
            hint = f". {FROM_1}" if str(row["answer"]) == str(len(choices)) else ""
            return Failure(f"the gold, {shorten(repr(row['answer']), 60)}, is none of the row's choices{hint}")
        picks = [_picked(answer, choices) for answer in _answers_in(text)]
        # Words such as "to find the answer:" come before the answer, and pick nothing.
        picked = set(picks if final_answer(text).marked else itertools.dropwhile(lambda pick: pick is None, picks))
        return float(len(picked) == 1 and picked <= set(right))

    def good_reply(row: Mapping[str, Any]) -> str:
        return string.ascii_uppercase[_right_places(row.get("answer"), _choices_of(row))[0] or 0]

    return Reward("choice", each_row(score), gold="text", is_task=True, good_reply=good_reply)


def exact_match() -> Reward:
    """1 when the answer is the gold, or one of a list of golds, but for case, articles, spacing and punctuation."""

    def score(text: str, row: Mapping[str, Any]) -> Score:
        golds = {_normalised(str(gold)) for gold in _listed(row.get("answer")) if gold is not None} - {""}
        if not golds:
            return None
        visible = without_thinking(text)
        if len(visible) <= _LONGEST and _normalised(visible) in golds:
            return 1.0
        answers = _answers_in(text)
        return float(bool(answers) and all(_normalised(answer) in golds for answer in answers))

    def good_reply(row: Mapping[str, Any]) -> str:
        return str(_listed(row.get("answer"))[0])

    return Reward("exact_match", each_row(score), gold="text", is_task=True, good_reply=good_reply)


def label() -> Reward:
    """1 when the reply, or its answer block, is the gold label and nothing else, but for case and word separators."""

    def score(text: str, row: Mapping[str, Any]) -> Score:
        golds = {label_key(gold) for gold in _listed(row.get("answer")) if gold is not None} - {""}
        if not golds:
            return None
        whole = without_thinking(text)
        return float(label_key(whole) in golds or set(map(label_key, final_answer(text).marked or [whole])) <= golds)

    def good_reply(row: Mapping[str, Any]) -> str:
        return str(_listed(row.get("answer"))[0])

    return Reward("label", each_row(score), gold="text", is_task=True, good_reply=good_reply)


def label_key(value: Any) -> str:
    """What a label's spellings share: `Card arrival.` is `card_arrival`, and `1.0` is `1`. Every word counts."""
    text = unicodedata.normalize("NFKC", str(value)).casefold().strip()
    text = text.lstrip(_WRAPPING).rstrip(_WRAPPING + ".。") or text
    text = re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", " ", text)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _answers_in(text: str) -> list[str]:
    """A reply's answers: those that it marks, else those that it announces, else all that it says."""
    visible = without_thinking(text)
    answers = final_answer(text).marked or _ANNOUNCED.findall(visible) or [visible]
    if len(answers) > 10 or max(map(len, answers)) > _LONGEST:
        return []
    return [_MARKUP.sub(r"\1", answer).strip() for answer in answers]


def _normalised(text: str) -> str:
    """Normalise a short answer. Signs that can change the meaning stay, as in -5, 3.5, C++ and x != 3."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").replace("–", "-")
    text = _ARTICLE.sub(r"\1", " ".join(text.split()))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    if _NOTATION.search(text):
        text = text.lstrip(_WRAPPING).rstrip(_WRAPPING + ".。")
    else:
        text = _INITIALS.sub(lambda initials: initials[0].replace(".", ""), text)
        text = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])|[,;:](?=\s)", " ", text)
        text = re.sub(r"(?<=[^\W\d])(?:'|\.(?![^\W\d]))", "", text)
        words = [word.rstrip(_EDGES) if re.match(r"[.!]\w", word) else word.strip(_EDGES) for word in text.split()]
        text = " ".join(filter(None, words)) or text
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _listed(gold: Any) -> Sequence[Any]:
    return gold if isinstance(gold, list | tuple) and gold else [None if gold == [] else gold]


def _choices_of(row: Mapping[str, Any]) -> list[str]:
    choices = row.get("choices") or row.get("options") or []
    if isinstance(choices, str):
        with contextlib.suppress(ValueError):
            choices = json.loads(choices)
    if isinstance(choices, Mapping):
        choices = choices.get("text") or list(choices.values())
    return [str(each) for each in choices] if isinstance(choices, list | tuple) else []


def _right_places(gold: Any, choices: Sequence[str]) -> list[int | None]:
    def place(each: Any) -> int | None:
        if isinstance(each, int) or (str(each).isdecimal() and _by_text(str(each), choices) is None):
            return int(each) if 0 <= int(each) < min(len(choices) or 26, 26) else None
        return _picked(str(each), choices)

    return [place(each) for each in _listed(gold)]


def _picked(answer: str, choices: Sequence[str]) -> int | None:
    """The index of the choice that an answer picks. None for a hedge, or a letter beside another choice's text."""
    answer = _ANNOUNCED.sub(r"\1", answer.replace("**", "")).removeprefix("The ").strip(" \n$`")
    match = _LETTER.fullmatch(answer)
    place = string.ascii_uppercase.index(match[1].upper()) if match else None
    if match is None or place is None or place >= (len(choices) or 26):
        return _by_text(answer, choices)
    if not match[2]:
        return place
    if (whole := _by_text(answer, choices)) is not None:  # a text such as "E. coli"
        return whole
    named = _by_text(match[2], choices)
    if named is not None:
        return place if named == place else None
    return None if _HEDGE.search(match[2]) else place


def _by_text(answer: str, choices: Sequence[str]) -> int | None:
    exact = [i for i, each in enumerate(choices) if each.strip() == answer.strip()]
    alike = [i for i, each in enumerate(choices) if _normalised(each) == _normalised(answer)]
    return exact[0] if exact else alike[0] if len(alike) == 1 else None
