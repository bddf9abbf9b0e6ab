"""Header detection: titles may come before a table's header, and a row of data may look like one."""

import re
import statistics
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from kit.data.readers.textfile import Warn
from kit.support.errors import UsageError
from kit.support.text import shorten

TITLE_LINES = 30
_NAME = re.compile(r"[^\W\d][\w.-]*")
_WORDS = re.compile(r"[^\W\d][\w .()/-]{0,39}")


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        return max((i for i, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    def known(self, expected: Collection[str]) -> int:
        return len({cell.lower() for cell in self.filled} & set(expected))


class Cells(dict[str, str]):
    """A table's row as it is read, which also knows its cells as they were written."""

    def __init__(self, header: Sequence[str], cells: Sequence[str], written: Sequence[str]) -> None:
        super().__init__((name, cell) for name, cell in zip_longest(header, cells, fillvalue="") if name)
        pairs = enumerate(zip_longest(header, written, fillvalue=""))
        self.written = {name or f"Unnamed: {i}": cell for i, (name, cell) in pairs if cell or i < len(header)}


def likeness(record: Record, expected: Collection[str]) -> tuple[int, bool]:
    return min(record.known(expected), 2), len(record.filled) > 1


def find_header(records: Sequence[Record], expected: Collection[str], place: str, warn: Warn) -> Record:
    """Find the header: the record with the most expected names, unless the table has begun above it."""
    filled = [record for record in records if record.width]
    best = max(filled, key=lambda record: likeness(record, expected))
    if not best.known(expected):
        return _first_of_table(records)
    above = [record for record in filled if record.line < best.line and _is_as_wide(record, best.width)]
    if not above:
        return best

    # `first` is a title with several cells, or it is the header and `best` is a row of data.
    first, is_set_off = above[0], _is_set_off(best, records)
    for_first = 2 if first.known(expected) else _name_score(first)
    for_best = (best.known(expected) > 1) + (len(above) == 1) + 2 * is_set_off
    if for_first >= for_best:
        return first
    if for_first == 2 or not is_set_off:
        warn(
            f"{place}: line {best.line} was taken for the header, and what is above it for a title "
            f"({shorten(', '.join(first.filled), 80)}). If that is wrong, name the columns prompt and answer."
        )
    return best


def check_names(header: Sequence[str], place: str) -> None:
    if not any(header):
        raise UsageError(f"{place}: there is no header. Name the columns on the first line.")
    seen = set()
    for name in filter(None, header):
        if name in seen:
            raise UsageError(f"{place}: two columns are called {name!r}. Rename one.")
        seen.add(name)


def _first_of_table(records: Sequence[Record]) -> Record:
    """The header, with no name to go by: the first record of several cells, unless it is prose above a gap."""
    filled = [record for record in records if record.width]
    usual = statistics.mode(record.width for record in reversed(filled))
    first, *rest = (record for record in filled if len(record.filled) > 1 or record.width >= usual)
    return rest[0] if rest and _is_set_off(rest[0], records) and _name_score(first) < _name_score(rest[0]) else first


def _is_as_wide(record: Record, width: int) -> bool:
    return record.width >= width and (len(record.filled) > 1 or width <= 2)  # pandas leaves its index unnamed


def _is_set_off(record: Record, records: Sequence[Record]) -> bool:
    """Whether a record has a gap above it and none below."""
    index = records.index(record)
    return not records[index - 1].width and all(below.width for below in records[index + 1 : index + 2])


def _name_score(record: Record) -> int:
    """A record's likeness to column names: 2 for identifiers, 1 for a few words each, and 0 for prose or numbers."""
    return sum(all(pattern.fullmatch(cell) for cell in record.filled) for pattern in (_NAME, _WORDS))
