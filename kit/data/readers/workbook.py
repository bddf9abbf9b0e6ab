"""One sheet of an Excel workbook. Every cell becomes text, as in a CSV file."""

import datetime
import itertools
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from kit.data.readers.headers import TITLE_LINES, Cells, Record, check_names, find_header, likeness
from kit.data.readers.textfile import Warn
from kit.support.errors import UsageError, did_you_mean, one_line

_UNPACKED_LIMIT = 1 << 30  # a sheet is read whole


def workbook_rows(
    path: Path, sheet: str | None, expected: Collection[str], warn: Warn, verbatim: bool = False
) -> Iterator[dict[str, str]]:
    """A sheet's rows. With no `sheet` named, it is the first visible one of those with the most expected names."""
    sheets = _sheets(path, sheet)
    heads = {name: list(itertools.islice(_records(cells), TITLE_LINES)) for name, cells in sheets.items()}
    heads = {name: head for name, head in heads.items() if head}
    if not heads:
        return
    sheet = max(heads, key=lambda name: max(likeness(record, expected) for record in heads[name]))
    if others := [repr(name) for name in heads if name != sheet]:
        warn(f"{path.name}: the sheet {sheet!r} was read, and not {', '.join(others)}. data.config names a sheet.")
    start, header = find_header(heads[sheet], expected, path.name, warn)
    check_names(header, f"{path}, row {start}")
    rows = sheets[sheet][start:]
    while rows and not any(map(_text, rows[-1])):
        rows.pop()
    for values in rows:
        cells = [_text(value) for value in values]
        if any(isinstance(value, datetime.date | datetime.time | datetime.timedelta) for value in values):
            warn(f"{path.name} holds dates or times. If Excel made them out of 1/2 or 3:4, format the cells as text.")
        if verbatim:
            yield Cells(header, cells, [value if isinstance(value, str) else _text(value) for value in values])
            continue
        if any(cell for name, cell in zip(header, cells, strict=True) if not name):
            warn(f"{path.name}: cells in a column with no name were left out.")
        if any(cells) and cells != header:
            yield {name: cell for name, cell in zip(header, cells, strict=True) if name}


def _sheets(path: Path, wanted: str | None) -> dict[str, list[list[Any]]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _UNPACKED_LIMIT:
                raise UsageError(f"{path} unpacks to over the limit of 1 GiB for a workbook. Save the sheet as CSV.")
        with CalamineWorkbook.from_path(path) as book:
            if wanted and wanted not in book.sheet_names:
                raise UsageError(f"{path} has no sheet {wanted!r}. {did_you_mean(wanted, book.sheet_names)}")
            visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            return {name: _cells(book.get_sheet_by_name(name)) for name in ([wanted] if wanted else visible)}
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise UsageError(
            f"Cannot read {path} as a workbook ({one_line(error)}). Save it as .xlsx with no password, or as CSV."
        ) from None


def _cells(sheet: Any) -> list[list[Any]]:
    """A sheet's cells from row 1, so that messages give Excel's row numbers. A merged cell is in each of its rows."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _records(rows: list[list[Any]]) -> Iterator[Record]:
    records = (Record(number, [_text(value) for value in row]) for number, row in enumerate(rows, 1))
    return itertools.dropwhile(lambda record: not record.width, records)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        import numpy

        return numpy.format_float_positional(value, 15, fractional=False, trim="-")  # the digits that Excel keeps
    return str(value).replace("\r\n", "\n").strip()
