"""Stops for rows that can be read in two ways. Each names the field that settles it."""

import contextlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.choices import FROM_0, FROM_1, LABEL, READINGS, choice_columns, choices_in, literal, readings
from kit.data.mapping.columns import CONTEXT, GOLD_NAMES, cell, column_names, first_of
from kit.data.mapping.context import columns_read, gets_whole_rows
from kit.data.mapping.decimals import Spellings, with_point
from kit.data.mapping.messages import plain
from kit.data.mapping.questions import Question, Reader, is_blank
from kit.data.mapping.tool_schemas import COLUMN_NAMES
from kit.recipe import Recipe
from kit.rewards.answers.grading import final_gold
from kit.rewards.builtin import suites
from kit.rewards.calling import built_ins
from kit.support.errors import Dropped, UsageError
from kit.support.text import shorten

ROWS, _CHARACTERS = 2000, 2_000_000
ROW_NUMBERS = re.compile(r"|idx|index|seed|unnamed: 0|(?:.*[ _])?(?:uu)?id", re.IGNORECASE)
_NOISE = 0.02  # the share of rows that may clash by slips in labelling
_CLEAR_GOLD = re.compile(
    r"(?:correct|right|true|gold(?:en)?|expected|final|groundtruth)(?:answers?|label|output|option|choice|result)?"
    r"|answers?(?:key|text|idx|index|letter)?|referenceanswer"
)
_VERLS_GOLD = "reward_model.ground_truth"
_REPLIES = ("output", "response", "completion")
_OF_THE_QUESTION = {
    *CONTEXT, "text", "body", "schema", "hypothesis", "input", "instruction", "question", "sentence", "choices",
    "options", "endings", "tools", "functions", "system", "history", "dialogue", "excerpt", "transcript",
}  # fmt: skip
_A_REPLY = r"answer|solution|response|reply|output|completion|generat|summary|\bcode\b"  # which a gold may judge
_AN_AID = r"distractor|\b(?:support|facts?|hints?|lecture)\b"
_GIVES_THE_GOLD = re.compile(
    "reason|rational|expla|justif|think|thought|chosen|rejected|target|gold|truth|highlight|reference|correct|label|"
    rf"feedback|critique|rubric|test|working|\b(?:cot|exp|cop|steps|why|proof)\b|{_AN_AID}"
)
_OF_THE_ANSWER = re.compile(f"{_A_REPLY}|{_GIVES_THE_GOLD.pattern}")
_POINTER = re.compile(r"(?:target )?(?:word|term|entity|pronoun|span)(?: text)?")  # what in the text a label is about
_ABOUT_THE_ROW = re.compile(r"comment|note|license|meta|concept|\b(?:id|url|type|name|len|length|count|tok(?:en)?s)\b")
_MEDIA = {"image", "images", "img", "audio", "video"}


class Ambiguous(UsageError):
    """The rows fit two readings. `settings` holds the value of a `Data` field for each, with its effect."""

    def __init__(self, problem: str, field: str, settings: Sequence[tuple[Any, str]]) -> None:
        self.problem, self.field, self.settings = problem, field, settings
        ways = ", or ".join(f"data.{field}={json.dumps(value, ensure_ascii=False)} {why}" for value, why in settings)
        super().__init__(f"{problem} Set {ways}.")


class _Case(NamedTuple):
    row: Row
    question: Question
    gold: Any
    final: str
    """What a reply is held to: the final answer, or a hash of the tests."""


class Doubts:
    """Looks for a second reading in some of a source's rows, by what the model sees of each and what it does not."""

    def __init__(self, recipe: Recipe, reader: Reader, shown: Mapping[str, str], rows: Sequence[Row]) -> None:
        """`shown` holds the column behind each template placeholder, and those of the tools and images."""
        self._recipe, self._reader, self._data, self._rows = recipe, reader, reader.data, rows
        self._fillers = shown
        is_said = self._data.context is not None or self._data.template == "{prompt}"
        self._is_prompt_settled = is_said or gets_whole_rows(recipe)
        self._shown = [*shown.values(), *reader.added_columns]
        read = {name.lower() for name in columns_read(recipe)}
        self._is_graded = "answer" in read
        self._rewards = {reward.__name__ for reward in built_ins(recipe.rewards.functions)}
        self._is_tested = "python_tests" in self._rewards and not self._is_graded
        self._cases = list(self._read(rows))
        if self._data.answer:  # rewards get that column in its place
            read.discard("answer")
        taken = [*filter(None, reader.columns), *self._shown, *(COLUMN_NAMES if recipe.tools else ())]
        read |= {path.lower() for path in taken} | {prompt_template.steps(path)[0].lower() for path in taken}
        self._spare = [name for name in column_names(rows) if name.lower() not in read]

    def require_one_reading(self) -> list[str]:
        """Raise `Ambiguous` at the first doubt. Returns warnings about columns that are too unclear to stop for."""
        warnings = list(self._about_a_late_gold())
        if self._is_graded:
            if self._data.answer is None:
                self.require_one_gold()
            self._require_one_choice()
            if not self._reader.reading:
                self.require_one_decimal_sign()
                self._require_plain_golds()
        if self._is_prompt_settled:
            return warnings
        warnings += self._require_whole_question()
        if self._is_graded or self._is_tested:
            self._require_one_gold_for_a_prompt()
        return warnings

    def watched(self, rows: Iterable[Row], warn: Callable[[str], None]) -> Iterator[Row]:
        """Pass on the later rows, and judge again with any that bring a new column, a repeated prompt or a comma."""
        prompt, answer = self._reader.columns
        filled = {name for row in self._rows for name, value in row.items() if any(_strings(value))}
        prompts, telling = {repr(cell(row, prompt)) for row in self._rows}, list[Row]()
        room = _CHARACTERS
        for row in rows:
            if new := {name for name, value in row.items() if name not in filled and any(_strings(value))}:
                filled |= new
                for warning in Doubts(self._recipe, self._reader, self._fillers, [row]).about_late(new):
                    warn(warning)
            if room > 0 and (repr(cell(row, prompt)) in prompts or any(Spellings.of([cell(row, answer)]))):
                telling.append(row)
                room -= max(len(repr(row)), _CHARACTERS // ROWS)
            yield row
        if telling:
            Doubts(self._recipe, self._reader, self._fillers, [*self._rows, *telling]).require_one_reading()

    def about_late(self, names: set[str]) -> Iterator[str]:
        yield from self._about_a_late_gold()
        if not self._is_prompt_settled:
            self._spare = [name for name in self._spare if name in names]
            yield from self._require_whole_question()

    def require_one_gold(self, rivals: Sequence[str] = ()) -> None:
        """Stop where a column disagrees with a gold that was found by its name. `rivals` adds to the usual names."""
        gold = self._reader.columns.answer
        if not (gold and self._is_graded):
            return
        is_clear = _CLEAR_GOLD.fullmatch(_letters(gold))
        twins = [name for name in column_names(self._rows) if name != gold and name.lower() == gold.lower()]
        for name in [*self._spare, *twins, *([_VERLS_GOLD] if "reward_model" in self._spare else [])]:
            is_named = name in rivals or name.lower() in GOLD_NAMES or _CLEAR_GOLD.fullmatch(_letters(name))
            if not (
                is_named and (cases := [case for case in self._cases if not is_blank(plain(cell(case.row, name)))])
            ):
                continue
            values = [cell(case.row, name) for case in cases]
            is_flag = name.lower() == "correct" and {str(value).lower() for value in values} <= {"true", "false"}
            is_working = name.lower() in _REPLIES or most(values, lambda value: not _is_bare(value))
            is_working |= name.lower() == "solution" and not most(values, lambda value: _is_amount(str(value)))
            if not (is_flag or (is_clear and is_working) or self._agrees(name, cases)):
                problem = f"Either of {gold!r} and {name!r} could be the gold."
                raise Ambiguous(problem, "answer", [(gold, "for the first"), (name, "for the second")])

    def _about_a_late_gold(self) -> Iterator[str]:
        is_unfound = self._data.answer is None and not self._reader.columns.answer
        if is_unfound and "answer" in map(str.lower, column_names(self._rows)):
            yield f"A gold column begins after the first {len(self._reader.sample)} rows, unread. Move such a row up."

    def _agrees(self, name: str, cases: Sequence[_Case]) -> bool:
        """Whether a column is the gold again: a copy, the same choice, or its labels' names or numbers."""
        if reading := self._reader.reading:
            columns = self._reader.choice_columns
            rows = [
                (each, cell(case.row, name), case.gold) for case in cases if (each := choices_in(case.row, columns))
            ]
            ways = readings(columns, [row[:2] for row in rows])
            return not ways or any(
                _nearly_all([each.letter(other, way) == each.letter(gold, reading) for each, other, gold in rows])
                for way in ways
            )
        pairs = [(_final(cell(case.row, name)), case.final) for case in cases]
        ours, theirs = (set(each) for each in zip(*pairs, strict=True))
        is_paired = 1 < len(ours) == len(theirs) == len(set(pairs)) <= len(pairs) / 3
        are_numbered = all(map(str.isdecimal, ours)) != all(map(str.isdecimal, theirs))
        return _nearly_all([a.casefold() == b.casefold() for a, b in pairs]) or (is_paired and are_numbered)

    def _require_one_choice(self) -> None:
        ways = self._reader.readings
        # A row or two cannot be expected to show where the count starts, so they get a warning.
        if len(ways) > 1 and (len(self._cases) > 2 or not set(ways) <= {LABEL, FROM_0, FROM_1}):
            values = {way: value for value, way in READINGS.items()}
            problem = f"A gold such as {self._cases[0].final!r} could be {' or '.join(ways)}."
            raise Ambiguous(problem, "gold_is", [(values[way], f"for {way}") for way in ways])

    def require_one_decimal_sign(self) -> None:
        """Stop where golds are compared by value, and the column does not show what its commas and points mean."""
        if self._data.decimal or not self._reader.needs_final:
            return
        golds = [case.final for case in self._cases if isinstance(case.gold, str)]
        found = Spellings.of(golds)
        if self._reader.has_decimal_commas:
            doubtful = found.point
        elif found.comma:  # among formulas, a few such golds are lists
            are_numbers = _nearly_all([*map(_is_amount, golds)], 0.01)
            doubtful = found.comma if are_numbers or 10 * len(found.comma) > len(golds) else []
        else:
            dotted = [] if found.point else [gold for gold in found.either if "." in gold]
            doubtful = dotted if 10 * len(dotted) > len(golds) else [gold for gold in dotted if "00" in gold]
        if doubtful:
            gold = doubtful[0]
            problem = f"The golds do not show which is their decimal sign, so {gold!r} can be read in two ways."
            example = (found.comma or doubtful)[0]
            ways = [(",", f"to read {example} as {with_point(example)}"), (".", "to keep the golds as they are")]
            raise Ambiguous(problem, "decimal", ways)

    def _require_plain_golds(self) -> None:
        if self._data.gold_is or not (self._reader.needs_final or "exact_match" in self._rewards):
            return
        golds = [case.gold for case in self._cases]
        if most(golds, _is_a_saved_list):
            gold = shorten(next(filter(_is_a_saved_list, golds)), 80)
            ways = [("list", "if any of its items is right"), ("text", "if a reply must give the whole list")]
            raise Ambiguous(f"A gold such as {gold} is a list that was saved as text.", "gold_is", ways)
        if self._reader.needs_final and most(golds, _is_unmarked_working):
            gold = shorten(next(filter(_is_unmarked_working, golds)), 80)
            problem = (
                f"A gold such as {gold!r} is a sentence, which a reply would have to repeat word for word. "
                "Keep only its result with data.map, or end it in a #### line."
            )
            raise Ambiguous(problem, "gold_is", [("text", "if the sentence is the answer")])

    def _require_whole_question(self) -> Iterator[str]:
        """Stop for a column that reads as a part of the question, and that nothing uses."""
        stem, lost = _words(self._reader.columns.prompt), []
        choices = [name for name in choice_columns(self._rows[:20], self._spare) if len(name) > 1 or name.isupper()]
        are_labels = self._is_graded and 3 * len({case.final for case in self._cases}) <= len(self._cases)
        if aids := [name for name in self._spare if self._is_graded and re.search(_AN_AID, _words(name))]:
            yield (
                f"The model is not shown {', '.join(map(repr, aids))}, which may give the gold away. "
                "data.context shows a passage, and data.map can mix wrong answers and the gold in a choices column."
            )
        for name in self._spare:
            words = _words(name)
            if are_labels and _POINTER.fullmatch(words) and len(self._values(name)) > 1 and not self._decides(name):
                lost.append(name)
                continue
            is_named = name.lower() in _OF_THE_QUESTION or name in choices
            is_named |= name.lower() == "code" and bool(self._reader.columns.answer)  # or it is the solution
            if not is_named and (_OF_THE_ANSWER.search(words) or _ABOUT_THE_ROW.search(words)):
                continue
            texts = [text for case in self._cases if (text := _missing_text(cell(case.row, name), case.question))]
            if texts and _MEDIA & set(words.split()):
                yield (
                    f"The column {name!r} seems to hold images or other media, which the model is not shown. "
                    "Images need a vision model, and a column that data.image names; data.map can list several in one."
                )
                continue
            is_akin = (words == stem or _OF_THE_QUESTION & set(words.split())) and most(texts, _is_a_phrase)
            is_text = any(isinstance(cell(case.row, name), str) for case in self._cases)
            is_prose = (
                is_text and 2 * sum(map(_is_prose, texts)) > len(self._cases) and len(set(texts)) > len(texts) / 10
            )
            if not texts or not (is_named or is_akin or is_prose):
                continue
            if not is_named and self._gives_away(name) and not most(texts, _is_a_passage):
                yield f"The model is not shown the column {name!r}. It holds the gold, so it is taken for working."
            elif (is_named or is_akin or self._is_graded) and "system" not in words:
                lost.append(name)
            else:
                yield f"The model never sees the column {name!r}. If it is part of the question, set data.context."
        if lost:
            raise self._unseen(
                f"Nothing uses {' or '.join(map(repr, lost))}, which looks like part of the question.", lost
            )

    def _require_one_gold_for_a_prompt(self) -> None:
        """Stop where rows share a prompt and differ in their golds or tests, and an unseen column tells them apart."""
        seen = [repr([case.question.turns, *(cell(case.row, name) for name in self._shown)]) for case in self._cases]

        def clashing(column: str | None = None) -> int:
            golds = defaultdict(list)
            for prompt, case in zip(seen, self._cases, strict=True):
                golds[prompt, str(cell(case.row, column))].append(case.final)
            return sum(len(group) for group in golds.values() if len(set(group)) > 1)

        if not self._spare or (count := clashing()) <= _NOISE * len(seen):
            return
        has_one_question = len(set(seen)) == 1  # then the task must be in another column
        barred = _OF_THE_ANSWER if self._is_tested else _GIVES_THE_GOLD
        telling = [
            name
            for name in self._spare
            if not (ROW_NUMBERS.fullmatch(name) or barred.search(_words(name)))
            and 2 * clashing(name) < count
            and not self._agrees_plainly(name)
            and (
                (has_one_question and not re.search(_A_REPLY, _words(name)))
                or not (self._gives_away(name) or self._decides(name))
            )
        ]
        if telling and self._is_tested:
            name = max(telling, key=lambda name: sum(map(len, self._values(name))))
            problem = (
                f"Rows with the same {self._reader.columns.prompt!r} have different tests, and {name!r} tells them "
                "apart. If the prompt is whole as it is, set data.context=[]."
            )
            raise Ambiguous(problem, "prompt", [(name, "if that column states the task")])
        if telling:
            name = min(telling, key=lambda name: (self._gives_away(name), len(self._values(name))))
            raise self._unseen(
                f"Rows with the same prompt have different golds, and {name!r} tells them apart.", [name]
            )

    def _unseen(self, problem: str, names: Sequence[str]) -> Ambiguous:
        shown = self._reader.context
        wanted = prompt_template.names(self._data.template or "")
        if odd := [name for name in wanted if name != "prompt" and not first_of([name], self._rows)]:
            problem += f" data.template has {{{odd[0]}}}, which names no column."
        return Ambiguous(
            problem, "context", [([*shown, *names], "to show it to the model"), (shown, "to leave it out")]
        )

    def _agrees_plainly(self, name: str) -> bool:
        return not self._reader.reading and self._agrees(name, self._cases)

    def _gives_away(self, name: str) -> bool:
        """Whether a column spells out the gold in most rows, where the prompt does not."""

        def tells(case: _Case) -> bool:
            gold = re.compile(rf"(?<![^\W_]){re.escape(case.final)}(?![^\W_])", 0 if len(case.final) == 1 else re.I)
            return bool(case.final and gold.search(str(cell(case.row, name))) and not gold.search(case.question.text))

        return most(self._cases[:200], tells)

    def _decides(self, name: str) -> bool:
        """Whether a column's few values fix the gold whatever the prompt, as stars fix a sentiment."""
        pairs = {(str(cell(case.row, name)), case.final) for case in self._cases}
        return len(pairs) == len(self._values(name)) <= len(self._cases) / 3

    def _values(self, name: str) -> set[str]:
        return {str(cell(case.row, name)) for case in self._cases}

    def _read(self, rows: Sequence[Row]) -> Iterator[_Case]:
        for row in rows:
            with contextlib.suppress(Dropped):
                question = self._reader.question(row)
                gold = self._reader.gold(row, question)
                if question.is_asked or not self._reader.columns.prompt:
                    tests = self._is_tested and repr([row.get(name) for name in suites.COLUMNS])
                    yield _Case(row, question, gold, str(hash(tests)) if tests else _final(gold))


def affordable(rows: Iterator[Row]) -> Iterator[Row]:
    """The next rows, as many as may be held in memory to be judged together."""
    size = 0
    for row in itertools.islice(rows, ROWS):
        yield row
        if (size := size + len(repr(row))) > _CHARACTERS:
            return


def most(values: Sequence[Any], test: Callable[[Any], object]) -> bool:
    return 2 * sum(bool(test(value)) for value in values) > len(values)


def _nearly_all(verdicts: Sequence[bool], but: float = 0.05) -> bool:
    return verdicts.count(False) <= but * len(verdicts)


def _final(gold: Any) -> str:
    return final_gold(gold) or ("" if gold is None else str(gold))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", prompt_template.steps(name)[-1 if name == _VERLS_GOLD else 0].lower())


def _words(name: str) -> str:
    return re.sub(r"[\W\d_]+", " ", name.lower()).strip()


def _is_bare(value: Any) -> bool:
    """Whether a cell is an answer alone, with no working."""
    return not isinstance(value, str) or (final_gold(value) == value.strip() and not _is_prose(value))


def _is_amount(text: str) -> bool:
    return bool(re.fullmatch(r"\W{0,3}[\d., ]*\d ?\D{0,8}", text))


def _is_a_saved_list(gold: Any) -> bool:
    items = literal(gold) if isinstance(gold, str) else None
    return isinstance(items, list) and bool(items) and all(isinstance(item, str) for item in items)


def _is_unmarked_working(gold: Any) -> bool:
    if not (isinstance(gold, str) and final_gold(gold) == gold.strip() and re.search(r"\d", gold)):
        return False
    return len(re.findall(r"(?<![\\\w{])[^\W\d_]{2,}", gold)) >= 5 or bool(re.search(r"(?i)\banswer(?: is|:)", gold))


def _is_a_phrase(text: str) -> bool:
    return " " in text or not text.isascii()


def _is_prose(text: str) -> bool:
    return len(text.split()) >= 8 or (len(text) >= 30 and not text.isascii())  # Chinese has no spaces


def _is_a_passage(text: str) -> bool:
    return len(text) >= 400


def _missing_text(value: Any, question: Question) -> str:
    """A cell's text, unless the prompt has it, or it is another copy of the prompt."""
    pieces = [_squeezed(piece) for piece in _strings(value)]
    shown = _squeezed(" ".join(turn["content"] for turn in question.turns))
    parts = [_squeezed(part) for part in question.text.split("\n\n")]
    marks = parts[:1] if len(parts[0].split()) > 2 else parts if len(question.text.split()) > 2 else []
    is_copy = bool(marks) and any(all(mark in piece for mark in marks) for piece in pieces)
    return "" if is_copy else " ".join(piece for piece in pieces if piece not in shown and piece != "<noinput>")


def _strings(value: Any) -> Iterator[str]:
    value = plain(value)
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif value is not None and not isinstance(value, int | float):
        yield value if isinstance(value, str) else type(value).__name__


def _squeezed(text: str) -> str:
    return " ".join(text.casefold().split())
