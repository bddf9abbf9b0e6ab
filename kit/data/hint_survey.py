"""Trying a hint on the training rows: the room that it needs, and that the student does not see it."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kit.core.episodes import Row
from kit.data.hints import Hints
from kit.data.mapping.columns import first_of
from kit.data.mapping.context import as_text
from kit.data.mapping.prompts import normalised
from kit.data.mapping.questions import SYSTEM_COLUMNS
from kit.data.splits import Prompts
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.support.errors import UsageError, did_you_mean
from kit.support.text import quoted

_ROWS, _EPISODES, _CLOSELY = 10_000, 64, 32


class Survey(NamedTuple):
    room: int
    """In tokens."""
    digest: str
    """Of the hints. Empty if they differ from call to call."""
    warnings: list[str]


def survey(recipe: Recipe, chat: ChatFormat, prompts: Prompts) -> Survey | None:
    """None for a recipe with no hint."""
    if not ((teacher := recipe.teacher) and teacher.hint):
        return None
    rows, hints = prompts.first(_EPISODES if recipe.environment else _ROWS), Hints(teacher, chat)
    if isinstance(teacher.hint, str) and not first_of([teacher.hint], rows):
        raise UsageError(
            f"teacher.hint names the column {quoted(teacher.hint, 60)}, which the rows lack. "
            f"{did_you_mean(teacher.hint, rows[0])} For the same text on every row, write hint=lambda row: TEXT."
        )
    if not (hinted := [(row, text) for row in rows if (text := hints.text_of(row))]):
        raise UsageError(f"teacher.hint is empty on all of {len(rows):,} training rows. Name a column that has text.")
    is_steady = all(hints.text_of(row) == text for row, text in hinted[:_CLOSELY])
    _require_hidden(hinted[:_CLOSELY])
    if is_steady and callable(teacher.hint):
        _require_one_reading(hints, hinted[:_CLOSELY], () if recipe.data.context else prompts.context)
    if chat.backend and not (recipe.agent or recipe.environment):  # whose prompts come later
        hints.insertion([0], ToolFormat(chat).encode(rows[0]["prompt"], None))

    needs = [hints.length_of(text) for _, text in hinted]
    room = max(needs) if teacher.hint_tokens == "auto" else teacher.hint_tokens
    if min(needs) > room:
        raise UsageError(f"No hint fits teacher.hint_tokens={room}: they take up to {max(needs):,}. Set it to auto.")
    digest = hashlib.sha256()
    for (_, text), need in zip(hinted, needs, strict=True):
        digest.update(text.encode(errors="replace") * (need <= room) + b"\0")
    counts = {"no hint": len(rows) - len(needs), "a hint over teacher.hint_tokens": sum(n > room for n in needs)}
    fate = "so the teacher reads them without" if teacher.model else "so the teacher does not grade them"
    warnings = [f"{count:,} of {len(rows):,} rows have {what}, {fate}." for what, count in counts.items() if count]
    return Survey(room, digest.hexdigest() * is_steady, warnings)


def _is_shown(text: str, row: Row) -> bool:
    return any(normalised(text) in normalised(turn["content"] or "") for turn in row["prompt"])


def _require_hidden(hinted: Sequence[tuple[Row, str]]) -> None:
    """A gold may well stand in the prompt, among the labels or in a passage: the hint then says which it is."""
    if all(_is_shown(text, row) for row, text in hinted) and any(as_text(r.get("answer")) != t for r, t in hinted):
        raise UsageError(
            f"The student would see the hint: its prompts hold it, as in {quoted(hinted[0][1], 60)}. Take its column "
            "out of data.template or data.context (data.context=[] shows none), or rename it with data.map. To point "
            "at a part of the prompt, give a function that adds words of its own."
        )


def _require_one_reading(hints: Hints, hinted: Sequence[tuple[Row, str]], context: Sequence[str]) -> None:
    """Stop where a function reads a column that the student gets by its name alone."""
    for name in _read_by(hints, hinted, context):
        raise UsageError(
            f"teacher.hint reads the column {name!r}, which the student would be shown too. Set data.context=[] to "
            f"keep it from the student, or data.context=[{name!r}] to show it."
        )
    rows = [row for row, _ in hinted]
    names = [*SYSTEM_COLUMNS, *["input"] * bool(first_of(["instruction"], rows))]
    found = filter(None, (first_of([each], rows) for each in names))
    shown = [name for name in found if all(_is_shown(as_text(row.get(name)), row) for row in rows)]
    for name in _read_by(hints, hinted, shown):
        raise UsageError(f"teacher.hint reads the column {name!r}, which is in the prompt. Rename it with data.map.")


def _read_by(hints: Hints, hinted: Sequence[tuple[Row, str]], columns: Sequence[str]) -> Iterator[str]:
    """The columns without whose text a hint comes out otherwise."""
    for name in columns:
        try:
            is_read = any(hints.text_of(row | {name: ""}) != text for row, text in hinted)
        except UsageError:
            is_read = True
        if is_read:
            yield name
