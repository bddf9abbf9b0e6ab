"""Rows made in Python: a list, a DataFrame, a Dataset or a generator."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kit.execution.randomness import OwnRandomness
from kit.recipe import Data
from kit.support.errors import KitError, UsageError, one_line

_END = object()
_REPLAY: Any = type(itertools.tee(())[0])  # how a recipe holds a generator object
_of_replayed: weakref.WeakKeyDictionary[Any, OwnRandomness] = weakref.WeakKeyDictionary()


def python_rows(data: Data, split: str | None) -> Iterator[Any]:
    # Another seed for held-out rows, or an unseeded generator would make the training rows again.
    is_held_out = data.source is data.held_out_source
    own = OwnRandomness(int(is_held_out))
    try:
        source = own.call(data.source) if callable(data.source) else data.source
        if isinstance(source, _REPLAY) and callable(data.source):  # every reading advances the one generator
            own = _of_replayed.setdefault(data.source, own)
        is_frame = hasattr(source, "iterrows")
        rows = _iterable(source, split)
        if not isinstance(rows, list | tuple):
            rows = _drawn(rows, own)
        for row in rows:
            yield with_lists(row, is_frame)
    except KitError:
        raise
    except Exception as error:
        raise UsageError(f"Reading the data failed: {one_line(error)}") from error


def with_lists(value: Any, of_numbers: bool = False, depth: int = 8) -> Any:
    """Turn pandas's arrays of messages or choices into lists. An array of numbers may be meant as one."""
    if isinstance(value, np.ndarray) and (value.dtype.kind in "OU" or (of_numbers and value.ndim == 1)):
        value = value.tolist()
    if depth and type(value) is dict:
        return {key: with_lists(inner, of_numbers, depth - 1) for key, inner in value.items()}
    if depth and type(value) is list:
        return [with_lists(inner, of_numbers, depth - 1) for inner in value]
    return value


def _iterable(source: Any, split: str | None) -> Any:
    if hasattr(source, "iterrows"):  # pandas
        return source.to_dict("records")
    if isinstance(source, Mapping):
        if all(isinstance(column, list) for column in source.values()):
            return [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
        if (split or "train") not in source:
            raise UsageError(
                f"The data is a dict with no split {split or 'train'!r}. It has: {', '.join(map(str, source))}. "
                "Name one of its splits or, if it is one row, put it in a list."
            )
        return source[split or "train"]  # a DatasetDict
    if split:
        raise UsageError("This data source has no splits. Use data.limit and data.held_out.")
    return source


def _drawn(source: Any, own: OwnRandomness) -> Iterator[Any]:
    rows = own.call(iter, source)
    while (row := own.call(next, rows, _END)) is not _END:
        yield row
