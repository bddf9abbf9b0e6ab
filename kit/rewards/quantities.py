"""Reading a number as people and models write it, exactly."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-+] ?)?(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<top>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?: ?/ ?(?P<bottom>{_DECIMAL}))?"
)
_LAST_DIGIT = re.compile(r"(?s).*\d")
_WORD = re.compile(r"[^\W\d_]+")
_PROSE = re.compile(r"(?:[^\W\d_]|[\s.,:'’\"。，]|(?<=[^\W\d_])[-/!](?![\d]))*")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:text\w*|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}", r" \1 "),
        (r"\\(?:left|right|displaystyle)(?![a-z])|\\[!()\[\]]|\\?[$€£¥₹]|`", ""),
        (r"\{,\}", ","),
        (r"(?<=\d)(?:\\,| )(?=\d{3}(?![\d/]))", ","),
        (r"\\[,;: ]|~|\\q?quad|\s+", " "),
        (r"\^ ?\{?\\circ\}?|°", " degrees "),
        (r"\\%", "%"),
        (r"\\[dt]frac", r"\\frac"),
        (r" +", " "),
    ]
]
_LATEX_FRACTION = re.compile(r"(\d ?)?\\frac ?(?:\{ ?(-?)([\d.]+) ?\}|(\d)) ?(?:\{ ?([\d.]+) ?\}|(\d))")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_LOOKALIKES = str.maketrans("−–—⁄×÷’", "---/*/'")

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
HEDGES = frozenset(
    """or either maybe perhaps possibly between not never no isn wasn cannot except unless than least most
    over under above below unsure guess""".split()
)
CHANGE_THE_VALUE = frozenset(
    """half halves twice double triple quarter quarters third thirds tenths hundredths squared cubed root sqrt
    factorial power plus minus pi log ln sin cos tan zero two three four five six seven eight nine ten eleven
    twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty
    seventy eighty ninety π""".split()
) | frozenset(_SCALES)
_UNITS = {
    name: names.split()[0]
    for names in (
        "m meter metre|km kilometer kilometre|cm centimeter centimetre|mm millimeter millimetre|g gram|"
        "kg kilogram|mg milligram|l liter litre|ml milliliter millilitre|s sec second|min minute|h hr hour|"
        "lb pound|oz ounce|ft foot feet|in inch inche|usd dollar|deg degree|mph|am|pm|st|nd|rd|th"
    ).split("|")
    for name in names.split()
}


class Quantity(NamedTuple):
    value: Fraction
    unit: str
    """The first word after the number, in a standard spelling; "%" for a percentage."""
    in_sentence: bool

    def matches(self, other: "Quantity") -> bool:
        if (self.unit == "%") != (other.unit == "%"):  # 45% is both 45 and 0.45
            percent, bare = (self, other) if self.unit == "%" else (other, self)
            return not bare.unit and bare.value in (percent.value, percent.value / 100)
        return self.value == other.value and (self.unit == other.unit or not self.unit or not other.unit)


def tidy(text: str) -> str:
    """Drop the markup, currency signs and spacing that do not change a value."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    text = re.sub(r"(?<![\w)*])(\*\*?|__)(?=\S)([^*]+?)\1(?![\w(])", r"\2", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".。").strip()


def words_of(text: str) -> list[str]:
    """Lower-cased words, without LaTeX's commands."""
    return _WORD.findall(re.sub(r"\\[a-zA-Z]+", " ", text).lower())


def quantity(text: str) -> Quantity | None:
    """The one number in a tidy text; None when there are several, or the rest changes its meaning."""
    text = _LATEX_FRACTION.sub(_as_slash, text)
    text = re.sub(r"(?i)^(?:negative|minus) (?=\d)", "-", text)
    match = _NUMBER.search(text)
    if not match or (value := _value(match)) is None:
        return None
    before, after = text[: match.start()], text[match.end() :].lower()
    after = re.sub(r"(?:(?<=[a-z][a-z])|(?<=\bm)) ?\^\{?[23]\}?", "", after)  # cm^2
    after = re.sub(r"^ ?(?:%|per ?cent\b)", " percent ", after)
    after = re.sub(r"^/(?=[a-z]{3})", " per ", after).replace("a.m", "am").replace("p.m", "pm")
    if not (_PROSE.fullmatch(before) and _PROSE.fullmatch(after)) or before[-1:].isalpha():
        return None
    leading, trailing = words_of(before), words_of(after)
    if trailing and trailing[0] in _SCALES:
        value *= _SCALES[trailing.pop(0)]
    if {*leading, *trailing} & (HEDGES | CHANGE_THE_VALUE) or "negative" in leading:
        return None
    word = trailing[0] if trailing else ""
    unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))
    is_algebra = after[:1].isalpha() or (len(word) == 1 and len(trailing) == 1)  # 2x, 3 n
    if is_algebra and not unit and not re.match("[\u0400-\U0010ffff]", word):  # 18元 is a unit
        return None
    return Quantity(value, "%" if word == "percent" else unit or word.removesuffix("s"), bool(leading))


def last_number(text: str) -> Fraction | None:
    end = _LAST_DIGIT.match(text)
    if not end:
        return None
    tail = tidy(text[max(end.end() - 100, 0) : end.end() + 1])
    *_, match = [None, *_NUMBER.finditer(_LATEX_FRACTION.sub(_as_slash, tail))]
    return _value(match) if match else None


def _as_slash(match: re.Match[str]) -> str:
    whole = f"{match[1].strip()} " if match[1] else ""
    return f"{whole}{match[2] or ''}{match[3] or match[4]}/{match[5] or match[6]}"


def _value(match: re.Match[str]) -> Fraction | None:
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return None
    size = int(match["whole"] or 0) + top * Fraction(10) ** int(match["exponent"] or 0) / bottom
    return -size if (match["sign"] or "").startswith("-") else size
