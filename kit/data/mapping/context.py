"""Context: the columns, such as a passage, that go into the prompt beside the question."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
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
    taken = [path.lower() for path in [*filter(None, columns), *columns_read(recipe, by_code_too=False)]]
    found = filter(None, (first_of([name], sample) for name in CONTEXT))
    return [
        name
        for name in found
        if not any(overlap(name.lower(), path) for path in taken)
        and all(_paragraphs(cell(row, name)) is not None for row in sample)
    ]


def context_of(row: Row, columns: Sequence[str], asked: str) -> dict[str, str]:
    """A row's context. A passage that the question holds is not repeated, and any other column gets its name."""
    parts = {}
    for name in columns:
        text = as_text(cell(row, name))
        part = titled(name, text)
        if text and part not in asked:
            parts[name] = part
    return parts


def titled(name: str, text: str) -> str:
    return text if name.lower() in CONTEXT else f"{name}: {text}"


def joined(asked: str, context: Mapping[str, str], may_be_cut: bool) -> str:
    """Passages, the question, and the other columns. The question leads where `data.shorten` may cut the end off."""
    first = [name for name in context if name.lower() in CONTEXT and not may_be_cut]
    return "\n\n".join([*map(context.__getitem__, first), asked, *(context[n] for n in context if n not in first)])


def gets_whole_rows(recipe: Recipe) -> bool:
    """Whether the user's own code makes the prompt, and may show any column."""
    parameters = inspect.signature(recipe.agent).parameters.values() if recipe.agent else []
    return recipe.environment is not None or any(each.kind is each.VAR_KEYWORD for each in parameters)


def columns_read(recipe: Recipe, by_code_too: bool = True) -> set[str]:
    """Names that may be columns which the rewards, the check, the warm start or the teacher read.

    A hint's function may read a passage that the student needs too, so its survey settles that.
    """
    names = {name for function in recipe.rewards.functions for name in columns_needed(function)}
    readers = [part for function in recipe.rewards.functions for part in parts_of(function)]
    others = [recipe.agent, recipe.data.good_reply, getattr(recipe.warm_start, "working", "")]
    if recipe.teacher and (by_code_too or isinstance(recipe.teacher.hint, str)):
        others.append(recipe.teacher.hint)
    return names | {name for reader in [*readers, *others] if reader for name in _names_in(reader)}


def _names_in(reader: Any) -> Iterator[str]:
    if isinstance(reader, str):
        yield from [reader, *prompt_template.names(reader)]
    elif isinstance(reader, Reward):
        for option in reader.options.values():
            yield from _names_in(option) if isinstance(option, str) else ()
    else:
        with contextlib.suppress(ValueError):  # operator.itemgetter has no signature
            yield from inspect.signature(reader).parameters
        code = getattr(reader, "__code__", None) or getattr(reader.__call__, "__code__", None)
        yield from (each for each in getattr(code, "co_consts", ()) if isinstance(each, str))  # as in row["context"]


def as_text(value: Any, gaps: Sequence[str] = ("\n\n", " ")) -> str:
    """A cell as text: a list's items are paragraphs, and an object's fields are lines."""
    value = plain(value)
    if isinstance(value, dict):
        fields = [plain(inner) for inner in value.values()]
        if all(isinstance(inner, list) for inner in fields) and len(set(map(len, fields))) == 1:
            # Datasets store a list of objects as an object of lists.
            return as_text([dict(zip(value, each, strict=True)) for each in zip(*fields, strict=True)], gaps)
        return "\n".join(f"{key}: {text}" for key, inner in value.items() if (text := as_text(inner, gaps[-1:])))
    if isinstance(value, list | tuple):
        texts = [text for inner in value if (text := as_text(inner, gaps[-1:]))]
        are_sentences = all(text[-1] in '.!?。"' for text in texts[:-1])
        return (gaps[0] if len(gaps) > 1 or are_sentences else " | ").join(texts)
    return "" if value is None or value != value else clean(str(value))


def _paragraphs(value: Any) -> list[str] | None:
    """A cell's texts. None if it holds anything else."""
    value = plain(value)
    parts = value if isinstance(value, list | tuple) else [] if value is None or value != value else [value]
    return list(filter(None, map(clean, parts))) if all(isinstance(part, str) for part in parts) else None
