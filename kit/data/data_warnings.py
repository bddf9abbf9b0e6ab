"""Data warnings: signs that a source is not read as it was meant. They are guesses, so they are never errors."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jinja2 import TemplateError

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.choices import choice_columns
from kit.data.mapping.columns import cell, column_names, first_of
from kit.data.mapping.messages import plain
from kit.data.mapping.questions import Question, Reader
from kit.data.mapping.tool_schemas import COLUMN_NAMES, schemas_in, tools_column
from kit.data.readers.textfile import Warn
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import Reward
from kit.rewards.calling import columns_needed, parts_of
from kit.support.errors import Dropped

_OF_THE_QUESTION = {
    "context", "contexts", "passage", "passages", "paragraph", "paragraphs", "story", "article", "document",
    "documents", "text", "body", "background", "table", "schema", "premise", "hypothesis", "input", "instruction",
    "question", "choices", "options", "endings", "tools", "functions", "system", "history", "evidence", "dialogue",
    "scenario",
}  # fmt: skip
_NOT_OF_THE_QUESTION = re.compile(
    "answer|solution|reason|rational|expla|think|thought|response|reply|output|completion|generat|chosen|rejected|"
    "target|gold|summary|highlight|reference|correct|label|feedback|critique|rubric|test|comment|note|"
    r"license|meta|concept|working|\b(?:cot|exp|code|id|url|type|name|len|length|count|tokens)\b"
)
_IMAGES = {"image", "images", "img", "audio", "video"}
_CHAT_MARKUP = re.compile(r"<[|｜][^<>\s]{2,30}[|｜]>|\[/?INST\]|<start_of_turn>")

Asked = list[tuple[Row, Question]]


def data_warnings(
    recipe: Recipe, data: Data, chat: ChatFormat, reader: Reader, fillers: Mapping[str, str]
) -> Iterator[str]:
    """The warnings about a source's first rows. `fillers` holds the column behind each template placeholder."""
    asked = [(row, question) for row, question in reader.questions() if question.is_asked]
    yield from about_golds(reader)
    yield from _unfilled(data, reader, fillers)
    yield from _unshown(recipe, reader, fillers, asked, column_names(reader.sample))
    yield from _replies(data, reader, asked)
    yield from _about_tools(recipe, chat, reader, fillers, asked)
    if marks := [match[0] for _, question in asked if (match := _CHAT_MARKUP.search(question.text))]:
        yield (
            f"Prompts hold {marks[0]!r}, so a chat template seems to be on them already, and the model's goes on top. "
            "Give the plain text or the messages, with data.prompt or data.map."
        )


def watched(
    recipe: Recipe, reader: Reader, fillers: Mapping[str, str], rows: Iterable[Row], warn: Warn
) -> Iterator[Row]:
    """Pass on the rows after the sample, and warn of a column that was empty or absent there, by its first value."""
    judged = {name for row in reader.sample for name, value in row.items() if any(_strings(value))}
    for row in rows:
        if new := [name for name, value in row.items() if name not in judged and any(_strings(value))]:
            judged.update(new)
            if recipe.data.answer is None and not reader.columns.answer and "answer" in map(str.lower, new):
                warn(f"A gold column begins after the first {len(reader.sample)} rows, unread. Move such a row up.")
            with contextlib.suppress(Dropped):
                for warning in _unshown(recipe, reader, fillers, [(row, reader.question(row))], new):
                    warn(warning)
        yield row


def about_golds(reader: Reader) -> Iterator[str]:
    if len(reader.readings) > 1:
        yield (
            f"The gold is read as {reader.reading}, but it could be {' or '.join(reader.readings[1:])}. "
            "Check the letters with `kit data`, or make each gold a letter with data.map."
        )


def _unfilled(data: Data, reader: Reader, fillers: Mapping[str, str]) -> Iterator[str]:
    wanted = prompt_template.names(data.template or "")
    for path in prompt_template.paths(data.template or ""):
        if path not in fillers and prompt_template.steps(path)[0] in wanted:
            yield (
                f"data.template has {{{path}}}, which is not filled in, so the model sees it as it is. "
                f"The data has: {', '.join(column_names(reader.sample)[:30])}."
            )


def _unshown(
    recipe: Recipe, reader: Reader, fillers: Mapping[str, str], asked: Asked, present: list[str]
) -> Iterator[str]:
    if recipe.environment is not None:
        return  # its reset gets every column, and may show any
    paths = [*filter(None, reader.columns), *fillers.values(), *(COLUMN_NAMES if recipe.tools else ())]
    used = {*paths, *(prompt_template.steps(path)[0] for path in paths), *_read_by_rewards(recipe)}
    choices = choice_columns([row for row, _ in asked], present)
    if reader.reading:
        used.update(reader.choice_columns)
    of_the_question = _OF_THE_QUESTION | ({"code"} if reader.columns.answer else set())  # or it is the solution
    unused = [name for name in present if name.lower() not in {each.lower() for each in used}]
    lost = []
    for name in unused:
        texts = [text for row, question in asked if (text := _missing_text(cell(row, name), question))]
        words = re.sub(r"[\W\d_]+", " ", name.lower())
        is_named_so = name.lower() in of_the_question or name in choices
        if not texts or (not is_named_so and _NOT_OF_THE_QUESTION.search(words)):
            continue
        is_prose = 2 * sum(map(_is_prose, texts)) > len(asked)
        is_text = any(isinstance(cell(row, name), str) for row, _ in asked)
        if _IMAGES & set(words.split()):
            yield (
                f"The column {name!r} seems to hold images or other media, which the model is not shown. "
                "Images need a vision model, and a column that data.image names; data.map can list several in one."
            )
        elif is_named_so or of_the_question & set(words.split()) or (is_text and is_prose):
            lost.append(name)
    if lost:
        suggestion = "".join(f"{{{name}}}\\n\\n" for name in lost) + "{prompt}"
        yield (
            f"The model never sees the column {' or '.join(map(repr, lost))}, which looks like part of the question. "
            f'To show it, name it in data.template, as in "{suggestion}".'
        )


def _missing_text(value: Any, question: Question) -> str:
    """A cell's text, unless the prompt has it, or it is another copy of the prompt."""
    pieces = [_squeezed(piece) for piece in _strings(value)]
    shown = _squeezed(" ".join(turn["content"] for turn in question.turns))
    opening = _squeezed(question.text.partition("\n\n")[0])
    is_copy = len(opening.split()) > 2 and any(opening in piece for piece in pieces)
    return "" if is_copy else " ".join(piece for piece in pieces if piece not in shown and piece != "<noinput>")


def _is_prose(text: str) -> bool:
    return len(text.split()) >= 8 or (len(text) >= 30 and not text.isascii())  # Chinese has no spaces


def _strings(value: Any) -> Iterator[str]:
    value = plain(value)
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif value is not None and not isinstance(value, int | float):
        yield value if isinstance(value, str) else type(value).__name__


def _squeezed(text: str) -> str:
    return " ".join(text.casefold().split())


def _read_by_rewards(recipe: Recipe) -> Iterator[str]:
    for function in recipe.rewards.functions:
        yield from columns_needed(function)
        for part in parts_of(function):
            if isinstance(part, Reward):
                yield from (option for option in part.options.values() if isinstance(option, str))
            else:
                yield from inspect.signature(part).parameters
                constants = getattr(getattr(part, "__code__", None), "co_consts", ())  # as in kwargs["context"]
                yield from (constant for constant in constants if isinstance(constant, str))


def _replies(data: Data, reader: Reader, asked: Asked) -> Iterator[str]:
    prompt, answer = reader.columns
    replied = [(row, question.reply) for row, question in asked if question.reply]
    if replied and prompt.lower() == "prompt" and not data.continue_reply:
        yield (
            f"The column {prompt!r} ends in an assistant turn, which is taken off, since it may be the solution. "
            "If it is the start of a reply, set data.continue_reply=true."
        )
    is_guessed = answer and data.answer is None and answer == first_of(["label"], reader.sample)
    if is_guessed and any(str(cell(row, answer)).strip() != reply for row, reply in replied):
        yield (
            f"The gold is taken from the column {answer!r}, though each chat ends in a reply. If that is right, "
            f'set data.answer="{answer}". To make the reply the gold, take the column out with data.map.'
        )


def _about_tools(
    recipe: Recipe, chat: ChatFormat, reader: Reader, fillers: Mapping[str, str], asked: Asked
) -> Iterator[str]:
    column = tools_column(reader.sample)
    if recipe.is_multi_turn and column and "tools" not in fillers:
        yield f"The model is shown the recipe's own tools, and not those in the column {column!r}."
    elif "tools" in fillers and asked:
        row, question = asked[0]
        names = [schema["function"]["name"] for schema in schemas_in(cell(row, column)) or []]
        system = "".join(turn["content"] for turn in question.turns if turn["role"] == "system")
        if names and all(name in system for name in names):
            yield f"The system prompt seems to list the tools already. If so, take {column!r} out with data.map."
    elif not recipe.is_multi_turn:
        yield from _lost_calls(chat, asked)


def _lost_calls(chat: ChatFormat, asked: Asked) -> Iterator[str]:
    for _, question in asked:
        if any("tool_calls" in turn for turn in question.turns):
            bare = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in question.turns]
            try:
                if chat.render(bare) == chat.render(question.turns):
                    yield "The chat template leaves out the prompts' tool calls. Set model.chat_template to another."
            except TemplateError:
                pass  # such rows are dropped, and counted
            return
