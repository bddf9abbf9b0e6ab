"""The rows of any source, one at a time."""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from kit.core.episodes import Row
from kit.data import textfile
from kit.data.delimited import delimited_rows
from kit.data.hub_datasets import dataset_rows
from kit.data.textfile import ROW_LIMIT, Warn
from kit.recipe import Data
from kit.recipe.locations import DATA_SUFFIXES, is_local
from kit.support.errors import KitError, UsageError, one_line

NESTING_LIMIT = 32
_JSON_FILE_LIMIT = 1 << 30  # a JSON array is read whole
_SPACE = re.compile(r"[\s,]*")


def read(data: Data, expected: Collection[str], warn: Warn, split: str | None = None) -> Iterator[Row]:
    """`expected` holds the lower-case column names that mark a header."""
    limit = None if split else data.limit
    rows = _rows(data, expected, warn, split or data.split, limit)
    for number, row in enumerate(itertools.islice(rows, limit), 1):
        if isinstance(row, str | list):
            row = {"prompt": row}
        if not isinstance(row, Mapping):
            raise UsageError(f"Row {number} of the data is {row!r}. A row is an object of columns, or a prompt.")
        _check_size(row, number)
        yield {str(name).strip(): value for name, value in row.items()}


def _rows(data: Data, expected: Collection[str], warn: Warn, split: str | None, limit: int | None) -> Iterator[Any]:
    source = data.source
    if not isinstance(source, str):
        return _python_rows(source, split)
    path = Path(source)
    if path.is_dir() or not (is_local(source) or source.startswith(("/", ".")) or source.count("/") > 1):
        return dataset_rows(source, data.config, split or "train", limit)
    if not path.is_file():
        raise UsageError(f"There is no data file {path.resolve()}. Check data.source.")
    if data.config or split:
        raise UsageError(f"{path} is a file, so it has no config or splits. Use data.limit and data.held_out.")
    suffix = path.suffix.lower()
    if suffix not in DATA_SUFFIXES:
        raise UsageError(f"The kit cannot read {path.name}. Save it as one of: {', '.join(DATA_SUFFIXES)}.")
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix in (".csv", ".tsv", ".txt"):
        return delimited_rows(path, textfile.lines(path, data.encoding, warn), expected, warn)
    return _json_rows(path, data.encoding, warn)


def _python_rows(source: Any, split: str | None) -> Iterator[Any]:
    try:
        source = source() if callable(source) else source
        if hasattr(source, "iterrows"):  # pandas
            source = source.to_dict("records")
        elif isinstance(source, Mapping):
            if all(isinstance(column, list) for column in source.values()):
                source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
            else:  # a DatasetDict
                source = source[split or "train"]
        elif split:
            raise UsageError("This data source has no splits. Use data.limit and data.held_out.")
        yield from source
    except KitError:
        raise
    except Exception as error:
        raise UsageError(f"Reading data.source failed: {one_line(error)}") from error


def _parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({one_line(error)}). Export it again.") from None


def _json_rows(path: Path, encoding: str | None, warn: Warn) -> Iterator[Any]:
    """JSON Lines, an array, or an object around an array, whichever the suffix."""
    is_lines = path.suffix.lower() != ".json"
    if not is_lines and path.stat().st_size > _JSON_FILE_LIMIT:
        raise UsageError(f"{path} is over 1 GiB. Save it as JSON Lines (.jsonl), which is read row by row.")
    lines = textfile.lines(path, encoding, warn, ROW_LIMIT if is_lines else _JSON_FILE_LIMIT)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if not is_lines or line.strip() in ("[", "{") or re.match(r"\s*\[\s*\{(?!\s*\"(?:role|from)\")", line):
            for value in _json_values(path, line + "".join(lines), number):
                yield from _records_in(value)
            return
        yield from _json_values(path, line, number)


def _json_values(path: Path, text: str, first_line: int) -> Iterator[Any]:
    decoder = json.JSONDecoder(strict=False)  # a raw tab in a string is harmless
    position = 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise _too_deep(f"{path}, line {first_line + text.count(chr(10), 0, position)}") from None
        except ValueError as error:
            line = first_line + min(getattr(error, "lineno", 1) - 1, text.rstrip().count("\n"))
            reason = getattr(error, "msg", "a number is too long")
            raise UsageError(f"{path}, line {line}: this is not valid JSON ({reason}). Fix or remove it.") from None
        yield value


def _records_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        wrapped = [value[key] for key in ("data", "rows", "train", "items", "examples") if key in value]
        if len(wrapped) == 1 and isinstance(wrapped[0], list):
            return wrapped[0]
    return value if isinstance(value, list) else [value]


def _check_size(row: Mapping[Any, Any], number: int) -> None:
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
    raise _too_deep(f"Row {number} of the data")


def _too_deep(place: str) -> UsageError:
    return UsageError(f"{place}: the row is nested deeper than the limit of {NESTING_LIMIT} levels. Flatten it.")
