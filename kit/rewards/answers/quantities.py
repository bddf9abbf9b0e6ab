"""Reading a number as people and models write it, exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

from kit.rewards.answers.notation import tidy, words_of
from kit.rewards.answers.units import PERCENT, Unit, symbol_of, unit_of

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-+] ?)?(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<top>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?: ?/ ?(?P<bottom>{_DECIMAL}))?"
)
_POWER_OF_TEN = re.compile(
    rf"(?<![\w/^.,])(?:({_DECIMAL}) ?[*x] ?)?10 ?(?:\^|\*\*) ?(?:[{{(] ?([-+]?\d{{1,3}}) ?[}})]|([-+]?\d{{1,3}})(?!\d))"
)
_REPEATING = re.compile(r"(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}")
_LATEX_FRACTION = re.compile(r"(\d ?)?\\frac ?(?:\{ ?(-?)([\d.]+) ?\}|(\d)) ?(?:\{ ?([\d.]+) ?\}|(\d))")
_LAST_DIGIT = re.compile(r"(?s).*\d")
_PROSE = re.compile(r"(?:[^\W\d_]|[\s.,:'\"。]|(?<=[^\W\d_])[-/!](?!\d))*")

_SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7,
    "billion": 10**9, "bn": 10**9, "trillion": 10**12, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4,
    "亿": 10**8, "億": 10**8, "천": 10**3, "만": 10**4, "억": 10**8,
}  # fmt: skip
_SCALE = re.compile(rf"(?i) ?({'|'.join(_SCALES)})(?:(?<![a-z])(?![克米分瓦])|s?\b)")
HEDGES = frozenset(
    """or either maybe perhaps possibly between not never no isn wasn cannot except unless than least most
    over under above below unsure guess""".split()
)
_CHANGE_THE_VALUE = frozenset(
    """half halves twice double triple quarter quarters third thirds tens root sqrt
    factorial power plus minus pi log ln sin cos tan zero two three four five six seven eight nine ten eleven
    twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty
    seventy eighty ninety π""".split()
) | frozenset(_SCALES)
# Scales, numerals and hedges in other languages. They are not read, so they must not pass for nouns.
_FOREIGN = re.compile(
    r"(?i)\b(?:[mb]il+[ij]?[oóa][nr]|milh[õã]|mil\b|mille\b|mila\b|tausend|тыс|милли[оа]|мл[нр]|trilli|quadrilli"
    r"|oder\b|ou\b|или\b)|[十百万萬亿億兆半或不]|以[上下]|千(?![克米瓦])|ألف|مليون|लाख|करोड़|हज़?ार"
)
_PARTS = re.compile(
    r"(?i)\b(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w{3,5}teen|\w{3,5}tie|hundred|thousand|[mb]illion)th(?:s\b|$)"
)
# Not 1,200, nor 1, 2: only what no other convention can read.
_DECIMAL_COMMA = re.compile(
    r"(?<![\d.,])(?:(\d+),(?!\d{3}(?!\d))|(0|\d{4,}|[1-9]\d{0,2}(?:\.\d{3})+),)(\d+)(?![.,]?\d)"
)
_IN_A_COMMA_COLUMN = re.compile(r"(?<![\d.,])([1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,(\d+)|,[-–—]+)?(?![.,]?\d)")
_CURRENCIES = {"$": {"usd"}, "€": {"eur"}, "£": {"gbp", "lb"}, "¥": {"yen", "yuan"}, "₹": {"inr"}}


class Quantity(NamedTuple):
    value: Fraction
    unit: Unit
    in_sentence: bool
    currency: str = ""
    """A sign, such as `€`."""
    suffix: str = ""
    """The letters that touch the number: the `m` of `5m`, which may be a unit, a variable or a million."""

    def matches(self, other: "Quantity") -> bool:
        if (self.unit.powers == PERCENT) != (other.unit.powers == PERCENT):  # 45% is both 45 and 0.45
            percent, bare = (self, other) if self.unit.powers == PERCENT else (other, self)
            return not (bare.unit or bare.currency) and bare.value in (percent.value, percent.value / 100)
        if self.currency and other.currency and self.currency != other.currency:
            return False
        is_same_money = _may_be_in(self.unit, other.currency) and _may_be_in(other.unit, self.currency)
        return self.value == other.value and self.unit.agrees(other.unit) and is_same_money


def currency_of(text: str) -> str:
    """The currency sign in a text that is not yet tidy. Dollar signs in pairs are LaTeX's."""
    if sign := re.search("[€£¥₹]", text):
        return sign[0]
    return "$" if "\\$" in text or text.count("$") % 2 else ""


def quantity(text: str, currency: str = "") -> Quantity | None:
    """The one number in a tidy text; None when there are several, or the rest changes its meaning."""
    text = re.sub(r"(?i)^(?:negative|minus) (?=\d)", "-", _in_digits(text))
    match = _NUMBER.search(text)
    if not match or (value := _value(match)) is None:
        return None
    before, after = text[: match.start()], text[match.end() :]
    while scale := _SCALE.match(after):
        value *= _SCALES.get(scale[1].lower(), 1)
        after = after[scale.end() :]
    if not _PROSE.fullmatch(before) or re.search(r"[a-zA-ZΑ-ω]$", before) or _FOREIGN.search(f"{before} {after}"):
        return None
    leading = words_of(before)
    if _PARTS.search(after):  # 3 fifths
        return None
    if {*leading, *words_of(after)} & (HEDGES | _CHANGE_THE_VALUE) or {"negative", "square", "cube"} & {*leading}:
        return None
    suffix = touching[0] if (touching := re.match("[a-zA-Z]+", after)) else ""
    unit = unit_of(after)
    if unit is None or (suffix and not unit.powers) or not _may_be_in(unit, currency):  # 2x, 2ab, $5 M
        return None
    return Quantity(value, unit, bool(leading), currency, suffix)


def with_decimal_point(text: str) -> str:
    """A text with `2,5` as `2.5` and `1.234,5` as `1234.5`."""
    return _DECIMAL_COMMA.sub(lambda match: f"{(match[1] or match[2]).replace('.', '')}.{match[3]}", text)


def read_with_commas(text: str) -> str:
    """A text whose decimal sign is known to be the comma, with points: `2.000` is `2000`, and `1,250` is `1.250`."""
    return _IN_A_COMMA_COLUMN.sub(
        lambda match: match[1].replace(".", "") + (f".{match[2]}" if match[2] else ""), text.replace("{,}", ",")
    )


def is_name(text: str) -> bool:
    """Whether capitals make a number part of a name or a date, as in `10 Downing Street` and `4 July`."""
    words = re.findall(r"[^\W\d_]{3,}", text)
    return any(word[0].isupper() and not symbol_of(word) and word.lower() not in _SCALES for word in words)


def last_number(text: str) -> Fraction | None:
    end = _LAST_DIGIT.match(text)
    if not end:
        return None
    tail = tidy(text[max(end.end() - 100, 0) : end.end() + 1])
    *_, match = [None, *_NUMBER.finditer(_in_digits(tail))]
    return _value(match) if match else None


def _may_be_in(unit: Unit, currency: str) -> bool:
    return not currency or all(symbol in _CURRENCIES[currency] for symbol, power in unit.powers if power > 0)


def _in_digits(text: str) -> str:
    """Fractions, repeating decimals and powers of ten, as `_NUMBER` reads them."""
    text = _LATEX_FRACTION.sub(_as_slash, _REPEATING.sub(_repeating_as_slash, text))
    return _POWER_OF_TEN.sub(lambda match: f"{match[1] or 1}e{match[2] or match[3]}", text)


def _as_slash(match: re.Match[str]) -> str:
    whole = f"{match[1].strip()} " if match[1] else ""
    return f"{whole}{match[2] or ''}{match[3] or match[4]}/{match[5] or match[6]}"


def _repeating_as_slash(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    top = int(whole + fixed + repeated) - int(whole + fixed or 0)
    return f"{top}/{'9' * len(repeated)}{'0' * len(fixed)}"


def _value(match: re.Match[str]) -> Fraction | None:
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return None
    size = int(match["whole"] or 0) + top * Fraction(10) ** int(match["exponent"] or 0) / bottom
    return -size if (match["sign"] or "").startswith("-") else size
