"""Whether one answer is the gold. The gold's kind chooses the comparison, and doubt gives False."""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

from kit.rewards.answers.choices import leading_letter, picked
from kit.rewards.answers.notation import as_latex, is_word, tidy, words_of, words_set_as_text
from kit.rewards.answers.quantities import HEDGES, Quantity, currency_of, is_name, quantity, with_decimal_point
from kit.rewards.answers.units import PERCENT, Unit, symbol_of, unit_of

LONGEST_ANSWER = 500  # characters; anything longer is working, or a list of guesses
_PREAMBLE = re.compile(r"(?i)^(?:(?:so|thus|therefore),? )?(?:the )?(?:final |correct )?answer(?: is:?|:) ?")
_LIST_SIGN = re.compile(r",(?!\d{3})|;|\b(?:and|or)\b|\\pm|±|[<>!]=")
_NAMED = re.compile(r"(\\?[a-zA-Z]+(?:_\w|_\{\w+\})?) ?= ?(.*)")
_FLOAT_DIGITS = re.compile(r"-?\d*\.\d{13,}(?:e-?\d+)?")

_GOLD_CHOICE = re.compile(r"\(?([A-Z])\)?|\(([a-j])\)|\(?([A-J])\) (.+)")

# Ranges, scores, dates, times, routes, and numerals in other bases: digits and signs that are no arithmetic.
_CODE = re.compile(r"\d+(?: ?- ?\d+)+|\d+(?:[/.]\d+){2,}|[A-Z](?: ?- ?[A-Z]){2,}|.*\d ?: ?\d.*|.*(?<![\w^{])\d+_.*")
_FORMULA = re.compile(r"\d*(?=.*[A-Z].*[A-Z])(?:[A-Z][a-z]?|[()\[\]]|\d)+[-+]?|[A-Z][a-z]?\d*[-+]")
_RATIO = re.compile(r"(\d+) ?: ?(\d|[6-9]\d|\d{3,})")  # not hours and minutes
_MATH_SIGN = re.compile(r"[\\^+*/=<>()\[\]{}|!,_-]|\d")


class Algebra(NamedTuple):
    """A comparison that only the symbolic worker can make, in LaTeX."""

    gold: str
    answer: str


def compare(answer: str, gold: str) -> bool | Algebra:
    if not answer or len(answer) > LONGEST_ANSWER:
        return False
    if "\\begin" not in answer and _lines_with_digits(answer) > gold.count("\n") + 1:
        return False
    plain_gold, plain_answer = _plain(gold), _plain(answer)
    if not plain_gold:
        return answer == gold
    if plain_answer == plain_gold and currency_of(answer) == currency_of(gold):
        return True
    if choice := _GOLD_CHOICE.fullmatch(plain_gold):
        return _same_choice(answer, choice[1] or choice[2] or choice[3], choice[4])
    if number := gold_quantity(gold):
        return _same_number(answer, gold, number)
    if _as_math(gold):
        return _same_expression(answer, gold)
    return _same_text(answer, gold)


def has_parts(gold: str) -> bool:
    return bool(_LIST_SIGN.search(tidy(gold)))


def stated_quantity(answer: str) -> Quantity | None:
    """The number that an answer comes to, after any `=`."""
    if len(answer) > LONGEST_ANSWER or _lines_with_digits(answer) > 1:
        return None
    text = tidy(answer).replace("≈", "=")
    if "=" in text and not _LIST_SIGN.search(text) and not HEDGES & set(words_of(text)):
        *steps, text = text.split("=")
        if any(re.fullmatch(r"[\d\s.]*\d[\s.]*", step) for step in steps):
            return None  # "17 = 18" is two guesses
    return quantity(text.strip(), currency_of(answer))


@functools.lru_cache(maxsize=1024)
def gold_quantity(gold: str) -> Quantity | None:
    text = _plain(gold)
    if named := _NAMED.fullmatch(text):
        text = named[2]
    number = quantity(text, currency_of(gold))
    return number if number and not number.in_sentence and not is_name(text) else None  # "Apollo 11" is a name


def _same_choice(answer: str, letter: str, gold_text: str | None) -> bool | Algebra:
    text = _plain(answer)
    lettered = leading_letter(text)
    if not lettered and gold_text:
        return compare(answer, gold_text)
    if picked(text, []) != {ord(letter.upper()) - ord("A")}:
        return False
    return compare(lettered[1], gold_text) if lettered and lettered[1] and gold_text else True


def _same_number(answer: str, gold: str, expected: Quantity) -> bool | Algebra:
    plain_gold, plain_answer = _plain(gold), _plain(answer)
    named = _NAMED.fullmatch(plain_gold)
    if named and "=" in plain_answer and plain_answer.partition("=")[0].split()[-1:] != [named[1]]:
        return _same_expression(answer, gold)  # y = 3 is not x = 3
    if "," in answer:
        answer = with_decimal_point(answer.replace("{,}", ","))
    if "." not in plain_gold:
        answer = _without_rounding(answer)
    if "/" in plain_gold or "\\frac" in plain_gold:
        answer = f"{ratio[1]}/{ratio[2]}" if (ratio := _RATIO.fullmatch(plain_answer)) else answer
    given = stated_quantity(answer)
    may_be_variable = len(expected.suffix) == 1 or expected.suffix == "mg"
    if may_be_variable and not (given and given.unit):
        return _same_expression(answer, gold)
    if given:
        if not expected.unit and re.fullmatch(r"[\d.,]+[KMB]|\d{3}0s", plain_answer):  # 5K, 1990s
            return False
        if _FLOAT_DIGITS.fullmatch(plain_gold) and abs(given.value - expected.value) < abs(expected.value) / 10**14:
            given = given._replace(value=expected.value)  # all that a float holds of 1/3
        return given.matches(expected)
    math = _as_math(answer)
    if not math or has_parts(answer) or not expected.unit.agrees(math[1]):
        return False
    is_share = expected.unit.powers == PERCENT and not math[1]
    return Algebra(_as_fraction(expected.value / 100 if is_share else expected.value), math[0])


def _same_expression(answer: str, gold: str) -> bool | Algebra:
    if _squeezed(answer) == _squeezed(gold):
        return len({currency_of(answer), currency_of(gold)} - {""}) < 2
    expected, given = _as_math(gold), _as_math(_without_rounding(answer), is_gold=False)
    if not (expected and given):
        return False
    # `2\pi r cm` may be written with its unit, and `\frac{1}{2} mg` without its space.
    if expected[1] and not given[1] and _squeezed(answer).endswith(_plain(gold).split()[-1]):
        return Algebra(as_latex(_plain(gold)), given[0])
    return expected[1].agrees(given[1]) and Algebra(expected[0], given[0])


def _same_text(answer: str, gold: str) -> bool | Algebra:
    plain_gold, plain_answer = _plain(gold), _plain(answer)
    if _as_words(plain_answer) == _as_words(plain_gold):
        return True
    if _is_formula(plain_gold):
        return _as_formula(plain_answer).casefold() == _as_formula(plain_gold).casefold()
    if numeral := re.fullmatch(r"(\d+)_\{?\d+\}?", plain_gold):
        return plain_answer == numeral[1]  # the base may be left out, as a unit may
    if re.fullmatch("[a-j]", plain_gold) and leading_letter(plain_answer):
        return _same_choice(answer, plain_gold, None)
    # Letters alone are a product only when the answer writes them as one: `on` is not `no`.
    is_product = re.fullmatch("[a-zA-Z ]+", plain_gold) and not any(map(is_word, plain_gold.split()))
    if is_product and re.search(r"[*=/^]", plain_answer) and (given := _as_math(answer, is_gold=False)):
        return Algebra(plain_gold, given[0])
    return False


@functools.lru_cache(maxsize=1024)
def _as_math(text: str, is_gold: bool = True) -> tuple[str, Unit] | None:
    """LaTeX and its unit; None for prose, codes and formulas, which the parser would read as products and sums."""
    plain, unit = _split_unit(_plain(text).replace("≈", "="), words_set_as_text(text))
    if _CODE.fullmatch(plain) or _is_formula(plain) or re.fullmatch(r"[\d. ]+=[\d. ]+", plain):
        return None
    latex = as_latex(plain)
    bare = re.sub(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|_\{[^{}]*\}", "\\\\ ", latex)
    if (is_gold and not _MATH_SIGN.search(bare)) or re.search(r"(?<![\d.])[a-zA-Z]\d|(?<![\w^}])\d[\d.]* \d", bare):
        return None
    longest_product = 4 if re.search(r"[\\^=]", bare) else 2
    if any(len(letters) > longest_product and is_word(letters) for letters in re.findall(r"[^\W\d_]+", bare)):
        return None
    return latex, unit


def _split_unit(text: str, set_as_text: list[str]) -> tuple[str, Unit]:
    """An expression and the unit that follows it. Letters count as one only if they could not be variables."""
    for tail in re.finditer(r"(?:(?<=[\d})])|(?<=\\pi)|(?<=π)) (?=([^\W\d_]+))", text):
        word, rest = tail[1], text[tail.end() :]
        is_clear = word in set_as_text or (is_word(word) and len(word) > 3) or (symbol_of(word) and word != "mg")
        is_clear = is_clear and (len(word) > 1 or word in set_as_text or re.match(r"m/s\b", rest))
        if is_clear and (number := quantity(f"1 {rest}")) and number.value == 1 and not is_name(rest):
            return text[: tail.start()], unit_of(rest) or Unit()
    return text, Unit()


def _without_rounding(answer: str) -> str:
    """An answer without its rounded value: `1/3 ≈ 0.33` commits to 1/3."""
    return re.sub(r"^([^≈]*(?:\d|pi|π)[^≈]*?)(?:≈|\\approx)\s*-?\d*\.\d+", r"\1", answer)


@functools.lru_cache(maxsize=1024)
def _plain(text: str) -> str:
    return _PREAMBLE.sub("", tidy(text))


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", _plain(text))


def _as_words(text: str) -> str:
    text = text.casefold().strip("\"'“”‘’ .")
    text = re.sub(r"(?<=\d) ?([ap])\.?m\b", r" \1m", re.sub(r"\b0(?=\d:\d\d)", "", text))
    text = re.sub(r"(?<=\d)(?: to |--)(?=\d)", "-", re.sub(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})", " ", text))
    text = re.sub(r"(?<=\w), (?:and )?|(?<=\w) and (?=\w)", ", ", text)
    return re.sub(r"^(?:the|an?) (?=\w\w)|(?<=[^\W\d])!$|(?<!\w) | (?!\w)|[{}]", "", text)


def _as_formula(text: str) -> str:
    return re.sub(r"[_^{} ]", "", text)


def _is_formula(text: str) -> bool:
    """Whether a text is a chemical formula, such as `H_2O` or `Fe^{3+}`. A power, as in `MR^2`, makes it algebra."""
    has_power = re.search(r"\^(?!\{?\d?[-+]\}?$)", text)
    has_count = re.search(r"[A-Za-z)]\d|[-+]$", _as_formula(text))
    return bool(has_count and not has_power and _FORMULA.fullmatch(_as_formula(text)))


def _as_fraction(value: Fraction) -> str:
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _lines_with_digits(text: str) -> int:
    """Count the lines with digits. Tidying joins lines, which would turn a guess on each into one expression."""
    return sum(any(map(str.isdigit, line)) for line in text.splitlines())
