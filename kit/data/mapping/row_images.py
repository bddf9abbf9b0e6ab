"""Finding a row's images, and their places in its prompt."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kit.core.episodes import Message, Row
from kit.data.mapping.columns import cell, path_named
from kit.data.mapping.messages import parsed, plain
from kit.recipe import Data, Recipe
from kit.recipe.locations import listed_files, matches
from kit.rendering import image_files
from kit.support.errors import Dropped

MOST_IMAGES = 16
MISMATCHED = "its images do not match the places for them in its prompt"
# Until a prompt is whole, each image is one of these characters in its text. Unicode keeps them for such use.
_MARKS = "".join(map(chr, range(0xFDD1, 0xFDD1 + MOST_IMAGES)))
_PLACEHOLDER = "<image>"
_PLACE = re.compile(rf"\n?([{_MARKS}]|{_PLACEHOLDER})\n?")
_PAYLOADS = ("image", "image_url", "url", "path", "bytes")


def image_columns(data: Data, sample: Sequence[Row]) -> list[str]:
    """The columns that may hold images. One may begin in a later row."""
    if data.image is False:
        return []
    return [path_named(data.image, sample, "data.image")] if data.image else ["image", "images"]


class ImageReader:
    def __init__(self, recipe: Recipe, data: Data, prompt_column: str, columns: Sequence[str]) -> None:
        self._data, self._prompt_column, self.columns = recipe.data, prompt_column, columns
        self._homes = [_folders_of(data.source), [recipe.file.parent] if recipe.file else []]

    def take(self, source: Row) -> tuple[Row, list[str], list[str]]:
        """The row without its images; the names of those in its prompt, which now has marks; and of its column's."""
        listed = next(filter(None, (parsed_list(cell(source, column)) for column in self.columns)), [])
        taken = {column.lower() for column in self.columns}
        row = {name: value for name, value in source.items() if name.lower() not in taken}
        inline: list[Any] = []
        if isinstance(chat := parsed(source.get(self._prompt_column)), list):
            row[self._prompt_column] = [_with_marks(turn, inline) for turn in chat]
        if len(inline) + len(listed) > MOST_IMAGES:
            raise Dropped(f"over {MOST_IMAGES} images")
        in_prompt, in_column = self._stored(inline), self._stored(listed)
        return row, in_prompt, [] if in_column == in_prompt else in_column

    def _stored(self, values: Sequence[Any]) -> list[str]:
        data = self._data
        return [image_files.store(value, data.max_image_side, self._homes, data.fetch_images) for value in values]


def placed(messages: list[Message], inline: Sequence[str], listed: Sequence[str], first_own: int) -> list[Message]:
    """Place images in a prompt. Each turn gets its `images`: a file, and where in the text it stands.

    A column's images go where the prompt has places for them, and with none, at the start of the row's first turn.
    """
    places = sum(turn["content"].count(_PLACEHOLDER) for turn in messages[first_own:])
    if places not in (0, len(listed)):
        raise Dropped(MISMATCHED)
    if not (inline or listed):
        return messages
    waiting, result = iter(listed), messages[:first_own]
    for turn in messages[first_own:]:
        lead = _PLACEHOLDER * len(listed) if not places and len(result) == first_own else ""
        text, *rest = _PLACE.split(lead + turn["content"])
        images = []
        for mark, after in zip(rest[::2], rest[1::2], strict=True):
            images.append(
                {"file": next(waiting) if mark == _PLACEHOLDER else inline[_MARKS.index(mark)], "at": len(text)}
            )
            text += after
        result.append(turn | {"content": text} | ({"images": images} if images else {}))
    return result


def parsed_list(value: Any) -> list[Any]:
    """A cell's images. A CSV holds a list as its text."""
    if isinstance(value, np.ndarray) and value.ndim in (2, 3):
        return [value]
    value = plain(value)
    if isinstance(value, str) and re.fullmatch(r"(?s)\s*\[.*\]\s*", value):
        return [double or single for double, single in re.findall(r"\"([^\"]+)\"|'([^']+)'", value)]
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if not (isinstance(each, float | None) or (isinstance(each, str) and not each))]


def class_numbers(source: Any) -> Iterator[str]:
    """A warning for each column that holds an image's class, as an image folder's `label` does."""
    features = getattr(source, "features", None) or {}
    if any(type(feature).__name__ == "Image" for feature in features.values()):
        for name, feature in features.items():
            if names := getattr(feature, "names", None):
                yield f"The column {name!r} holds numbers, such as 0 for {names[0]!r}. For the names, use data.map."


def undecoded(source: Any) -> Any:
    """A Dataset that hands its images over as they are stored. It would stop at the first that it cannot decode."""
    if not (hasattr(source, "cast_column") and getattr(source, "features", None)):
        return source
    import datasets

    for name, feature in list(source.features.items()):
        if isinstance(feature, datasets.Image):
            source = source.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            source = source.cast_column(name, datasets.List(datasets.Image(decode=False)))
    return source


def _with_marks(turn: Any, inline: list[Any]) -> Any:
    content = plain(turn.get("content")) if isinstance(turn, dict) else None
    if not isinstance(content, list):
        return turn
    parts = []
    for part in content:
        if isinstance(part, dict) and "image" in str(part.get("type")):
            payload = next((part[key] for key in _PAYLOADS if part.get(key) is not None), None)
            mark = _PLACEHOLDER if payload is None else _MARKS[len(inline) % MOST_IMAGES]
            inline += [] if payload is None else [payload]
            part = {"type": "text", "text": mark}
        parts.append(part)
    return turn | {"content": parts}


def _folders_of(source: Any) -> list[Path]:
    if isinstance(source, str) and Path(source).is_dir():
        return [Path(source)]
    names = [source] if isinstance(source, str) else listed_files(source) or []
    return list(dict.fromkeys(Path(file).parent for name in names for file in matches(name)))
