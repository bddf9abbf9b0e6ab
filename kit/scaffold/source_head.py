"""A source's first rows, and which of their columns a task can use."""

import contextlib
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kit.core.episodes import Row
from kit.data.ambiguity import ROW_NUMBERS, Doubts
from kit.data.ambiguity import most as most
from kit.data.mapping import prompt_template
from kit.data.mapping.columns import (
    CONTEXT,
    GOLD_NAMES,
    Columns,
    cell,
    column_names,
    expected_names,
    find_columns,
    first_of,
    path_named,
)
from kit.data.mapping.questions import Reader
from kit.data.readers import sources
from kit.recipe import Data, Model, Recipe
from kit.rewards import exact_match
from kit.rewards.answers.grading import final_gold
from kit.rewards.base import Reward
from kit.rewards.builtin.structured import loaded
from kit.support.errors import Dropped, UsageError
from kit.support.text import shorten

ROWS = 200
_SPREAD, _MOST_READ = 2000, 200_000
_MOST_LABELS = 10_000
_SHORT_WORDS = 12
Test = Callable[[Any], object]
_ASKS = re.compile(r"(?<![a-z])(?:prompt|question|problem|instruction|description|request|task)", re.IGNORECASE)
LABEL_NAME = re.compile(r"label|class|categor|intent|rating|stars|sentiment|topic", re.IGNORECASE)
WORKING = ("solution", "rationale", "reasoning", "explanation", "working")
GOLD_NAME = re.compile(r"answer|solution|truth|gold|label|correct|^cop$", re.IGNORECASE)
_NEVER_GOLD = re.compile(r"split|subset|source|dataset|input|system.*", re.IGNORECASE)


@dataclass
class SourceHead:
    data: Data
    """The source, with what the user said about it."""
    database: str | None = None
    tests: str | None = None
    reasoning: bool = False
    """Whether the user asked for it."""
    has_images: bool = False
    _labels: dict[str, list[str]] = field(default_factory=dict)

    def read(self) -> Iterator[Row]:
        # The check repeats any warning.
        return sources.read(self.data, expected_names(self.data), lambda warning: None, sees=True)

    @cached_property
    def rows(self) -> list[Row]:
        rows = list(itertools.islice(self.read(), ROWS))
        if not rows:
            raise UsageError(f"{self.data.source} has no rows.")
        return rows

    @cached_property
    def spread(self) -> tuple[list[Row], int]:
        """A sample from all over the source, which may be sorted, and the number of rows that it is drawn from."""
        draws, kept, count = random.Random(0), list[Row](), 0
        for count, row in enumerate(itertools.islice(self.read(), _MOST_READ), 1):
            if count <= _SPREAD:
                kept.append(row)
            elif (place := draws.randrange(count)) < _SPREAD:
                kept[place] = row
        return kept, count

    @property
    def varied(self) -> list[Row]:
        """The spread, or the first rows where pictures make it slow to read."""
        return self.rows if self.has_images else self.spread[0]

    def labels(self, column: str | None) -> list[str]:
        """A column's values in the whole source, if they repeat so much that a new row would hardly bring another."""
        if column and column not in self._labels:
            self._labels[column] = _closed_set(cell(row, column) for row in self.read())
        return self._labels[column] if column else []

    def named(self, *names: str) -> str | None:
        return first_of(names, self.rows)

    @property
    def columns(self) -> list[str]:
        """The columns, without those that only number the rows."""
        return [name for name in column_names(self.rows) if not ROW_NUMBERS.fullmatch(name)]

    def cells(self, column: str | None) -> list[Any]:
        """A column's filled cells."""
        found = (cell(row, column) for row in self.rows)
        return [value for value in found if value is not None and not (isinstance(value, str) and not value.strip())]

    def holding(self, test: Test) -> list[str]:
        """The columns in which most cells pass this test."""
        return [name for name in column_names(self.rows) if most(self.cells(name), test)]

    def the_one(self, test: Test, what: str, option: str) -> str | None:
        found = self.holding(test)
        if len(found) > 1:
            raise self.refusal(f"Both {found[0]!r} and {found[1]!r} hold {what}.", option)
        return next(iter(found), None)

    def is_of_the_question(self, name: str) -> bool:
        """Whether a column holds a passage, a system prompt or choices, and so is never guessed to be the gold."""
        if name.lower() in GOLD_NAMES:
            return False
        has_choices = most(self.cells(name), lambda value: isinstance(value, dict) and "choices" in value)
        return has_choices or name.lower() in (*CONTEXT, "choices") or name.lower().startswith("system")

    def refuse_other_columns(self, record: str) -> None:
        """Refuse a column that only its shape makes the gold, unless every other one has a use."""
        used = [record, self.prompt(record), self.named("schema", "json_schema"), *(self.data.context or ())]
        used += prompt_template.names(self.data.template or "")
        left = [name for name in self.columns if not (_NEVER_GOLD.fullmatch(name) or self.is_of_the_question(name))]
        if used[1] and (others := [name for name in left if name not in used]):
            problem = f"The gold could be {' or '.join(map(repr, [record, *others[:5]]))}."
            raise self.refusal(problem, "--set data.answer=COLUMN")

    def gold(self, test: Test | None = None, *, beside: Sequence[str | None] = ()) -> str | None:
        """The user's column; else the only one that passes `test`; else the one that the kit finds by its name."""
        if self.data.answer is not None:
            return path_named(self.data.answer, self.rows, "data.answer") if self.data.answer else None
        taken = [*beside, self.data.prompt and self.named(self.data.prompt)]
        names = [name for name in (self.holding(test) if test else column_names(self.rows)) if name not in taken]
        if test and len(names) < 2:
            names = [name for name in names if not self.is_of_the_question(name)]
            return next(iter(names), None)
        any_prompt = self.data.replace(prompt="?")
        found = find_columns(any_prompt, ["?", *names], [row | {"?": ""} for row in self.rows]).answer
        return found if not test or found in names else None

    def prompt(self, *beside: str | None) -> str | None:
        """`beside` are the columns that have another use."""
        if self.data.prompt:
            return path_named(self.data.prompt, self.rows, "--set data.prompt")
        names = [name for name in column_names(self.rows) if name not in beside]
        for candidates in ([name for name in names if name.lower() not in CONTEXT], names):
            with contextlib.suppress(UsageError):
                found = find_columns(self.data.replace(answer=False), candidates, self.rows).prompt
                if found not in beside:
                    return found
        left = [name for name in names if name.lower() not in ("", "id", "index")]
        likely = [
            name for name in self.holding(_is_a_sentence) if name in left and (_ASKS.search(name) or left == [name])
        ]
        return likely[0] if len(likely) == 1 else None

    def required_prompt(self, *beside: str | None) -> str:
        if prompt := self.prompt(*beside):
            return prompt
        raise self.refusal("The prompt's column cannot be told.", "--set data.prompt=COLUMN")

    def prompt_and_gold(self, what: str, test: Test | None = None, *beside: str | None) -> Columns:
        """The gold's column is None where each prompt is a chat that ends in it."""
        gold = self.gold(test, beside=beside)
        prompt = self.prompt(gold, *beside)
        if not (prompt and gold) and (pair := self._pair(prompt, gold, test, beside)):
            return pair
        if not (gold or test or self.data.answer is False or most(self.golds(Columns(prompt or "", None)), bool)):
            named = [name for name in self.columns if LABEL_NAME.search(name) and self.labels(name)]
            likelier = [name for name in self.columns if GOLD_NAME.search(name) and name not in named]
            gold = named[0] if len(named) == 1 and not any(map(self.labels, likelier)) else None
            prompt = self.prompt(gold, *beside)
        if not (prompt and (gold or most(self.golds(Columns(prompt, None)), test or bool))):
            missing = {"prompt": not prompt, "answer": not gold}
            options = " ".join(f"--set data.{name}=COLUMN" for name in missing if missing[name])
            problem = "The prompt's column cannot be told." if gold else f"No column clearly holds {what}."
            raise self.refusal(problem, f"{options}. If the file lacks that column, or a header, give it one.")
        if gold and not test:
            self.refuse_other_golds(Columns(prompt, gold), *beside)
        return Columns(prompt, gold)

    def refuse_other_golds(self, columns: Columns, *beside: str | None) -> None:
        """Refuse a guessed gold where another column fits as well. Beside a loosely named one, any labels do."""
        if self.data.answer or not (gold := columns.answer):
            return
        is_marked = most(self.cells(gold), lambda value: is_worked(value) or _is_json(value))
        is_loose = not (GOLD_NAME.search(gold) or is_marked or self.reader(columns).reading)
        is_loose &= most(self.cells(gold), is_short)  # labels are no rival to free text

        def could_be_gold(name: str) -> bool:
            is_named = GOLD_NAME.search(name) or LABEL_NAME.search(name) or name.lower() == "score"
            is_short_answer = not _NEVER_GOLD.fullmatch(name) and most(self.cells(name), is_short)
            return is_short_answer and bool(is_named or len(self.labels(name)) > 1)

        taken = [*filter(None, beside), *prompt_template.paths(self.data.template or "")]
        rivals = [name for name in self.columns if is_loose and name != gold and could_be_gold(name)]
        self.doubts(columns, exact_match(), taken).require_one_gold(rivals)

    def doubts(self, columns: Columns, reward: Reward, taken: Sequence[str] = ()) -> Doubts:
        """The data's own stops, before there is a recipe. `taken` are columns that have another use."""
        recipe = Recipe(model=Model("none"), data=self.data, rewards=[reward])
        reader = Reader(recipe, self.data, columns, self.varied)
        return Doubts(recipe, reader, {name: name for name in taken}, self.varied)

    def _pair(
        self, prompt: str | None, gold: str | None, test: Test | None, beside: Sequence[str | None]
    ) -> Columns | None:
        """The roles of a source's only two columns, from their cells, where the names leave them open."""
        names = [name for name in self.columns if name not in beside]
        if (
            len(names) != 2
            or not {prompt, gold} <= {*names, None}
            or (not gold and (test or self.data.answer is False))
        ):
            return None
        if any(most(self.cells(name), _is_a_chat) for name in names) and not gold:
            return None
        other = dict([names, names[::-1]])
        if not gold:
            fitting = [name for name in names if not self.data.prompt and self._is_gold_of(name, other[name])]
            guesses = {*fitting, *([other[prompt]] if prompt else [])}
            if any(map(self.is_of_the_question, guesses)):
                return None
            if len(guesses) != 1:
                problem = f"Either of {names[0]!r} and {names[1]!r} could be the gold."
                raise self.refusal(problem, "--set data.answer=COLUMN")
            gold = guesses.pop()
        if not self.data.answer and (is_a_number(gold) or (gold in self.labels(gold) and _is_a_sentence(other[gold]))):
            raise self.refusal("The first line is a row, and not a header.", "a first line such as prompt,answer")
        return Columns(other[gold], gold)

    def _is_gold_of(self, gold: str, prompt: str) -> bool:
        """Whether one column reads as the other's answers: by the first sign that tells the two apart."""
        signs: list[Callable[[str], bool]] = [
            lambda name: most(self.cells(name), is_worked),
            lambda name: most(self.cells(name), is_a_number),
            lambda name: bool(self.labels(name)),
        ]
        for sign in signs:
            if (is_gold := sign(gold)) != sign(prompt):
                return is_gold
        ours, theirs = (sum(len(str(cell(row, name))) for row in self.rows) for name in (gold, prompt))
        return 2 * ours <= theirs and most(self.cells(gold), is_short)

    def reader(self, columns: Columns, rows: Sequence[Row] = ()) -> Reader:
        recipe = Recipe(model=Model("none"), data=self.data, rewards=[exact_match()])
        return Reader(recipe, self.data, columns, rows or self.rows)

    def golds(self, columns: Columns) -> list[Any]:
        """The golds, as rewards will get them."""
        reader, golds = self.reader(columns), []
        for row, question in reader.questions():
            with contextlib.suppress(Dropped):
                golds.append(reader.for_rewards(row, question).get("answer"))
        return [gold for gold in golds if gold is not None]

    def context(self, columns: Columns, *more: str) -> list[str]:
        """The columns that are part of the question, and that the prompts do not hold."""
        found = []
        usual = CONTEXT if self.data.context is None else ()  # the user's own go in with any template
        for name in filter(None, (self.named(each) for each in dict.fromkeys([*more, *usual]))):
            pairs = [(cell(row, name), str(cell(row, columns.prompt))) for row in self.rows]
            if name not in columns and any(
                isinstance(text, str) and text.strip() not in asked for text, asked in pairs
            ):
                found.append(name)
        return found

    def template(self, columns: Columns, before: Sequence[str], after: str = "") -> str | None:
        """A template with these columns above the prompt, and this text below it."""
        if not (before or after):
            return None
        extra = (
            self.named("input") if columns.prompt.lower() == "instruction" else None
        )  # Alpaca's, which it would lose
        shown = [f"{{{name}}}" for name in [*before, "prompt", extra] if name and prompt_template.paths(f"{{{name}}}")]
        return "\n\n".join([*shown, after]).strip()

    def refusal(self, problem: str, options: str) -> UsageError:
        names = column_names(self.rows)
        seen = [
            f"  {shorten(name, 60)!r}: {shorten(repr(next(iter(self.cells(name)), '')), 70)}" for name in names[:30]
        ]
        return UsageError("\n".join([f"{problem} {self.data.source} has these columns:", *seen, f"Add: {options}"]))


def is_a_number(gold: Any) -> bool:
    return bool(re.fullmatch(r"[-$]?[\d.,/]*\d%?", final_gold(gold) or ""))


def is_short(gold: Any) -> bool:
    return not isinstance(gold, str) or len((final_gold(gold) or gold).split()) <= _SHORT_WORDS


def is_worked(gold: Any) -> bool:
    """Whether a gold is working that marks its result."""
    return isinstance(gold, str) and final_gold(gold) not in (None, gold.strip())


def _closed_set(values: Iterable[Any]) -> list[str]:
    counts: Counter[str] = Counter()
    for value in values:
        if len(counts) > _MOST_LABELS or isinstance(value, list | dict | bytes):
            return []
        if value is not None and value == value and (text := str(value).strip()):
            counts[text] += 1
    seen_once = sum(count == 1 for count in counts.values())
    return sorted(counts) if counts.total() >= max(3 * len(counts), 10 * seen_once) else []


def _is_json(value: Any) -> bool:
    return isinstance(loaded(value), dict | list)


def _is_a_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _is_a_sentence(value: Any) -> bool:
    return isinstance(value, str) and (len(value.split()) > 2 or (len(value) > 7 and not value.isascii()))
