"""Reading the words after a number: what it measures or counts. Units are compared, never converted."""

import re
from collections import Counter
from typing import NamedTuple

from kit.rewards.answers.notation import is_word

# Each unit's symbol, then its other spellings. Case matters in a symbol: mW is not MW.
_METRIC = (
    "m meter metre|g gram|s sec second|L l liter litre|N newton|J joule|W watt|V volt|A amp ampere|Hz hertz|"
    "Pa pascal|eV electronvolt|Ω ohm|mol mole|F farad|C coulomb|M molar|cal calorie|Wh|pc parsec"
)
_OTHERS = (
    "min minute|h hr hour|day|week|month|yr year|lb pound|oz ounce|ft foot feet|in inch inche|yd yard|mi mile|"
    "gal gallon|ton|tonne|acre|unit|deg degree|rad radian|C celsius centigrade|F fahrenheit|K kelvin|T tesla|atm|"
    "mmHg|psi|bar|erg|amu|AU|dB|ppm|rpm|KB kB|MB|GB|TB|Å angstrom|usd dollar|eur euro|gbp|cent ¢|inr rupee|"
    "yen jpy 円|yuan cny 元|% percent percentage pct|am|pm|th st nd rd|kg kilo 千克 公斤|km 千米 公里|m 米|cm 厘米|g 克"
)
_PREFIXES = {"n": "nano", "μ": "micro", "m": "milli", "c": "centi", "k": "kilo", "M": "mega", "G": "giga"}
_SPELLINGS = [
    (r"\\mu ?", "μ"),
    (r"\\Omega", "Ω"),
    (r"(?<=[kM]) Ω", "Ω"),
    (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
    (r"(?i)\bper cent\b", "percent"),
    (r"(?i)\bdeg(?:rees?)? (?=[cfk]\b|celsius|centigrade|fahrenheit|kelvin)(\w+)", lambda match: match[1].upper()),
    (r"(?i)\bmph\b", "mi/h"),
    (r"(?i)\b(?:kph|kmph)\b", "km/h"),
    (r"\bN ?m\b", "newton meter"),
    (r"\b([NJ]) s\b", r"\1 second"),
    (r"\b(?:an?|each|every) (?=second|minute|hour|day|week|month|year)", "per "),
    (r"\bin (?=[a-z]{3})(?!per|squared|cubed)", ""),  # 18 in total
]
_TOKEN = re.compile(r"([^\W\d_]+|[%¢/])(?: ?\^ ?(?:\{ ?(-?\d) ?\}|(-?\d)))?|[\s.,:'\"。*()]|(?<=[^\W\d_])[-!]")
_POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}


def _symbols() -> dict[str, str]:
    symbols = {}
    for symbol, *names in map(str.split, _METRIC.split("|")):
        for name in (symbol, *names):
            symbols[name] = symbol
            for short, long in _PREFIXES.items():
                symbols[(long if name in names and len(name) > 1 else short) + name] = short + symbol
    for names in map(str.split, _OTHERS.split("|")):
        symbols |= dict.fromkeys(names, names[0])
    return symbols


_SYMBOLS = _symbols()


class Unit(NamedTuple):
    powers: tuple[tuple[str, int], ...] = ()
    """Known units: m/s^2 is (("m", 1), ("s", -2))."""
    nouns: tuple[str, ...] = ()
    """The other words, such as `egg`."""

    def __bool__(self) -> bool:
        return bool(self.powers or self.nouns)

    def agrees(self, other: "Unit") -> bool:
        """Whether units agree. Either may be left out, but not half of one. Words may be added: `5 m long` is `5 m`."""
        if not (self and other):
            return True
        return self.powers == other.powers and all(a == b for a, b in zip(self.nouns, other.nouns, strict=False))


PERCENT = (("%", 1),)


def symbol_of(word: str) -> str | None:
    if word in _SYMBOLS or len(word) == 1:
        return _SYMBOLS.get(word)
    singular = word.lower().removesuffix("s")
    return _SYMBOLS.get(word.lower()) or (_SYMBOLS.get(singular) if len(singular) > 1 else None)


def unit_of(text: str) -> Unit | None:
    """Parse a unit. None when the text is variables or more mathematics."""
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    if _TOKEN.sub("", text) or re.match(r" ?(?:\*|/ ?\w\b)", text):
        return None
    tokens = [(word, int(braced or bare or 1)) for word, braced, bare in _TOKEN.findall(text) if word]
    if _are_variables([word for word, _ in tokens], text):
        return None
    factors: list[tuple[str, int]] = []
    nouns = []
    side = pending = 1
    for word, power in tokens:
        if word.lower() in ("/", "per"):
            side = -1
        elif word.lower() in _POWERS_BEFORE and word != tokens[-1][0]:
            pending = _POWERS_BEFORE[word.lower()]
        elif word.lower() in _POWERS_AFTER and factors:
            factors[-1] = (factors[-1][0], factors[-1][1] * _POWERS_AFTER[word.lower()])
        elif symbol := symbol_of(word):
            factors.append((symbol, side * pending * power))
            pending = 1
        elif power != 1 or word.lower() in _POWERS_AFTER:
            return None
        else:
            nouns.append(word.casefold().removesuffix("s"))
    powers: Counter[str] = Counter()
    for symbol, power in factors:
        powers[symbol] += power
    return Unit(tuple(sorted(powers.items())), tuple(nouns))


def _are_variables(tokens: list[str], text: str) -> bool:
    """Whether tokens are variables: `x`, `ab`, `m v` and `m g` are; `m`, `m/s` and `of them` are not."""
    words = [token for token in tokens if token != "/"]
    unknown = [word for word in words if not symbol_of(word) and word not in _POWERS_BEFORE]
    if unknown and not any(is_word(word) for word in words):
        return True
    if unknown and unknown[0] == words[0] and len(words[0]) == 1 and words[0].isascii() and words[0] != "a":
        return True
    return len(words) > 1 and all(len(word) == 1 for word in words) and not re.search("[/-]", text)
