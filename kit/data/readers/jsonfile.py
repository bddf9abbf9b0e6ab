"""JSON Lines, an array, or an object around an array, whichever the suffix."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.data.readers import textfile
from kit.recipe.locations import suffix_of
from kit.support.errors import UsageError

NESTING_LIMIT = 32
_DOCUMENT_LIMIT = 1 << 30  # one JSON document is read whole
_SPACE = re.compile(r"(?:[\s,]|```\w*|//.*)*+")  # between values: also a chat's code fence, or a comment
_ARRAY = re.compile(r'\s*\[\s*\{(?!\s*"(?:role|from)")')  # a line's list of messages is one row


def json_rows(path: Path, size: int, encoding: str | None) -> Iterator[Any]:
    if suffix_of(path) == ".json" or _ARRAY.match(textfile.opening(path)):
        _check_document(path, size)
        yield from _document_rows(path, "".join(textfile.lines(path, encoding, _DOCUMENT_LIMIT)), 1)
        return
    lines = textfile.lines(path, encoding)
    for number, line in enumerate(lines, 1):
        if line.strip() in ("[", "{") or _ARRAY.match(line):
            _check_document(path, size)
            yield from _document_rows(path, line + "".join(lines), number)
        else:
            yield from _values(path, line, number)


def too_deep(place: str) -> UsageError:
    return UsageError(f"{place}: the row is nested deeper than the limit of {NESTING_LIMIT} levels. Flatten it.")


def _check_document(path: Path, size: int) -> None:
    if size > _DOCUMENT_LIMIT:
        raise UsageError(
            f"{path} is one JSON document, and over 1 GiB, the limit for that. Save it as JSON Lines (.jsonl), "
            "with one object on each line and no brackets around them."
        )


def _document_rows(path: Path, text: str, first_line: int) -> Iterator[Any]:
    for value in _values(path, text, first_line):
        if isinstance(value, dict):
            wrapped = [value[key] for key in ("data", "rows", "train", "items", "examples") if key in value]
            if len(wrapped) == 1 and isinstance(wrapped[0], list):
                value = wrapped[0]
        yield from value if isinstance(value, list) else [value]


def _values(path: Path, text: str, first_line: int) -> Iterator[Any]:
    decoder = json.JSONDecoder(strict=False)  # a raw tab in a string is harmless
    position = 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise too_deep(f"{path}, line {first_line + text.count(chr(10), 0, position)}") from None
        except ValueError as error:
            line = first_line + min(getattr(error, "lineno", 1) - 1, text.rstrip().count("\n"))
            reason = getattr(error, "msg", "a number is too long")
            raise UsageError(f"{path}, line {line}: this is not valid JSON ({reason}). Fix or remove it.") from None
        yield value
