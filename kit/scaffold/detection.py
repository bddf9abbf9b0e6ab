"""Task detection: which kind of task a source's rows show."""

import re
from pathlib import Path
from typing import Any

from kit.data.mapping.columns import Columns
from kit.data.mapping.decimals import Spellings
from kit.data.mapping.tool_schemas import tools_column
from kit.rewards import correctness
from kit.rewards.answers.grading import final_gold
from kit.rewards.builtin import suites
from kit.rewards.builtin.structured import loaded
from kit.scaffold.answer_tasks import are_spans, has_no_table, is_an_image, shows_an_image
from kit.scaffold.gold_forms import refuse_joined_labels, refuse_likely_versions
from kit.scaffold.json_tasks import is_a_record, makes_a_call
from kit.scaffold.program_tasks import has_asserts, is_a_query
from kit.scaffold.source_head import LABEL_NAME, SourceHead, is_a_number, is_worked, most

_FEW_NUMBERS = 10
_QUANTITY = re.compile(r"\d|\$.+\$|\b(?:two|three|four|five|six|seven|eight|nine|ten|twice|half)\b", re.IGNORECASE)
_PRICE = re.compile(r"-?(?:(?:[€$£]|EUR) ?-?\d[\d.,\s]*|\d[\d.,\s]*(?:[€$£]|EUR|Euro))")
_MATHS_GOLD = re.compile(r"\\[a-z]{2}|[\d)a-z] ?[\^=] ?[-\d{(a-z]")


def task_of(sample: SourceHead) -> str:
    """The task, where the rows leave no doubt of it."""
    if sample.database or sample.tests:
        return "sql" if sample.database else "code"
    if has_no_table(Path(sample.data.source)) or sample.data.image:
        return "vision"
    if sample.data.image is None and (sample.holding(is_an_image) or sample.holding(shows_an_image)):
        return "vision"
    if tools_column(sample.rows):
        return "tools"
    if len(sample.columns) == 2 and any(LABEL_NAME.search(name) and sample.labels(name) for name in sample.columns):
        _refuse_misread(sample, sample.prompt_and_gold("the answers"))
        return "choice"  # whatever it is that they label, code and queries too
    gold = sample.data.answer and sample.gold()
    if not gold and _has_tests(sample):
        return "code"
    if any(gold in (None, name) for name in sample.holding(is_a_query)):
        return "sql"
    records = [name for name in sample.holding(_has_fields) if not sample.is_of_the_question(name)]
    if records and not sample.gold():
        sample.refuse_other_columns(next((name for name in records if "schema" not in name.lower()), records[0]))
        return "json"
    return _of_golds(sample, sample.prompt_and_gold("the answers"))


def _has_tests(sample: SourceHead) -> bool:
    listed = [name for name in suites.COLUMNS if most(sample.cells(name), is_a_record)]
    in_pairs = all(most(sample.cells(name), is_a_record) for name in ("inputs", "outputs"))
    return bool(listed or in_pairs or sample.holding(has_asserts))


def _of_golds(sample: SourceHead, columns: Columns) -> str:
    golds, reader = sample.golds(columns), sample.reader(columns)
    if reader.reading:
        return "choice"
    if any(re.search("<tool_call>|<functioncall>|arguments", str(gold)) and makes_a_call(gold) for gold in golds):
        return "tools"
    if most(golds, _has_fields):
        return "json"
    if most(golds, is_a_record) and not (most(golds, _is_a_list) and "answer" in str(columns.answer).lower()):
        problem = "Each gold is a list: of all that a reply must give, or of answers that are each right."
        raise sample.refusal(problem, "--task json for the first, or --task choice for the second")
    _refuse_misread(sample, columns)
    if most(golds, lambda gold: _PRICE.fullmatch(str(gold))):
        return "maths"
    if not most(golds, _is_maths):
        return "choice"
    if most(golds, is_worked) or sample.named("solution") not in (None, *columns):
        return "maths"
    labels = sample.labels(columns.answer)
    are_sums = most([question.text for _, question in reader.questions()], _QUANTITY.search)
    if not are_sums or (labels and LABEL_NAME.search(str(columns.answer))):
        return "choice"
    if 0 < len(labels) <= _FEW_NUMBERS:
        problem = f"The golds are {len(labels)} numbers, which could be the results of sums or stand for labels."
        raise sample.refusal(problem, "--task maths for sums, or --task choice for labels")
    if are_spans(sample, columns):
        return "choice"
    refuse_likely_versions(sample, columns)
    return "maths"


def _refuse_misread(sample: SourceHead, columns: Columns) -> None:
    sample.doubts(columns, correctness()).require_one_decimal_sign()
    if not most(sample.golds(columns), _is_maths):
        refuse_joined_labels(sample, columns)


def _is_maths(gold: Any) -> bool:
    return is_a_number(gold) or bool(Spellings.of([gold]).comma or _MATHS_GOLD.search(final_gold(gold) or ""))


def _is_a_list(value: Any) -> bool:
    """A real list, and not the text of one, which the rewards for short answers would not take apart."""
    return isinstance(value, list)


def _has_fields(value: Any) -> bool:
    """Whether a cell is a JSON object, or a list of them."""
    record = loaded(value)
    first = record[0] if isinstance(record, list) and record else record
    return isinstance(first, dict) and is_a_record(value)
