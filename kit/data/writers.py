"""Writing rows as CSV, JSONL or Parquet, a few at a time."""

import base64
import csv
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from kit.core.episodes import Row
from kit.support.strict_json import to_json

SUFFIXES = (".csv", ".jsonl", ".parquet")
_ROW_GROUP = 2048
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r" *[-+]?[$€£]?[\d.,]*\d(?:[eE][-+]?\d+|/\d+)?[%.]?\s*")


def write_jsonl(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{to_json(_spelt_out(row))}\n" for row in rows)


def write_csv(path: Path, rows: Iterable[Row], columns: Sequence[str], guarded: Collection[str], bom: bool) -> None:
    """Write a table. No cell of the `guarded` columns opens as a formula. With `bom`, Excel takes it for UTF-8."""
    with path.open("w", encoding="utf-8-sig" if bom else "utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            cells = ((name, _text(row.get(name)) or "") for name in columns)
            writer.writerow(inert(text) if name in guarded else text for name, text in cells)


def inert(text: str) -> str:
    """Text that a spreadsheet will not run: a formula gets a leading apostrophe, and a number such as -5 does not."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_parquet(
    path: Path, rows: Callable[[], Iterable[Row]], columns: Sequence[str], known: Mapping[str, Any]
) -> None:
    """Write a table, reading `rows` three times. A column has its `known` type, else one that fits all its values.

    Where none does, it is text.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    unfit = (pa.ArrowException, OverflowError, ValueError, TypeError)
    types = {name: known.get(name, pa.null()) for name in columns}
    for batch in _batches(rows()):
        for name in types.keys() - known.keys():
            try:
                both = [pa.schema([("", each)]) for each in (types[name], pa.array(_column(batch, name)).type)]
                types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except unfit:
                del types[name]
    for batch in _batches(rows()):
        for name in list(types):
            try:
                pa.array(_column(batch, name), types[name])
            except unfit:
                del types[name]
    types = {name: kind for name, kind in types.items() if "struct<>" not in str(kind)}  # which Parquet lacks
    schema = pa.schema([(str(name), types.get(name, pa.string())) for name in columns])
    with pq.ParquetWriter(path, schema) as writer:
        for batch in _batches(rows()):
            arrays = [[row.get(n) if n in types else _text(row.get(n)) for row in batch] for n in columns]
            writer.write_table(pa.table(arrays, schema=schema))


def _spelt_out(value: Any) -> Any:
    """A value with text for what JSON lacks and would lose: `inf`, and bytes in base64."""
    if isinstance(value, dict):
        return {key: _spelt_out(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelt_out, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    rest = iter(rows)
    return iter(lambda: list(islice(rest, _ROW_GROUP)), [])


def _column(batch: Sequence[Row], name: str) -> list[Any]:
    return [row.get(name) for row in batch]


def _text(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and value != value):
        return None
    text = to_json(_spelt_out(value)) if isinstance(value, dict | list | tuple) else str(_spelt_out(value))
    return text.encode(errors="backslashreplace").decode()
