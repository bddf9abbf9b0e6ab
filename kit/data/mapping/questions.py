"""A row's question and gold, in each of the shapes that datasets come in."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from kit.core.episodes import Message, Row
from kit.data.mapping.choices import READINGS, TEXT, Choices, choice_columns, choices_in, literal, need_golds, readings
from kit.data.mapping.columns import Columns, cell, column_names, first_of
from kit.data.mapping.context import context_columns, context_of, joined
from kit.data.mapping.decimals import Pointed, Spellings, with_point
from kit.data.mapping.messages import clean, plain, reply_in, turns_of
from kit.data.mapping.source_shape import SourceShape
from kit.data.readers.sources import is_columnar
from kit.recipe import Data, Recipe
from kit.rewards.answers.grading import DECIMAL_SIGN, final_gold
from kit.rewards.builtin.structured import without_nulls
from kit.rewards.builtin.tool_calls import up_to_its_call
from kit.rewards.calling import built_ins
from kit.support.errors import Dropped

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
NO_SUCH_CHOICE = "gold is none of the choices"
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)")
_NO_INPUT = re.compile(r"<no ?input>", re.IGNORECASE)  # Alpaca's mark for an empty one


class Question(NamedTuple):
    turns: list[Message]
    reply: Any = None
    """From a final assistant turn that was taken off."""
    listing: str = ""
    """The choices, where they have to be added."""
    is_lettered: bool = False
    """Whether the model sees choices with letters."""

    @property
    def text(self) -> str:
        """The last user message."""
        return next((turn["content"] for turn in reversed(self.turns) if turn["role"] == "user"), "")

    @property
    def is_asked(self) -> bool:
        return bool(self.text) and self.turns[-1]["role"] != "system"

    def worded(self, text: str) -> list[Message]:
        """The turns, with this and the choices as the user's last."""
        last = max((i for i, turn in enumerate(self.turns) if turn["role"] == "user"), default=None)
        content = f"{text}\n\n{self.listing}" if self.listing else text
        return [turn | {"content": content} if i == last else turn for i, turn in enumerate(self.turns)]


class QuestionReader:
    """Reads the questions in rows of a known shape. It never looks at a gold's column."""

    def __init__(self, data: Data, shape: SourceShape) -> None:
        self.data, self.shape = data, shape

    def question(self, source: Row) -> Question:
        question = self._without_choices(source)
        choices = self.choices(source) if self.shape.reading else None
        if not choices:
            return question
        if choices.are_listed_in(question.text, LETTERS):
            return question._replace(is_lettered=True)
        if any(choices.are_listed_in(question.text, range(first, first + len(LETTERS))) for first in (0, 1)):
            return question
        return question._replace(listing=choices.listing(), is_lettered=True)

    def choices(self, source: Row) -> Choices | None:
        return choices_in(source, self.shape.choices) if self.shape.choices else None

    def _without_choices(self, source: Row) -> Question:
        goes_on = self.data.continue_reply
        turns = turns_of(cell(source, self.shape.prompt), is_started=goes_on)
        turns, reply = up_to_its_call(turns) if self.shape.ends_at_a_call else turns, None
        if not (goes_on and turns and turns[-1]["content"].strip() and "tool_calls" not in turns[-1]):
            while turns and turns[-1]["role"] == "assistant":  # it may be the solution
                reply = reply_in(turns.pop())
        question = Question(turns, reply)
        extra = _text(cell(source, self.shape.input))
        if extra and not _NO_INPUT.fullmatch(extra):
            turns = question.worded(f"{question.text}\n\n{extra}".strip()) or [{"role": "user", "content": extra}]
        if question.text and (context := context_of(source, self.shape.context, question.text)):
            turns = question.worded(joined(Question(turns).text, context, self.data.shorten))
        system = cell(source, self.shape.system)
        first = [{"role": "system", "content": clean(system)}] if isinstance(system, str) and system.strip() else []
        return Question([*first, *_exchanges(cell(source, self.shape.history)), *turns], reply)


class Reader(QuestionReader):
    """Decides on a source's shape from a sample, and reads every row in that one way."""

    def __init__(
        self, recipe: Recipe, data: Data, columns: Columns, sample: Sequence[Row], reading: str | None = None
    ) -> None:
        """Detect the shape. `reading`, how the training rows' golds named their choices, settles other rows' too."""
        self.columns, self.sample = columns, sample
        needs = {reward.gold for reward in built_ins(recipe.rewards.functions)}
        self.needs_final, self._needs_gold = "final" in needs, bool(needs - {None})

        # tool_call leaves nulls out itself, and the runs that use it have them in their fingerprints.
        has_calls = any(reward.__name__ == "tool_call" for reward in built_ins(recipe.rewards.functions))
        self._drops_nulls = not has_calls and data.gold_is != "text" and is_columnar(data.source)

        # A template says what the prompt holds, so nothing is added to it.
        adds = not data.template and bool(columns.prompt)
        is_alpaca = adds and columns.prompt.lower() == "instruction"
        spare = {"input": ["input"], "history": ["history"]} if is_alpaca else {}
        spare |= {"system": [*SYSTEM_COLUMNS]} if adds else {}
        extras: Row = {part: self._spare(names) for part, names in spare.items()}

        self.context = context_columns(recipe, data, columns, sample)

        others = [name for name in column_names(sample) if name not in columns]
        self.choice_columns = choice_columns(sample, others)
        if set(self.choice_columns) & set(columns):
            self.choice_columns = ()
        shape = SourceShape(
            prompt=columns.prompt,
            answer=columns.answer,
            seen=[name for name in extras.values() if name and first_of([name], sample)],
            context=self.context,
            choices=list(self.choice_columns),
            ends_at_a_call=has_calls and not columns.answer,
            **extras,
        )
        super().__init__(data, shape)
        self.readings = self._readings(reading) if self.choice_columns else []
        self.reading = self.readings[0] if self.readings else None
        self.shape = shape.model_copy(update={"reading": self.reading})
        self.has_decimal_commas = data.decimal == ","
        self.settle_decimals(sample)

    @property
    def added_columns(self) -> list[str]:
        """The columns that the model sees beside the prompt's own."""
        shape = self.shape
        return [*filter(None, [shape.input, shape.history, shape.system]), *shape.context, *shape.shown_choices]

    def settle_decimals(self, rows: Sequence[Row]) -> None:
        """Read the golds with decimal commas, if these rows' can be read in no other way."""
        if self.needs_final and not (self.data.decimal or self.reading):
            golds = (cell(row, self.columns.answer) for row in rows)
            self.has_decimal_commas = Spellings.of(final_gold(g) for g in golds if isinstance(g, str)).is_surely_comma

    def for_rewards(self, source: Row, question: Question) -> Row:
        """The columns that rewards get beside the source's: `answer`, `solution`, `choices` and `decimal_sign`."""
        added: Row = {}
        choices = self.choices(source)
        if choices and "choices" not in source and (self.reading or not need_golds(self.choice_columns)):
            added["choices"] = choices.texts
        if self.columns.answer or (question.reply is not None and self.data.answer is not False):
            gold = self.gold(source, question)
            if choices and question.is_lettered and not is_blank(gold):
                gold = self._as_letter(gold, choices)
            added["answer"] = self._usable(gold)
            if isinstance(gold, Pointed) or isinstance(added["answer"], Pointed):
                added[DECIMAL_SIGN] = ","
            if added["answer"] != gold and self.columns.answer == "answer" and "solution" not in source:
                added["solution"] = gold
        elif self._needs_gold and not isinstance(cell(source, self.columns.prompt), str):
            raise Dropped("no gold")
        return added

    def questions(self) -> Iterator[tuple[Row, Question]]:
        """The sample's rows that can be read."""
        for source in self.sample:
            with contextlib.suppress(Dropped):
                yield source, self.question(source)

    def _spare(self, names: Sequence[str]) -> str | None:
        found = first_of(names, self.sample) or names[0]  # it may come only in later rows
        return None if found in self.columns else found

    def _readings(self, known: str | None) -> list[str]:
        if self.data.template:
            return []
        cases, are_named = [], True
        for source in self.sample:
            with contextlib.suppress(Dropped):
                if choices := self.choices(source):
                    question = self._without_choices(source)
                    are_named = are_named and choices.are_named_in(question.text)
                    gold = None if self.data.answer is False else self.gold(source, question)
                    cases += [] if is_blank(gold) else [(choices, gold)]
        if self.data.gold_is in READINGS:
            return [] if are_named and self.data.gold_is == "text" else [READINGS[self.data.gold_is]]
        found = readings(self.choice_columns, cases)
        if are_named and (not cases or found[:1] == [TEXT]):
            return []  # the prompts offer the choices in their own words, and the golds are those words
        return [known] if known in found else found

    def gold(self, source: Row, question: Question) -> Any:
        """A row's gold, before it becomes a letter or a final answer."""
        if not self.columns.answer:
            return question.reply
        gold = cell(source, self.columns.answer)
        if self._drops_nulls and not _all_have(plain(gold), {"role"}):
            gold = without_nulls(gold)
        if self.data.gold_is == "list" and isinstance(gold, str) and isinstance(items := literal(gold), list):
            gold = items
        if self.data.template and not self._needs_gold:
            return gold
        gold = plain(gold)
        if _all_have(gold, {"role"}):  # TRL's conversational `completion`
            replies = [turn for turn in turns_of(gold) if turn["role"] == "assistant"]
            return reply_in(replies[-1]) if replies else None
        return _aliases(gold) if self._needs_gold else gold

    def _as_letter(self, gold: Any, choices: Choices) -> Any:
        letter = choices.letter(gold, str(self.reading))
        if letter is None:
            raise Dropped(NO_SUCH_CHOICE)
        return gold if isinstance(gold, str) and final_gold(gold) == letter else letter  # working is kept

    def _usable(self, gold: Any) -> Any:
        if isinstance(gold, Pointed):
            return gold
        if isinstance(gold, str):
            gold = clean(gold)
        if is_blank(gold) and self._needs_gold:
            raise Dropped("no gold")
        pointed = with_point if self.has_decimal_commas else lambda gold: gold
        if not self.needs_final:
            return pointed(gold)
        final = final_gold(gold)
        if final is None:
            raise Dropped("gold has no final answer")
        return pointed(final) if isinstance(gold, str) else gold


def _aliases(gold: Any) -> Any:
    """The right answers in SQuAD's and TriviaQA's golds. Any other gold is returned as it is."""
    if _all_have([gold], {"text", "answer_start"}):
        return plain(gold["text"])
    if _all_have(gold, {"text", "answer_start"}):
        return [each["text"] for each in gold]
    if _all_have([gold], {"value", "aliases", "normalized_aliases"}):
        return list(dict.fromkeys([gold["value"], *gold["aliases"]]))
    return gold


def _all_have(items: Any, keys: set[str]) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(i, dict) and keys <= i.keys() for i in items)


def is_blank(gold: Any) -> bool:
    if isinstance(gold, str):
        gold = gold.strip()
    return bool(gold is None or gold != gold or gold in ("", []) or _SPREADSHEET_ERROR.fullmatch(str(gold)))


def _text(value: Any) -> str:
    value = plain(value)
    return "" if value is None or value != value else clean(str(value))


def _exchanges(history: Any) -> list[Message]:
    """Alpaca's earlier turns, as LLaMA-Factory writes them: pairs of a question and a reply."""
    history = plain(history)
    pairs = [plain(pair) for pair in history] if isinstance(history, list) else []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return []
    roles = ("user", "assistant")
    return [{"role": role, "content": _text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]
