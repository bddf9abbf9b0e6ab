"""Worked examples that are whole conversations, with tool calls or a game's turns."""

import itertools
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from kit.core.episodes import Episode, Message, Row
from kit.data.mapping.columns import cell, expected_names, first_of, optional_columns
from kit.data.mapping.messages import RESPONSE, has_media, parsed, turns_of
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.readers import sources
from kit.recipe import Data
from kit.rendering import plain_tools
from kit.rendering.chat_format import Messages
from kit.rendering.tool_format import ToolFormat
from kit.support.errors import Dropped

REPLY, TURNS = "worked_reply", "worked_turns"
_ROWS_TO_LOOK_AT = 20


def as_conversations(data: Data, working: str) -> Data | None:
    """Split each row of the data into a prompt and its TURNS; None if its worked replies are plain text.

    The turns are in the column `working`. With no such column, they are the prompt's own, from the first reply on.
    """
    rows = sources.read(data, expected_names(data), lambda _: None)
    sample = list(itertools.islice(rows, _ROWS_TO_LOOK_AT))
    if not sample:
        return None
    prompt = data.prompt or optional_columns(data, sample).prompt
    column = first_of([working], sample) or prompt
    if not any(_from_the_first_reply(cell(row, column)) for row in sample):
        return None

    def split(row: Row) -> Row:
        asked = cell(row, prompt or column)
        turns = {TURNS: _from_the_first_reply(cell(row, column))}
        is_whole = column == prompt or not prompt
        if is_whole and turns[TURNS]:  # its own turns, which may hold images
            count = len(before_the_first_reply(_turns(asked)))
            asked, later = parsed(asked)[:count], parsed(asked)[count:]
            turns = {TURNS: []} if has_media(later) else turns
        return row | turns | {"prompt": asked}

    return data.replace(map=_after(data.map, split), prompt="prompt", answer=False)


def before_the_first_reply(turns: Messages) -> Messages:
    return list(itertools.takewhile(lambda turn: turn["role"] != "assistant", turns))


def episode_of(row: Row, tool_format: ToolFormat) -> Episode:
    """Tokenise a worked conversation: what a model would have been given, and would have written."""
    tools = row.get(TOOL_SCHEMAS)
    episode, called = tool_format.begin(row["prompt"], tools), []
    for is_own, run in itertools.groupby(row[TURNS], lambda turn: turn["role"] == "assistant"):
        turns = list(run)
        if is_own:
            turn = _joined(turns)
            called = [call["function"]["name"] for call in turn.get("tool_calls", [])]
            if called and not tools:
                raise Dropped("it calls a tool, and neither the recipe nor a `tools` column has any")
            try:
                ids = tool_format.write(turn, tools)
            except TemplateError as error:
                raise Dropped(f"chat template refuses it: {error}") from None
            episode = episode.with_model_turn(ids, [0.0] * len(ids), turn)
        else:
            results = [turn for turn in turns if turn["role"] == "tool"]
            if results and (len(results) != len(called) or len(results) != len(turns)):
                raise Dropped("its tools' results do not match its calls")
            replies = [turn | {"name": name} for turn, name in zip(results, called, strict=False)] or [_joined(turns)]
            episode = episode.with_environment_turn(
                tool_format.between(episode.completion_ids[-1], replies, tools), *replies
            )
    return episode.ended("finished")


def _joined(turns: Messages) -> dict[str, Any]:
    """Join consecutive turns into one. ShareGPT gives each call a turn of its own."""
    content = "\n\n".join(turn["content"] for turn in turns if turn["content"])
    calls = [call for turn in turns for call in turn.get("tool_calls", [])]
    role = "assistant" if turns[0]["role"] == "assistant" else "user"
    return {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


def _turns(value: Any) -> Messages:
    try:
        return turns_of(value)
    except Dropped:
        return []


def _from_the_first_reply(value: Any) -> Messages:
    """A conversation's turns from the first assistant turn to the last."""
    turns = [each for turn in _turns(value) for each in _without_tags(turn)]
    own = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
    return turns[own[0] : own[-1] + 1] if own else []


def _without_tags(turn: Message) -> Messages:
    """Parse the tool calls and results that Hermes's datasets hold as text. The model's format may be another."""
    if turn["role"] == "tool" and (results := RESPONSE.findall(turn["content"])):
        return [turn | {"content": result} for result in results]
    if turn["role"] == "assistant" and plain_tools.OPENING in turn["content"]:
        read = plain_tools.parse(turn["content"])
        if isinstance(read, dict) and read["tool_calls"] and all(map(_is_whole, read["tool_calls"])):
            return [read]
    return [turn]


def _is_whole(call: dict[str, Any]) -> bool:
    return isinstance(call["function"], dict) and call["function"].keys() >= {"name", "arguments"}


def _after(first: Callable[[Row], Any] | None, then: Callable[[Row], Row]) -> Callable[[Row], Any]:
    def both(row: Row) -> Any:
        mapped = first(row) if first else row
        return then(mapped) if isinstance(mapped, dict) else mapped

    return both
