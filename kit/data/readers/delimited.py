"""CSV and TSV as spreadsheets save them. Every cell stays text, so 007 is still 007."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from kit.data.mapping.decimals import Spellings, with_point
from kit.data.readers.headers import TITLE_LINES, Cells, Record, check_names, find_header, likeness
from kit.data.readers.textfile import ROW_LIMIT, Warn, too_long
from kit.data.store import RowStore
from kit.recipe.locations import suffix_of
from kit.support.errors import UsageError

DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=."?\s*')


def delimited_rows(
    path: Path,
    lines: Iterator[str],
    expected: Collection[str],
    warn: Warn,
    decimal: str | None = None,
    verbatim: bool = False,
) -> Iterator[dict[str, str]]:
    """Rows by column name. `expected` holds lower-case names by which to tell the header from a title.

    With a `decimal` sign from the user, numbers are left as they are written.
    With `verbatim`, the rows are `Cells`, and none is left out.
    """
    head = list(itertools.islice(lines, TITLE_LINES))
    if not any(line.strip() for line in head):
        return
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT + 1))
    delimiters = ("\t" if suffix_of(path) == ".tsv" else ",") + DELIMITERS
    start, delimiter = _header_line(head, delimiters, expected, path, warn, verbatim)
    rows = _rows(path, itertools.chain(head[start:], lines), start, delimiter, warn, verbatim)
    told = expected if verbatim else None  # other columns go back as they were written
    yield from _with_points(rows, path, warn, told) if delimiter == ";" and not decimal else rows


def _rows(
    path: Path, lines: Iterable[str], start: int, delimiter: str, warn: Warn, verbatim: bool
) -> Iterator[dict[str, str]]:
    lines, copy = itertools.tee(lines)
    reader = _reader(lines, delimiter, strict=True)
    header: list[str] = []
    gaps = 0
    while True:
        line = start + reader.line_num + 1
        try:
            found = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(path, line) from None
            raise UsageError(
                f"{path}, line {line}: a quotation mark is out of place or never closed. Put the whole cell "
                'in quotes, and write each quote inside it twice ("").'
            ) from None
        cells, own_lines = (
            list(map(_as_read, found)),
            [next(copy) for _ in range(line, start + reader.line_num + 1)],
        )
        if not header:
            header = cells
            check_names(header, f"{path}, line {line}")
        elif not cells:
            gaps += 1  # a blank line is an empty row, unless it ends the file
        elif cells == ["```"] and (start or not verbatim):  # pasted from a chat
            continue
        elif verbatim or (any(cells) and cells != header):  # files may have been joined
            named_width = max(i for i, name in enumerate(header, 1) if name)
            if any(cells[named_width:]) and len(cells) > len(header):
                raise UsageError(
                    f"{path}, line {line}: more cells than the header's {named_width}. "
                    f"Put quotes around any cell that holds {delimiter!r}."
                )
            if verbatim:
                yield from (Cells(header, [], []) for _ in range(gaps))
                spaced, gaps = next(csv.reader(own_lines, delimiter=delimiter)), 0
                yield Cells(header, cells, spaced if list(map(_as_read, spaced)) == cells else found)
            else:
                if any(cells[named_width:]):
                    warn(f"{path.name}: cells in a column with no name were left out.")
                yield {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}


def _as_read(cell: str) -> str:
    return cell.replace("\r\n", "\n").replace("\r", "\n").strip()


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _header_line(
    head: list[str], delimiters: str, expected: Collection[str], path: Path, warn: Warn, verbatim: bool
) -> tuple[int, str]:
    tables = {delimiter: _records(head, delimiter) for delimiter in delimiters}
    delimiter = max(tables, key=lambda delimiter: _fit(tables[delimiter], expected, verbatim))
    if not any(record.width for record in tables[delimiter]):
        return 0, delimiter
    return find_header(tables[delimiter], expected, path.name, warn).line - 1, delimiter


def _fit(records: list[Record], expected: Collection[str], verbatim: bool) -> tuple[int, bool, int]:
    """How well a delimiter suits: the expected names that it gives, then the longest run of records it splits."""
    is_split = [len(record.cells) > 1 for record in records if record.width]
    run = max((len(list(group)) for splits, group in itertools.groupby(is_split) if splits), default=0)
    known, has_several = max((likeness(record, expected) for record in records), default=(0, False))
    if known == 1 and has_several and run == 1 and len(is_split) > 1:
        known = 0  # one cell holds a list, such as "news|text"
    if known and not has_several:  # one column. In training, a cell after a comma may be a gold, so that is refused
        return known, False, -sum(is_split) if verbatim else 0
    return known, bool(known) and has_several, run if 2 * sum(is_split) > len(is_split) else 0


def _records(head: list[str], delimiter: str) -> list[Record]:
    """Parse the first lines into records, which unlike lines cannot begin inside a quoted cell."""
    reader = _reader(("\n" if _SEP_LINE.fullmatch(line) else line for line in head), delimiter)
    records, line = [], 1
    with contextlib.suppress(csv.Error):  # a cell over the limit, which the strict reader refuses with its line
        for cells in reader:
            records.append(Record(line, cells))
            line = reader.line_num + 1
    return records


def _with_points(
    rows: Iterator[dict[str, str]], path: Path, warn: Warn, told: Collection[str] | None
) -> Iterator[dict[str, str]]:
    """Rewrite each column that has decimal commas. Spreadsheets separate with semicolons where those are usual."""
    stored, spellings = RowStore(), dict[str, Spellings]()
    for row in rows:
        stored.append(row)
        for name, cell in row.items():
            if "," in cell or "." in cell:  # one number of each kind is evidence enough
                known, new = spellings.get(name, Spellings([], [], [])), Spellings.of([cell])
                either = known.either or [number for number in new.either if "," in number]
                spellings[name] = Spellings(known.comma or new.comma, known.point or new.point, either)
    for found in (found for name, found in spellings.items() if told is None or name.lower() in told):
        if found.has_commas_only:
            warn(f"{path.name}: numbers like 2,5 were read as decimals.")
        elif found.either and not found.point:
            warn(f'{path.name}: numbers like 1,234 were read as thousands. If they are decimals, set data.decimal=",".')
    for row in stored:
        row |= {name: with_point(row[name]) for name, found in spellings.items() if found.has_commas_only}
        yield row
