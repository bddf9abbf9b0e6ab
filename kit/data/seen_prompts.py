"""Seen prompts: those that an earlier run trained on, whatever their template, system prompt or example."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kit.core.episodes import Observation, Row
from kit.data.conversations import before_the_first_reply
from kit.data.keys import ADDED_COLUMNS, hash_of
from kit.data.mapping import prompt_template
from kit.data.mapping.choices import INSTRUCTION
from kit.data.mapping.columns import cell, find_columns
from kit.data.mapping.prompts import identity, normalised, observed, own_system, system_prompt
from kit.data.mapping.questions import Question
from kit.data.same_question import question_in
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import Messages
from kit.support.errors import UsageError
from kit.support.strict_json import to_json

_SYSTEM, _WHOLE_ROW = "(system)", "(row)"  # compared as if they were columns
_HIDDEN = (_WHOLE_ROW, "seed")  # an environment may make its task from these
_GAP = "\0"


class PromptSignature(NamedTuple):
    """Hashes that identify a prompt. A row matches if its text is the same, and no column that both have differs."""

    said: str
    """A hash."""
    columns: dict[str, str]
    """Hashes, by name."""


@dataclass(frozen=True)
class RecipePromptFormat:
    """A recipe's prompt format: the system prompt, example and template around each row's own words."""

    system: str
    example: Sequence[str] | None
    template: str | None
    prompt_column: str | None
    has_environment: bool

    @classmethod
    def of(cls, recipe: Recipe) -> "RecipePromptFormat":
        data = recipe.data
        return cls(system_prompt(recipe), data.example, data.template, data.prompt, recipe.environment is not None)

    @functools.cached_property
    def finder(self) -> Data:
        """Data settings that find a prompt's source column. One called `prompt` now holds the messages."""
        return Data([], answer=False, prompt=None if self.prompt_column == "prompt" else self.prompt_column)


class SeenPrompts:
    def __init__(self, signatures: Iterable[PromptSignature]) -> None:
        self.signatures = list({to_json(signature): signature for signature in signatures}.values())
        self._by_names: defaultdict[tuple[str, ...], list[PromptSignature]] = defaultdict(list)
        for signature in self.signatures:
            self._by_names[tuple(signature.columns)].append(signature)
        self._indexes: dict[tuple[tuple[str, ...], ...], set[tuple[str, ...]]] = {}

    def include(self, row: Row, prompt_format: RecipePromptFormat, observation: Observation | None = None) -> bool:
        """Whether a row's prompt was seen; given `reset`'s `observation`, its task, whatever its seed or columns."""
        turns, columns = _own_turns(row, prompt_format), _hashed_columns(row, prompt_format)
        if observation is not None:
            columns = {name: value for name, value in columns.items() if name not in _HIDDEN}
        # A warm start's conversation is recorded up to its first reply.
        forms = [turns, _untemplated(turns, row, prompt_format), _as_in_source(turns, row, prompt_format)]
        shown = [observed(form, observation or "") for form in [*forms, before_the_first_reply(turns)] if form]
        # A parent/trained_on.jsonl may hold either hash.
        hashes = {hash_of(text).hex() for form in shown for text in (identity(form), question_in(form, row))}
        for names in self._by_names:
            shared = tuple(name for name in names if name in columns)
            values, index = [columns[name] for name in shared], self._index(names, shared)
            if any((each, *values) in index for each in hashes):
                return True
        return False

    def _index(self, names: tuple[str, ...], shared: tuple[str, ...]) -> set[tuple[str, ...]]:
        if (names, shared) not in self._indexes:
            signatures = self._by_names[names]
            self._indexes[names, shared] = {
                (signature.said, *(signature.columns[name] for name in shared)) for signature in signatures
            }
        return self._indexes[names, shared]


def signatures_of(
    row: Row, prompt_format: RecipePromptFormat, observation: Observation = ""
) -> Iterator[PromptSignature]:
    """A prompt's signatures. The less text one holds, the more columns must agree, or "Summarise." would be any row."""
    turns, columns = _own_turns(row, prompt_format), _hashed_columns(row, prompt_format)
    always = {_SYSTEM, *(_HIDDEN if prompt_format.has_environment else ())}
    shown = {name.lower() for name in prompt_template.names(prompt_format.template or "")}
    shown -= {_prompt_column(row, prompt_format).lower()}
    for form, names in (
        (turns, always),
        (_untemplated(turns, row, prompt_format), always | shown),
        (_as_in_source(turns, row, prompt_format), always | (columns.keys() - {_WHOLE_ROW})),
    ):
        if form:
            agreeing = {name: columns[name] for name in sorted(names) if name in columns}
            for asked in [form, observed(form, observation)] if observation else [form]:
                yield PromptSignature(hash_of(question_in(asked, row)).hex(), agreeing)


def _own_turns(row: Row, prompt_format: RecipePromptFormat) -> Messages:
    """A row's turns, without the system prompt, the example, and a reply that the data began."""
    turns = [turn for turn in row["prompt"] if turn["role"] != "system"][len(prompt_format.example or ()) :]
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns


def _untemplated(turns: Messages, row: Row, prompt_format: RecipePromptFormat) -> Messages | None:
    if not (text := prompt_format.template):
        return None
    has_prompt = "prompt" in prompt_template.paths(text)
    gaps = {"prompt": _GAP} if has_prompt else {_prompt_column(row, prompt_format): _GAP}
    filled = prompt_template.fill(text, row | gaps).replace("<image>", "")
    before, *after = map(normalised, filled.split(_GAP))
    asked = normalised(Question(turns).text)
    if not after:  # an image or an environment is the task
        return Question(turns).worded("")
    if not (asked.startswith(before) and asked.endswith(after[-1])):
        return None
    own = asked.removeprefix(before).removesuffix(after[-1])
    return Question(turns).worded(own[: (len(own) - len("".join(after[:-1]))) // len(after)] if after[:-1] else own)


def _as_in_source(turns: Messages, row: Row, prompt_format: RecipePromptFormat) -> Messages | None:
    """A prompt before it was shortened, or had its choices, its input or the words of `data.map` added."""
    asked = Question(_untemplated(turns, row, prompt_format) or turns).text
    source = cell(row, _prompt_column(row, prompt_format))
    if isinstance(source, str) and (normalised(source) in normalised(asked) or normalised(asked) in normalised(source)):
        return Question(turns).worded(source)
    if asked.endswith(INSTRUCTION):
        return Question(turns).worded(asked.rpartition("\n\nA. ")[0])
    return None


def _prompt_column(row: Row, prompt_format: RecipePromptFormat) -> str:
    """The name of the prompt's source column; empty if the row no longer has it."""
    columns = {name: value for name, value in row.items() if name not in ADDED_COLUMNS}
    with contextlib.suppress(UsageError):
        return find_columns(prompt_format.finder, list(columns), [columns]).prompt
    return ""


def _hashed_columns(row: Row, prompt_format: RecipePromptFormat) -> dict[str, str]:
    values: dict[str, Any] = {name.lower(): value for name, value in row.items() if name not in ADDED_COLUMNS}
    texts = {name: text for name, value in sorted(values.items()) if (text := to_json(value)) != "null"}
    # An environment may make its task from any column. Otherwise the rewards decide what the gold looks like.
    whole = to_json({name: text for name, text in texts.items() if name != "seed"})
    texts = {name: text for name, text in texts.items() if name not in ("answer", "solution")}
    texts |= {_WHOLE_ROW: whole, _SYSTEM: own_system(row["prompt"], prompt_format.system)}
    return {name: hash_of(text).hex() for name, text in texts.items() if text}
