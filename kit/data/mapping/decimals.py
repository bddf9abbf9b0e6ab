"""Decimal commas and decimal points: one convention for a whole column of numbers."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_AMOUNT = re.compile(r"((?:[-+−€$£] ?){0,2})(\d(?:[\d.,]|[ \xa0\u202f]\d{3})*(?<=\d))(\s?(?:[^\W\d]|[€$£%°/²³]){0,8})")
_SPACE = "[ \xa0\u202f]"
_WITH_COMMA = re.compile(rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:\.|{_SPACE})\d{{3}})+)(?:,\d+)?")
_WITH_POINT = re.compile(rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:,|{_SPACE})\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})(?:\.\d+)?")


class Pointed(str):
    """A number that its source wrote with the decimal comma, and that now has a point."""


class Spellings(NamedTuple):
    """A column's numbers that hold a comma or a point, by the decimal signs with which they can be read."""

    comma: list[str]
    """As 2,5."""
    point: list[str]
    """As 2.5."""
    either: list[str]
    """As 1.000 and 1,000."""

    @classmethod
    def of(cls, cells: Iterable[Any]) -> "Spellings":
        found = cls([], [], [])
        for text in cells:
            if (amount := _amount(text)) and re.search("[.,]", amount[2]):
                has_comma, has_point = _WITH_COMMA.fullmatch(amount[2]), _WITH_POINT.fullmatch(amount[2])
                if has_comma and has_point:
                    found.either.append(text)
                elif has_comma or has_point:
                    (found.comma if has_comma else found.point).append(text)
        return found

    @property
    def has_commas_only(self) -> bool:
        return bool(self.comma and not self.point)

    @property
    def is_surely_comma(self) -> bool:
        """Whether a number has a currency, a percent sign or thousands, as no list such as 2,5 would."""
        return self.has_commas_only and any(re.search(r"[€$£%]|\d[. \xa0\u202f]\d{3},", text) for text in self.comma)


def with_point(text: Any) -> Any:
    """Rewrite a number that has a decimal comma: 1.234,50 € is 1234.50 €. Anything else is returned as it is."""
    amount = _amount(text)
    if isinstance(text, Pointed) or not (amount and _WITH_COMMA.fullmatch(amount[2])):
        return text
    return Pointed(amount[1] + re.sub(r"[^\d,]", "", amount[2]).replace(",", ".") + amount[3])


def _amount(text: Any) -> re.Match[str] | None:
    if not (isinstance(text, str) and len(text) < 60):
        return None
    return _AMOUNT.fullmatch(re.sub(r"(?<=\d),[-–—]+(?!\d)", ",00", text))  # 7,- €
