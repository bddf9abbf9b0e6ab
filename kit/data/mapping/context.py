"""Context: the columns, such as a passage, that go into the prompt beside the question."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.columns import CONTEXT, Columns, cell, first_of, overlap
from kit.data.mapping.messages import clean, plain
from kit.recipe import Data, Recipe
from kit.rewards.base import Reward
from kit.rewards.calling import columns_needed, parts_of
from kit.support.errors import UsageError


def context_columns(recipe: Recipe, data: Data, columns: Columns, sample: Sequence[Row]) -> list[str]:
    """The columns that `data.context` names; else those with a passage's name, which nothing else uses."""
    if data.context is not None:
        named = [first_of([name], sample) or name for name in data.context]
        if columns.answer and any(overlap(name, columns.answer) for name in named):
            raise UsageError(f"data.context puts the gold, {columns.answer!r}, in the prompt. Take it out.")
        return named
    if data.template or not columns.prompt or gets_whole_rows(recipe):
        return []
    taken = [path.lower() for path in [*filter(None, columns), *columns_read(recipe)]]
    found = filter(None, (first_of([name], sample) for name in CONTEXT))
    return [
        name
        for name in found
        if not any(overlap(name.lower(), path) for path in taken)
        and all(_paragraphs(cell(row, name)) is not None for row in sample)
    ]


def context_of(row: Row, columns: Sequence[str], asked: str) -> list[str]:
    """A row's context. A passage that the question holds is not repeated, and any other column gets its name."""
    parts = []
    for name in columns:
        value = plain(cell(row, name))
        paragraphs = _paragraphs(value)
        text = clean(str(value)) if paragraphs is None else "\n\n".join(paragraphs)
        part = titled(name, text)
        if text and part not in asked:
            parts.append(part)
    return parts


def titled(name: str, text: str) -> str:
    return text if name.lower() in CONTEXT else f"{name}: {text}"


def joined(asked: str, context: Sequence[str], may_be_cut: bool) -> str:
    """The question after its context; before it, where `data.shorten` may cut the end off."""
    return "\n\n".join([asked, *context] if may_be_cut else [*context, asked])


def gets_whole_rows(recipe: Recipe) -> bool:
    """Whether the user's own code makes the prompt, and may show any column."""
    return recipe.environment is not None


def columns_read(recipe: Recipe) -> set[str]:
    """Names that may be columns which the rewards, the check or the warm start read."""
    names = {name for function in recipe.rewards.functions for name in columns_needed(function)}
    readers = [part for function in recipe.rewards.functions for part in parts_of(function)]
    others = [recipe.data.good_reply, getattr(recipe.warm_start, "working", "")]
    return names | {name for reader in [*readers, *others] if reader for name in _names_in(reader)}


def _names_in(reader: Any) -> Iterator[str]:
    if isinstance(reader, str):
        yield from [reader, *prompt_template.names(reader)]
    elif isinstance(reader, Reward):
        for option in reader.options.values():
            yield from _names_in(option) if isinstance(option, str) else ()
    else:
        yield from inspect.signature(reader).parameters
        code = getattr(reader, "__code__", None) or getattr(reader.__call__, "__code__", None)
        yield from (each for each in getattr(code, "co_consts", ()) if isinstance(each, str))  # as in row["context"]


def _paragraphs(value: Any) -> list[str] | None:
    """A cell's texts. None if it holds anything else."""
    value = plain(value)
    parts = value if isinstance(value, list | tuple) else [] if value is None or value != value else [value]
    return list(filter(None, map(clean, parts))) if all(isinstance(part, str) for part in parts) else None
