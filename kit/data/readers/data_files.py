"""The rows of one data file, or of several in turn."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from kit.data.readers import textfile
from kit.data.readers.delimited import delimited_rows
from kit.data.readers.jsonfile import json_rows
from kit.data.readers.textfile import Warn
from kit.data.readers.workbook import workbook_rows
from kit.recipe import Data
from kit.recipe.locations import DATA_SUFFIXES, TEXT_SUFFIXES, is_glob, matches, suffix_of
from kit.support.errors import UsageError, one_line


def files_named(names: Sequence[str]) -> list[str]:
    """Expand names and globs into data files. Every name is checked before any file is read."""
    found = []
    for name in names:
        files = matches(name)
        if not files and is_glob(name):
            raise UsageError(f"No data file matches {Path(name).absolute()}. Check the pattern.")
        if not files:
            raise UsageError(f"There is no data file {Path(name).resolve()}. Check the path.")
        found += files
    for path in map(Path, found):
        if suffix_of(path) not in (TEXT_SUFFIXES if path.suffix.lower() == ".gz" else DATA_SUFFIXES):
            raise UsageError(
                f"The kit cannot read {path.name}. Save it as one of: {', '.join(DATA_SUFFIXES)}. "
                "The text formats may also end in .gz."
            )
    return found


def file_rows(
    files: Sequence[str], data: Data, expected: Collection[str], warn: Warn, verbatim: bool = False
) -> Iterator[Any]:
    first: tuple[Path, set[str]] | None = None
    for path in map(Path, files):
        for number, row in enumerate(_rows(path, data, expected, warn, verbatim)):
            if number == 0 and isinstance(row, dict):
                columns = {name.strip().lower() for name in row}
                first = first or (path, columns)
                if odd := sorted(columns ^ first[1]):
                    warn(f"{path.name} and {first[0].name} differ in their columns: only one has {', '.join(odd)}.")
            yield row


def _rows(path: Path, data: Data, expected: Collection[str], warn: Warn, verbatim: bool) -> Iterator[Any]:
    suffix = suffix_of(path)
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix == ".xlsx":
        return workbook_rows(path, data.config, expected, warn, verbatim)
    size = textfile.size(path)
    if suffix in (".csv", ".tsv", ".txt"):
        lines = textfile.lines(path, data.encoding, verbatim=verbatim)
        return delimited_rows(path, lines, expected, warn, data.decimal, verbatim)
    return json_rows(path, size, data.encoding)


def _parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({one_line(error)}). Export it again.") from None
