"""Rewards for short answers that are not maths: one of some choices, a label, or a few words."""

import contextlib
import json
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from kit.rewards.answers.choices import by_text, leading_letter, picked
from kit.rewards.answers.extraction import FinalAnswer, final_answer
from kit.rewards.answers.phrases import WRAPPING, letters_of, same_phrase, without_markup
from kit.rewards.answers.quantities import with_decimal_point
from kit.rewards.base import Batch, Failure, Reward, Score, each_row, question_of
from kit.support.text import shorten

_LONGEST = 1000  # characters in an answer
_MOST_ANSWERS = 10  # that differ, in one reply
FROM_1 = "If the golds count from 1, take 1 off them with data.map"
_NAMED_RIGHT = re.compile(r"(?<!or )(\([A-Z]\)|[Oo]ption [A-Z]) is the (?:correct|best|right) (?:answer|choice|option)")
_AFTERWORD = re.compile(
    r"(?i)(?:\. |,? (?=because |since ))(?!.*\b(?:or|maybe|perhaps|possibly|also|actually|wait|not?)\b)(?:\w+ ){2}.*"
)
_ASKS_FOR_SPELLING = re.compile(
    r"(?i)\b(?:(?:upper|lower|title|sentence|camel|pascal|snake|kebab|swap)[ _-]?case|(?:change|swap|fix) the case"
    r"|capitali[sz](?:e|ed|ation)\b|(?:in|all|to) cap(?:ital)?s\b|(?:capital|small) letters|punctuat)"
)


def choice() -> Reward:
    """1 when the reply picks the gold choice and no other, by its letter or its text.

    The gold is a letter, a text, or an index from 0 into the column `choices` or `options`.
    """

    def score(text: str, row: Mapping[str, Any]) -> Score:
        if row.get("answer") is None:
            return None
        choices = choices_of(row)
        if not (right := _right_places(row["answer"], choices)):
            hint = f". {FROM_1}" if str(row["answer"]) == str(len(choices)) else ""
            return Failure(f"the gold, {shorten(repr(row['answer']), 60)}, is none of the row's choices{hint}")
        picks = picks_in(final_answer(text), choices)
        return float(bool(picks and right.intersection(*picks)))

    def good_reply(row: Mapping[str, Any]) -> str | None:
        choices = choices_of(row)
        if not (right := _right_places(row.get("answer"), choices)):
            return None
        return string.ascii_uppercase[min(right)] if min(right) < 26 else choices[min(right)]

    return Reward("choice", each_row(score), gold="text", is_task=True, good_reply=good_reply)


def exact_match(*, strict: bool | None = None) -> Reward:
    """1 when the answer is the gold, or one of a list of golds, but for case, articles, spacing and punctuation.

    With `strict` they all count. By default they count where the question asks for its own text in another form.
    """

    def one(text: str, gold: Any, prompt: Any) -> Score:
        if not (golds := _gold_texts(gold)):
            return None

        def is_right(answer: str) -> bool:
            if answer in golds or len(answer) > _LONGEST:
                return answer in golds
            if answer.removesuffix(".") in golds or without_markup(answer) in golds:
                return True
            if strict or not any(_is_like(answer, each) for each in golds):
                return False
            return strict is False or not _is_respelling(question_of(prompt), golds)

        final = final_answer(text)
        if is_right(whole := whole_answer(final)):
            return 1.0
        if (answers := final.answers) == [whole]:
            return 0.0
        if len(answers) > _MOST_ANSWERS:
            return 0.0
        return float(all(is_right(each) or is_right(_AFTERWORD.sub("", each[:_LONGEST])) for each in answers))

    def score(batch: Batch) -> list[Score]:
        return list(map(one, batch.texts, batch.golds, batch.prompts))

    options = {} if strict is None else {"strict": strict}
    return Reward("exact_match", score, options, gold="text", is_task=True, good_reply=_first_gold)


def label() -> Reward:
    """1 when the reply, or its answer block, is the gold label and nothing else, but for case and word separators."""

    def score(text: str, row: Mapping[str, Any]) -> Score:
        if not (golds := {key for gold in _gold_texts(row.get("answer")) for key in gold_keys(gold)}):
            return None
        final = final_answer(text)
        return float(
            label_key(whole_answer(final)) in golds or set(map(label_key, final.marked or [final.visible])) <= golds
        )

    return Reward("label", each_row(score), gold="text", is_task=True, good_reply=_first_gold)


def label_key(value: Any) -> str:
    """What a label's spellings share: `Card arrival.` is `card_arrival`, and `1.0` is `1`. Every word counts."""
    text = unicodedata.normalize("NFKC", str(value)).casefold().strip()
    text = text.lstrip(WRAPPING).rstrip(WRAPPING + ".。") or text
    text = re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", " ", text)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def gold_keys(gold: str) -> set[str]:
    """The keys that match a gold label. A reply may leave out its closing ? or !, but may not add one, as a hedge."""
    key = label_key(gold)
    return {key, key.rstrip("?! ") or key}


def whole_answer(final: FinalAnswer) -> str:
    """A reply's one answer block, or all of it. It comes first, since a gold may hold a box or the word "answer:"."""
    return (final.part if len(final.blocks) == 1 else final.visible).strip()


def picks_in(final: FinalAnswer, choices: Sequence[str]) -> list[set[int]]:
    """What each of a reply's answers may mean. Words that name no choice are working, unless they have a block."""
    if (whole := whole_answer(final)) in map(str.strip, choices):
        return [picked(whole, choices) or set()]
    if final.marked:
        picks = _each_pick(final.answers, choices)
        if len(final.blocks) > 1:
            return [pick or set() for pick in picks]
        if final.blocks:
            return [pick for pick in picks if pick is not None]
    # A box counts beside what is announced, which may take it back.
    boxed = final.answers if final.marked else []
    answers = boxed + [line[:_LONGEST] for line in final.announced] or [whole]
    picks = _each_pick(answers, choices) if len(answers[0]) <= _LONGEST or boxed else []
    named = (picked(name, choices) or set() for name in set(_NAMED_RIGHT.findall(whole)))
    return [pick for pick in picks if pick is not None] or list(named)


def _each_pick(answers: Sequence[str], choices: Sequence[str]) -> list[set[int] | None]:
    if len(answers) > _MOST_ANSWERS or max(map(len, answers)) > _LONGEST:
        return [set()]
    return [picked(answer, choices) for answer in answers]


def _is_like(answer: str, gold: str) -> bool:
    if re.fullmatch(r"\([A-Za-z]\)", gold):  # a choice's letter
        return picked(answer, []) == picked(gold, []) and final_answer(answer).answers == [answer]
    return same_phrase(answer, gold) or ("," in answer and with_decimal_point(answer) == gold)


def _is_respelling(question: str, golds: Sequence[str]) -> bool:
    """Whether a gold is the question's own text in another case or punctuation, so that an echo must not earn."""
    given = question[-_LONGEST:].rpartition(":")[2].strip().rpartition("\n\n")[2]
    for gold in golds:
        if (letters := letters_of(gold)) and letters == letters_of(given) and gold != given:
            return True
    return bool(_ASKS_FOR_SPELLING.search(question)) and any(letters_of(gold) in letters_of(question) for gold in golds)


def _gold_texts(gold: Any) -> list[str]:
    """A row's accepted golds as text. A whole number that was read as a float has both spellings."""
    golds = [each for each in _listed(gold) if each is not None and each == each]
    whole = [int(each) for each in golds if isinstance(each, float) and each.is_integer()]
    return [text for each in whole + golds if (text := str(each).strip())]


def _first_gold(row: Mapping[str, Any]) -> str | None:
    return next(iter(_gold_texts(row.get("answer"))), None)


def _listed(gold: Any) -> Sequence[Any]:
    return gold if isinstance(gold, list | tuple) and gold else [None if gold == [] else gold]


def choices_of(row: Mapping[str, Any]) -> list[str]:
    choices = row.get("choices") or row.get("options") or []
    if isinstance(choices, str):
        with contextlib.suppress(ValueError):
            choices = json.loads(choices)
    if isinstance(choices, Mapping):
        choices = choices.get("text") or list(choices.values())
    return [str(each) for each in choices] if isinstance(choices, list | tuple) else []


def _right_places(gold: Any, choices: Sequence[str]) -> set[int]:
    """The indices of the right choices. Empty if a gold is none of them."""
    count = len(choices) or 26

    def places(each: Any) -> set[int]:
        each = int(each) if isinstance(each, float) and each.is_integer() else each
        text = str(each).strip()
        if isinstance(each, bool) and (spelt := by_text(text, choices)):
            return spelt
        if isinstance(each, int) or (text.isdecimal() and not by_text(text, choices)):
            return {int(each)}
        letter, rest = leading_letter(text) or (count, "")
        return {letter} if letter < count and not rest else picked(text, choices) or set()

    found = [{i for i in places(each) if 0 <= i < count} for each in _listed(gold) if each is not None]
    return set().union(*found) if all(found) else set()
