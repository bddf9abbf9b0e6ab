"""Data warnings: signs that a source is not read as it was meant. They are guesses, so they are never errors."""

import re
from collections.abc import Iterator, Mapping

from jinja2 import TemplateError

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.columns import cell, column_names, first_of
from kit.data.mapping.questions import Question, Reader
from kit.data.mapping.tool_schemas import schemas_in, tools_column
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import ChatFormat

_CHAT_MARKUP = re.compile(r"<[|｜][^<>\s]{2,30}[|｜]>|\[/?INST\]|<start_of_turn>")

Asked = list[tuple[Row, Question]]


def data_warnings(
    recipe: Recipe, data: Data, chat: ChatFormat, reader: Reader, fillers: Mapping[str, str]
) -> Iterator[str]:
    """The warnings about a source's first rows. `fillers` holds the column behind each template placeholder."""
    asked = [(row, question) for row, question in reader.questions() if question.is_asked]
    yield from about_golds(reader)
    yield from _unfilled(data, reader, fillers)
    yield from _replies(data, reader, asked)
    yield from _about_tools(recipe, chat, reader, fillers, asked)
    if marks := [match[0] for _, question in asked if (match := _CHAT_MARKUP.search(question.text))]:
        yield (
            f"Prompts hold {marks[0]!r}, so a chat template seems to be on them already, and the model's goes on top. "
            "Give the plain text or the messages, with data.prompt or data.map."
        )


def about_golds(reader: Reader) -> Iterator[str]:
    if len(reader.readings) > 1:
        yield (
            f"The gold is read as {reader.reading}, but it could be {' or '.join(reader.readings[1:])}. "
            "Say which in data.gold_is."
        )


def _unfilled(data: Data, reader: Reader, fillers: Mapping[str, str]) -> Iterator[str]:
    wanted = prompt_template.names(data.template or "")
    for path in prompt_template.paths(data.template or ""):
        if path not in fillers and prompt_template.steps(path)[0] in wanted:
            yield (
                f"data.template has {{{path}}}, which is not filled in, so the model sees it as it is. "
                f"The data has: {', '.join(column_names(reader.sample)[:30])}."
            )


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
    if recipe.is_multi_turn and not recipe.agent and column and "tools" not in fillers:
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
