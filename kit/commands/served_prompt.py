"""A served request's messages as training's prompt. Each user's turn is made as a row's is."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from kit.commands.trained_model import PROMPT, TrainedModel
from kit.core.episodes import Row
from kit.data.mapping.columns import cell, first_of
from kit.data.mapping.messages import has_media
from kit.data.mapping.prompts import PromptMaker, frame, observed
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.rendering.chat_format import Messages
from kit.rendering.tool_format import ToolFormat
from kit.rollouts.multi_turn import observation_in
from kit.support.errors import Dropped, UsageError

ONLY_TEXT = "Only text is served. Leave the image out."
_OBSERVATION = "observation"
_NO_QUESTION = "§none§"


@dataclass
class _Asked:
    source: Row
    row: Row
    after: Messages = field(default_factory=list)
    """The client's turns, up to its next row."""


def served_prompt(model: TrainedModel, turns: Messages, length: Callable[[Messages], int]) -> Messages:
    """The conversation as the model gets it. `length` counts one's tokens, for `data.shorten`."""
    opening: Messages = []
    rows: list[_Asked] = []
    for i, turn in enumerate(turns):
        try:
            if turn["role"] == "user" and (source := _source(model, turn["content"], bool(rows))) is not None:
                rows.append(_Asked(source, _row(model, source)))
            else:
                (rows[-1].after if rows and turn["role"] != "system" else opening).append(turn)
        except UsageError as error:
            raise UsageError(f"`messages.{i}`: {error}") from None
    if not rows:
        raise UsageError("There is no user's message. Give the model something to answer.")
    trained = model.info.recipe
    while True:
        prompt = _joined(model, opening, rows)
        if not trained.data.shorten or trained.environment:
            return prompt
        if (excess := length(prompt) - trained.grpo.max_prompt_tokens) <= 0:
            return prompt
        if shorter := _shortened(model, rows[0], excess):
            rows[0].row = shorter
        elif rows[1:]:
            del rows[0]  # as in `kit chat`, the oldest exchange makes room
        else:
            return prompt


def _source(model: TrainedModel, text: str, is_follow_up: bool) -> Row | None:
    """A message's row. None for a follow-up that lacks the template's columns, which is shown as it is."""
    trained, shape, names = model.info.recipe, model.shape, [PROMPT, *model.inputs]
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        given, fields = None, "|".join(map(re.escape, [*names, _OBSERVATION]))
        takes_a_row = model.inputs[1:] or (trained.environment and trained.data.template)
        if takes_a_row and re.match(rf'\s*(?=[{{"]).*?"(?:{fields})"\s*:', text, re.DOTALL | re.IGNORECASE):
            raise UsageError(f"The row is not valid JSON ({error}). Send one JSON object.") from None
    given = given if isinstance(given, dict) else {}
    if is_follow_up and model.inputs[1:] and not given:
        return None
    if not trained.environment:
        return model.source_of(text)
    data = trained.data
    is_reworded = data.map or data.shorten or model.inputs[1:] or shape.prompt in shape.fillers.values()
    if first_of(names, [given]) or (_OBSERVATION in given and (is_reworded or len(given) == 1)):
        return given
    # Unless training reworded the question, text is shown as `reset`'s was, even if it is JSON.
    return {PROMPT if is_reworded else _OBSERVATION: text}


def _row(model: TrainedModel, source: Row) -> Row:
    """The model's row. A game's ends with what its `reset` returned."""
    if any(map(has_media, source.values())):  # before any file is opened
        raise UsageError(ONLY_TEXT)
    if not model.info.recipe.environment or _OBSERVATION in model.inputs or _OBSERVATION not in source:
        return model.row(source)
    if (observation := observation_in(source[_OBSERVATION])) is None:
        raise UsageError(f"`{_OBSERVATION}` must be text, or messages of text that end with a user's.")
    column = model.inputs[0]
    if model.recipe.environment is None and not str(cell(source, column) or source.get(PROMPT) or "").strip():
        source = source | {column: _NO_QUESTION}  # without the game's code, `row` takes no empty question
    row, escaped = model.row(source), model.chat.as_text
    prompt = [turn | {"content": turn["content"].replace(_NO_QUESTION, "")} for turn in row[PROMPT]]
    if isinstance(observation, str):
        prompt = observed(prompt, escaped(observation))
    else:
        prompt = observed(prompt, [turn | {"content": escaped(turn["content"])} for turn in observation])
    if not prompt[-1]["content"].strip():
        raise UsageError("The prompt is empty. Give the model something to answer.")
    return row | {PROMPT: prompt}


def _joined(model: TrainedModel, opening: Messages, rows: list[_Asked]) -> Messages:
    """The rows' own turns, and the client's between them, behind one system prompt and one example."""
    turns, system, example = list(opening), "", model.recipe.data.example
    for asked in rows:
        own = list(asked.row[PROMPT])
        system = own.pop(0)["content"] if own[0]["role"] == "system" else ""
        if own[-1]["role"] == "assistant" and asked.after and asked.after[0]["role"] == "assistant":
            own.pop()  # the client's turn holds this prefill, or takes its place
        turns += [*own[len(example or ()) :], *asked.after]
    return frame(turns, system, example)


def _shortened(model: TrainedModel, asked: _Asked, excess: int) -> Row | None:
    """The row, cut as training cuts one, by this many more tokens. None if its question is not that long."""
    tools = asked.row.get(TOOL_SCHEMAS) or []
    limit = ToolFormat(model.chat).length(asked.row[PROMPT], tools) - excess
    recipe = model.recipe.replace({"grpo.max_prompt_tokens": max(limit, 1)})
    try:
        return PromptMaker(recipe, recipe.data, model.chat, model.shape, tools=tools)(model.mapped(asked.source))
    except Dropped:
        return None
