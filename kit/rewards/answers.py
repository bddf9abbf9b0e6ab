"""Finding the answer in a reply, and deciding whether it is the gold."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kit.rewards.quantities import CHANGE_THE_VALUE, HEDGES, Quantity, last_number, quantity, tidy, words_of
from kit.rewards.reward import Failure, Score
from kit.rewards.tags import blocks, boxed, without_thinking
from kit.support.errors import KitError
from kit.support.worker import Worker

LONGEST_ANSWER = 500  # characters; anything longer is working, or a list of guesses
_MOST_RESTATEMENTS = 4
_WORKER_PATIENCE = 120  # seconds; each comparison has its own deadline, so this is for a hung worker
_MATH_WORDS = {"and", "or", "sqrt", "sin", "cos", "tan", "cot", "sec", "csc", "log", "exp", "pmatrix", "bmatrix"}
_MATH_SIGN = re.compile(r"[\\^+*/=<>()\[\]{}|!π√∞-]|\d")
_LIST_SIGN = re.compile(r",(?!\d{3})|;|\b(?:and|or)\b|\\pm|±|[<>!]=")
_DATE_OR_TIME = re.compile(r"\d+(?:[-/.]\d+){2,}|\d+(?::\d+)+.*")
_PREAMBLE = re.compile(r"^(?:the )?(?:final |correct )?answer(?: is:?|:) ?", re.IGNORECASE)
_symbolic = Worker("kit.rewards.symbolic_worker")


class _Algebra(NamedTuple):
    """A comparison that only math-verify can make."""

    gold: str
    answer: str


def stated_answers(text: str, bare: bool = False) -> list[str]:
    """The distinct answers that a reply commits to: its answer blocks, else its boxes, else its #### lines."""
    text = without_thinking(text)
    stated = [block.content for block in blocks(text, "answer")]
    stated = [inner for content in stated for inner in _marked(content) or [content]] or _marked(text)
    if not stated and bare and _stands_alone(text):
        stated = [text]
    return list(dict.fromkeys(answer.strip() for answer in stated))


def final_gold(gold: Any) -> str | None:
    """The final answer in a gold, which may be a number or a whole worked solution. None if there is none."""
    if isinstance(gold, list | tuple) and len(gold) == 1:
        gold = gold[0]
    if isinstance(gold, float):
        return f"{gold:.15g}" if math.isfinite(gold) else None
    if gold is None or isinstance(gold, list | tuple | dict):
        return None
    text = str(gold).strip()
    marked = [block.content for block in blocks(text, "answer")] or _hash_lines(text) or boxed(text)
    if marked:
        text = (boxed(marked[-1]) or marked)[-1].strip()
    elif "\n" in text and len(words_of(text)) > 8:  # working that never marks its result
        return None
    return text if text and len(text) <= LONGEST_ANSWER else None


def stated_quantity(answer: str) -> Quantity | None:
    if len(answer) > LONGEST_ANSWER:
        return None
    if _lines_with_digits(answer) > 1:
        return None
    text = tidy(answer)
    if "=" in text and not _LIST_SIGN.search(text) and not HEDGES & set(words_of(text)):
        *steps, text = text.split("=")
        if not all(re.search(r"[^\d\s.]", step) for step in steps):
            return None  # "17 = 18" is two guesses
    return quantity(text.strip())


def grade(texts: Sequence[str], golds: Sequence[Any], *, bare: bool = False, lenient: bool = False) -> list[Score]:
    """1 for each right reply and 0 for each wrong one; None where there is no gold."""
    verdicts = [_judge(text, final_gold(gold), bare, lenient) for text, gold in zip(texts, golds, strict=True)]
    settled = _settle([verdict for verdict in verdicts if isinstance(verdict, _Algebra)])
    scores: list[Score] = []
    for verdict in verdicts:
        if isinstance(verdict, _Algebra):
            scores.append(settled[verdict])
        else:
            scores.append(None if verdict is None else float(verdict))
    return scores


def _settle(questions: Sequence[_Algebra]) -> dict[_Algebra, Score]:
    distinct = list(dict.fromkeys(questions))
    if not distinct:
        return {}
    try:
        pairs = [tuple(question) for question in distinct]
        results = _symbolic.call("compare", pairs, timeout=_WORKER_PATIENCE + 2 * len(pairs))
    except KitError as error:
        return dict.fromkeys(distinct, Failure(str(error)))
    return {question: float(result) for question, result in zip(distinct, results, strict=True)}


def _judge(text: str, gold: str | None, bare: bool, lenient: bool) -> bool | _Algebra | None:
    if gold is None:
        return None
    number = _gold_quantity(gold)
    if lenient and number and last_number(without_thinking(text)) == number.value:
        return True
    answers = stated_answers(text, bare or lenient)
    if not 0 < len(answers) <= _MOST_RESTATEMENTS:
        return False
    # Every stated answer must be right, so hedging earns nothing.
    unsettled = {verdict for answer in answers if (verdict := _compare(answer, gold)) is not True}
    return not unsettled or (len(unsettled) == 1 and unsettled.pop())


def _compare(answer: str, gold: str) -> bool | _Algebra:
    if not answer or len(answer) > LONGEST_ANSWER:
        return False
    expected, given = _gold_quantity(gold), stated_quantity(answer)
    if expected and given:
        return given.matches(expected)
    plain_gold, plain_answer = tidy(gold), _PREAMBLE.sub("", tidy(answer))
    if _as_words(plain_answer) == _as_words(plain_gold):
        return True
    is_list = _LIST_SIGN.search(plain_answer) or re.search(r"\d +\d|\d=.*=|^[\d. ]+=[\d. ]+$", plain_answer)
    if (expected and is_list) or _lines_with_digits(answer) > gold.count("\n") + 1:
        return False
    gold_math, answer_math = _as_math(plain_gold), _as_math(plain_answer)
    if not (gold_math and answer_math) or _DATE_OR_TIME.fullmatch(plain_gold):
        return False
    return _Algebra(gold_math, answer_math)


@functools.lru_cache(maxsize=1024)
def _gold_quantity(gold: str) -> Quantity | None:
    text = re.sub(r"^[a-zA-Z] ?= ?", "", tidy(gold))
    number = quantity(text)
    return number if number and not number.in_sentence else None  # "Apollo 11" is a name


def _as_words(text: str) -> str:
    text = re.sub(r"^\((\w)\)$|^(\w)\)$", r"\1\2", text.casefold().strip("\"'“”‘’ ."))
    return re.sub(r"^(?:the|an?) (?=\w\w)|(?<=[^\W\d])!$|(?<!\w) | (?!\w)", "", text)


def _as_math(text: str) -> str | None:
    """LaTeX for math-verify; None for prose, which it would read as a product of letters."""
    text = re.sub(
        r"(?<=[\d})]) (?:[a-z]{3,}|[ckm]m)(?: [a-z]+)*$", lambda unit: unit[0] if _matters(unit[0]) else "", text
    )
    if not _MATH_SIGN.search(text) or any(len(w) > 2 and w not in _MATH_WORDS for w in words_of(text)):
        return None
    text = re.sub(r",? (?:and|or) ", ", ", text).replace("**", "^").replace("π", r"\pi ").replace("∞", r"\infty ")
    text = re.sub(r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}", text)
    return re.sub(r"(?<![\\a-z])pi\b", r"\\pi", text)


def _matters(trailing: str) -> bool:
    return bool(set(words_of(trailing)) & (HEDGES | CHANGE_THE_VALUE | _MATH_WORDS))


def _lines_with_digits(text: str) -> int:
    """Tidying joins lines, which would turn a guess on each line into one expression."""
    return sum(any(map(str.isdigit, line)) for line in text.splitlines())


def _marked(text: str) -> list[str]:
    return boxed(text) or _hash_lines(text)


def _hash_lines(text: str) -> list[str]:
    """What follows #### on a line. A Markdown heading is not an answer, unless it ends the text."""
    lines = [part.partition("\n") for part in text.rstrip().split("####")[1:]]
    return [
        line
        for i, (line, line_end, _) in enumerate(lines, 1)
        if line.strip() and ((i == len(lines) and not line_end) or _is_number(line))
    ]


def _is_number(text: str) -> bool:
    return len(text) < 40 and bool(re.fullmatch(r"[\s$*+-]*[\d.,/]*\d[\s%*.]*", text))


def _stands_alone(text: str) -> bool:
    """Whether a whole reply is a number and nothing else, or a few words."""
    text = text.strip()
    return _is_number(text) or (len(text) <= 100 and not re.search(r"[\d\n]", text))
