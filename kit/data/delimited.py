"""CSV and TSV as spreadsheets save them. Every cell stays text, so 007 is still 007."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from kit.data.textfile import ROW_LIMIT, Warn, too_long
from kit.support.errors import UsageError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
_COMMA_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:\.\d{3})+|\d+),\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def delimited_rows(path: Path, lines: Iterator[str], expected: Collection[str], warn: Warn) -> Iterator[dict[str, str]]:
    """Rows by column name. `expected` holds lower-case names by which to tell the header from a title."""
    head = list(itertools.islice(lines, _TITLE_LINES))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, expected, "\t" if path.suffix.lower() == ".tsv" else ",")
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT + 1))
    reader = _reader(itertools.chain(head[start:], lines), delimiter, strict=True)
    header: list[str] = []
    while True:
        line = start + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(path, line) from None
            raise UsageError(
                f"{path}, line {line}: a quotation mark is out of place or never closed. Put the whole cell "
                'in quotes, and write each quote inside it twice ("").'
            ) from None
        if not header:
            header = cells
            _refuse_repeats(path, line, header)
        elif any(cells) and cells not in (header, ["```"]):  # files joined, or pasted from a chat
            named_width = max(i for i, name in enumerate(header, 1) if name)
            if any(cells[named_width:]):
                raise UsageError(
                    f"{path}, line {line}: more cells than the header's {named_width}. "
                    f"Put quotes around any cell that holds {delimiter!r}."
                )
            if delimiter == ";":
                cells = [_decimal_point(cell, path, warn) for cell in cells]
            yield {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(head: list[str], expected: Collection[str], usual: str) -> tuple[int, str]:
    """The line with the most expected names and then the most cells; the first of those that tie."""

    def likeness(candidate: tuple[int, str]) -> tuple[int, bool]:
        cells = [cell.strip().lower() for cell in next(_reader([head[candidate[0]][:10_000]], candidate[1]), [])]
        return min(len(set(cells) & set(expected)), 2), sum(map(bool, cells)) > 1

    candidates = [
        (number, delimiter)
        for number, line in enumerate(head)
        if line.strip() and not re.fullmatch(r'"?sep=."?\s*', line)
        for delimiter in usual + _DELIMITERS
    ]
    return max(candidates, key=likeness, default=(0, usual))


def _refuse_repeats(path: Path, line: int, header: list[str]) -> None:
    if not any(header):
        raise UsageError(f"{path}, line {line}: there is no header. Name the columns on the first line.")
    for name in header:
        if name and header.count(name) > 1:
            raise UsageError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")


def _decimal_point(cell: str, path: Path, warn: Warn) -> str:
    """Spreadsheets separate with semicolons where the comma is the decimal sign."""
    if _THOUSANDS.fullmatch(cell):
        warn(f"{path.name}: numbers like 1,234 were read as thousands. If they are decimals, write 1.234.")
    elif _COMMA_NUMBER.fullmatch(cell):
        warn(f"{path.name}: numbers like 2,5 were read as decimals.")
        return cell.replace(".", "").replace(",", ".")
    return cell
