"""From one row of a source to the messages that the model sees and the gold that it does not."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from kit.core.episodes import Row
from kit.data import textfile
from kit.data.chat import ChatFormat, Messages
from kit.data.columns import TOKEN_COLUMNS, find_columns, named
from kit.recipe import Data, Recipe
from kit.rewards.answers import final_gold
from kit.rewards.calling import built_ins
from kit.rewards.reward import content_of
from kit.support.errors import UsageError

_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
}  # fmt: skip
_PLACEHOLDER = re.compile(r"\{(\w[\w ]*)\}")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)")


class Dropped(Exception):
    """A row that cannot be used, and the reason under which it is counted."""


def system_prompt(recipe: Recipe) -> str:
    system = recipe.data.system
    if system is None:
        return recipe.rewards.layout.system_prompt if recipe.rewards.layout else ""
    if isinstance(system, str) and not re.fullmatch(r"\S+\.(?:txt|md)", system):
        return system
    if not Path(system).is_file():
        raise UsageError(f"data.system names the file {Path(system).resolve()}, which does not exist.")
    return "".join(textfile.lines(Path(system), None, lambda _: None)).strip()


def frame(turns: Messages, system: str, example: Sequence[str] | None) -> Messages:
    """The turns behind one system message, which joins theirs with ours, and the example."""
    instructions = [turn["content"] for turn in turns if turn["role"] == "system"]
    joined = "\n\n".join(dict.fromkeys(filter(None, [*instructions, system])))
    shown = zip(("user", "assistant"), example or (), strict=False)
    return [
        *([{"role": "system", "content": joined}] if joined else []),
        *({"role": role, "content": content} for role, content in shown),
        *(turn for turn in turns if turn["role"] != "system"),
    ]


def identity(messages: Messages) -> str:
    """What makes two prompts the same, whatever their case, spacing or system prompt."""
    text = " ".join(turn["content"] for turn in messages if turn["role"] != "system")
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class PromptMaker:
    def __init__(self, recipe: Recipe, data: Data, chat: ChatFormat, present: Sequence[str]) -> None:
        self._data = data
        self._chat = chat
        self._limit = recipe.grpo.max_prompt_tokens
        self._system = system_prompt(recipe)
        self._example = recipe.data.example
        self._columns = find_columns(data, present)
        needs = {reward.gold for reward in built_ins(recipe.rewards.functions)}
        self._needs_final, self._needs_gold = "final" in needs, bool(needs - {None})
        self._fillers = self._template_columns(present)
        self.shortened = 0

    def __call__(self, source: Row) -> Row:
        """The row to train on: `prompt`, `answer` if there is a gold, and the source's other columns."""
        turns = turns_of(_cell(source, self._columns.prompt))
        reply = None
        while turns and turns[-1]["role"] == "assistant":  # the reply is never part of the prompt
            reply = turns.pop()["content"]
        if not turns or turns[-1]["role"] != "user" or not turns[-1]["content"]:
            raise Dropped("empty prompt")
        row = {name: value for name, value in source.items() if name not in TOKEN_COLUMNS and name != "answer"}
        gold = _cell(source, self._columns.answer) if self._columns.answer else reply
        if self._data.answer is not False and (self._columns.answer or reply is not None):
            row["answer"] = self._usable(gold)
            if row["answer"] != gold and self._columns.answer == "answer":
                row.setdefault("solution", gold)
        elif self._needs_gold and not isinstance(_cell(source, self._columns.prompt), str):
            raise Dropped("no gold")
        return row | {"prompt": self._fitted(turns, source)}

    def _usable(self, gold: Any) -> Any:
        if isinstance(gold, str):
            gold = _clean(gold)
        is_blank = gold is None or gold != gold or gold in ("", []) or _SPREADSHEET_ERROR.fullmatch(str(gold))
        if is_blank and self._needs_gold:
            raise Dropped("no gold")
        if not self._needs_final:
            return gold
        final = final_gold(gold)
        if final is None:
            raise Dropped("gold has no final answer")
        return final if isinstance(gold, str) else gold

    def _fitted(self, turns: Messages, source: Row) -> Messages:
        question = whole = turns[-1]["content"]
        while question:
            last = {"role": "user", "content": self._fill(question, source)}
            messages = frame([*turns[:-1], last], self._system, self._example)
            try:
                excess = self._chat.count([self._chat.render(messages)])[0] - self._limit
            except TemplateError as error:
                raise Dropped(f"chat template refuses it: {error}") from None
            if excess <= 0:
                self.shortened += question != whole
                return messages
            question = self._chat.cut(question, excess).rstrip() if self._data.shorten else ""
        raise Dropped("prompt too long")

    def _fill(self, question: str, source: Row) -> str:
        def value(match: re.Match[str]) -> str:
            column = self._fillers.get(match[1])
            if column is None:
                return match[0]  # braces that name no column, as in \boxed{N}, are text
            cell = question if column == self._columns.prompt else source.get(column)
            return "" if cell is None else str(cell)

        return _PLACEHOLDER.sub(value, self._data.template) if self._data.template else question

    def _template_columns(self, present: Sequence[str]) -> dict[str, str]:
        template = self._data.template
        if not template:
            return {}
        known = {name.lower() for name in present}
        fillers = {
            name: self._columns.prompt if name == "prompt" else named(name, present, "data.template")
            for name in _PLACEHOLDER.findall(template)
            if name == "prompt" or name.lower() in known
        }
        if self._columns.answer in fillers.values():
            raise UsageError(f"data.template puts the gold, {self._columns.answer!r}, in the prompt. Take it out.")
        if self._columns.prompt not in fillers.values():
            raise UsageError("data.template must hold {prompt}, where each row's prompt goes.")
        return fillers


def _cell(row: Row, column: str) -> Any:
    if column in row:
        return row[column]
    return next((value for name, value in row.items() if name.lower() == column.lower()), None)


def _clean(text: str) -> str:
    return text.replace("\r\n", "\n").encode(errors="replace").decode().strip()


def turns_of(cell: Any) -> Messages:
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{\s*[\"'](?:role|from|content|value)[\"']", cell):
        try:
            cell = json.loads(cell)  # a chat in a CSV cell; read as text, it would show the model its reply
        except (ValueError, RecursionError):
            raise Dropped("messages that are not valid JSON") from None
    if cell is None or cell != cell:
        return []
    if isinstance(cell, str | int | float):
        return [{"role": "user", "content": _clean(str(cell))}]
    try:
        return [
            {
                "role": _ROLES[(turn.get("role") or turn["from"]).lower()],
                "content": _clean(content_of({"content": turn.get("content") or turn.get("value")})),
            }
            for turn in cell
        ]
    except (AttributeError, KeyError, TypeError):
        raise Dropped("prompt is neither text nor a chat of system, user and assistant turns") from None
