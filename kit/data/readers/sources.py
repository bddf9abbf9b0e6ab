"""The rows of any source, one at a time."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.row_images import class_numbers, undecoded
from kit.data.readers.data_files import file_rows, files_named
from kit.data.readers.folders import folder_rows
from kit.data.readers.headers import Cells
from kit.data.readers.hub_datasets import dataset_rows
from kit.data.readers.in_memory import python_rows, with_lists
from kit.data.readers.jsonfile import NESTING_LIMIT, too_deep
from kit.data.readers.textfile import ROW_LIMIT, Warn
from kit.execution.randomness import OwnRandomness
from kit.recipe import Data
from kit.recipe.locations import DATA_SUFFIXES, is_local, listed_files, matches, suffix_of
from kit.support.errors import UsageError, one_line
from kit.support.text import shorten

MAP_SEED = 2  # not a generator's, whose draws the map would repeat
_MOST_DROPS_IN_A_ROW = 100_000  # after which a map is taken to keep nothing of a generator's


def read(
    data: Data, expected: Collection[str], warn: Warn, split: str | None = None, sees: bool = False
) -> Iterator[Row]:
    """Read a source's rows. `expected` holds lower-case names that mark a header. With `sees`, images will be read."""
    limit = None if split else data.limit
    as_stored = undecoded if sees and not data.map else lambda rows: rows  # a map expects PIL's images
    source = data.replace(source=as_stored(data.source)) if hasattr(data.source, "features") else data
    whole = _rows(source, expected, warn, split or data.split, limit)
    for warning in (*class_numbers(whole), *class_numbers(data.source)) if sees and not data.map else ():
        warn(warning)
    found = itertools.islice(as_stored(whole), limit)
    rows: Iterator[tuple[int, Row]] = ((number, _as_row(row, number)) for number, row in enumerate(found, 1))
    if data.map:
        rows = _mapped(rows, data.map, warn, may_not_end=callable(data.source) and not limit)
    for number, row in rows:
        check_size(row, number)
        yield row


def read_verbatim(data: Data, expected: Collection[str], warn: Warn, decodes: bool) -> Iterator[tuple[Row, Row]]:
    """Every row, even a blank one: as it was written, and as `read` gives it to a map. `decodes` makes PIL images."""
    as_stored: Callable[[Any], Any] = (lambda rows: rows) if decodes else undecoded
    data = data.replace(source=as_stored(data.source)) if hasattr(data.source, "features") else data
    if hasattr(frame := data.source, "iterrows"):  # a named index is a column to its owner
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        data = data.replace(source=frame.reset_index(levels)) if levels else data
    whole = _rows(data, expected, warn, data.split, data.limit, verbatim=True)
    for number, found in enumerate(itertools.islice(as_stored(whole), data.limit), 1):
        row = _as_row({} if found is None else found, number)
        written = found.written if isinstance(found, Cells) else dict(found) if isinstance(found, Mapping) else row
        if hasattr(data.source, "iterrows"):  # pandas marks an empty cell with NaN or NaT, which no format should keep
            written = {name: None if _is_missing(value) else value for name, value in written.items()}
        yield written, row


def _is_missing(value: Any) -> bool:
    return isinstance(value, float | datetime) and value != value


def is_columnar(source: Any) -> bool:
    """Whether a source is stored by Arrow, as Parquet and datasets are, so that a column's objects share their keys."""
    if isinstance(source, Mapping):  # a DatasetDict
        return any(hasattr(split, "features") for split in source.values())
    if not isinstance(source, str):
        files = listed_files(source)
        return any(map(is_columnar, files)) if files else hasattr(source, "features") or hasattr(source, "iterrows")
    if not is_local(source):
        return True
    paths = Path(source).rglob("*") if Path(source).is_dir() else map(Path, matches(source))
    return any(file.suffix.lower() in (".parquet", ".arrow") for file in paths)


def _rows(
    data: Data, expected: Collection[str], warn: Warn, split: str | None, limit: int | None, verbatim: bool = False
) -> Iterable[Any]:
    source = data.source
    read_files = functools.partial(file_rows, data=data, expected=expected, warn=warn, verbatim=verbatim)
    if isinstance(source, str):
        if Path(source).is_dir():
            return folder_rows(Path(source), data.config, split or "train", read_files, warn)
        if not (is_local(source) or source.startswith(("/", ".")) or source.count("/") > 1):
            return dataset_rows(source, data.config, split or "train", limit)
        names = [source]
    elif listed := listed_files(source):
        names = listed
    else:
        if isinstance(source, list) and source and all(_could_name_a_file(item) for item in source):
            warn(f"data.source was read as a list of prompts, since there is no file {shorten(source[0], 80)!r}.")
        return python_rows(data, split)
    files = files_named(names)
    if split or (data.config and any(suffix_of(file) != ".xlsx" for file in files)):
        raise UsageError(f"{files[0]} is a file, so it has no config or splits. Use data.limit and data.held_out.")
    return read_files(files)


def _could_name_a_file(item: Any) -> bool:
    return isinstance(item, str) and suffix_of(item) in DATA_SUFFIXES


def _as_row(row: Any, number: int) -> Row:
    if isinstance(row, str | list):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise UsageError(
            f"Row {number} of the data is {shorten(repr(row), 80)}. A row is an object of columns, or a prompt."
        )
    return {str(name).strip(): value for name, value in row.items()}


def _mapped(
    rows: Iterator[tuple[int, Row]], function: Callable[[Row], Any], warn: Warn, may_not_end: bool
) -> Iterator[tuple[int, Row]]:
    own = OwnRandomness(MAP_SEED)
    number = last_kept = dropped = 0
    for number, row in rows:
        try:
            result = own.call(function, copy.deepcopy(row))
        except Exception as error:
            raise UsageError(
                f"data.map failed on row {number} of the data ({one_line(error)}). "
                f"The row's columns are: {shorten(', '.join(row), 300)}. Fix it, or return None to drop the row."
            ) from error
        if isinstance(result, Mapping):
            last_kept = number
            yield number, with_lists(_as_row(result, number))
            continue
        if result is not None:
            raise UsageError(
                f"data.map returned {shorten(repr(result), 80)} for row {number} of the data. "
                "Return a dict of columns, or None to drop the row."
            )
        dropped += 1
        if may_not_end and dropped == 1:  # there may never be a total
            warn(f"data.map drops some of the generator's rows. The first was row {number}.")
        if may_not_end and number - last_kept >= _MOST_DROPS_IN_A_ROW:
            raise UsageError(f"data.map dropped {_MOST_DROPS_IN_A_ROW:,} rows in a row. Does it return the row?")
    if dropped and not last_kept:
        raise UsageError(f"data.map dropped all {dropped:,} rows, by returning None. Does it return the row?")
    if dropped:
        warn(f"data.map dropped {dropped:,} of {number:,} rows.")


def check_size(row: Row, number: int) -> None:
    size = 0
    level = list(row.values())
    for _ in range(NESTING_LIMIT):
        size += sum(len(value) if isinstance(value, str) else 1 for value in level)
        if size > ROW_LIMIT:
            raise UsageError(f"Row {number} of the data is over the limit of {ROW_LIMIT:,} characters. Shorten it.")
        nests = [value for value in level if isinstance(value, dict | list | tuple)]
        if not nests:
            return
        level = [inner for nest in nests for inner in (nest.values() if isinstance(nest, dict) else nest)]
    raise too_deep(f"Row {number} of the data")
