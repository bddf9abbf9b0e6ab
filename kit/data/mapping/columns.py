"""Column detection: which column holds the prompt, and which the gold."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.choices import choice_columns
from kit.recipe import Data
from kit.support.errors import UsageError

# The first line that has a match decides; two prompts on one line are a doubt, and golds are compared later.
_PROMPTS = [
    ("prompt", "question", "problem", "instruction", "query", "article", "input"),
    ("messages", "conversations", "conversation"),
    ("document", "text"),
]
_ANSWERS = [
    ("final_answer", "answer", "ground_truth", "gold", "solution", "target", "reference", "highlights", "summary"),
    ("output", "response", "completion", "label"),
]
# Tried in order, when no line has a match.
_RARER_PROMPTS = ("question_stem", "ctx", "goal", "sentence", "inputs")
_RARER_ANSWERS = (
    "reward_model.ground_truth", "answers.text", "answers", "golden_answers", "correct_answer", "expected_answer",
    "answerkey", "answer_key", "targets",
)  # fmt: skip
_CHOICE_ANSWERS = ("answer_idx", "answer_index", "answer_letter", "correct_option", "correct", "cop")
GOLD_NAMES = frozenset({*_ANSWERS[0], *_ANSWERS[1], "targets", "cop"})
CONTEXT = (
    "context", "contexts", "context.contexts", "passage", "passages", "paragraph", "paragraphs", "story", "article",
    "document", "documents", "background", "scenario", "premise", "table", "evidence",
)  # fmt: skip
TOKEN_COLUMNS = frozenset({"input_ids", "attention_mask", "labels", "token_type_ids"})  # they spell the answer


class Columns(NamedTuple):
    """The prompt's and the gold's columns: each a name, or a dotted path into one."""

    prompt: str
    """Empty only in a file of completions."""
    answer: str | None


def expected_names(data: Data) -> set[str]:
    chosen = {name.lower() for name in (data.prompt, data.answer) if name}
    return chosen | {name for line in _PROMPTS + _ANSWERS for name in line}


def column_names(sample: Sequence[Row]) -> list[str]:
    """The sample's column names. Two rows' spellings in different letter cases are one column; one row's are two."""
    first = [name.lower() for name in sample[0]]
    later = {name.lower(): name for row in sample for name in row if name.lower() not in first}
    return [*sample[0], *later.values()]


def find_columns(data: Data, present: Sequence[str], sample: Sequence[Row] = ()) -> Columns:
    """Find the prompt and gold columns. Without a sample of rows, nothing is found inside a column."""
    sample = sample or [dict.fromkeys(present)]
    if data.prompt:
        prompt = path_named(data.prompt, sample, "data.prompt")
    else:
        found = _guess_prompt(sample, [name for name in present if name.lower() != str(data.answer).lower()])
        if found is None:
            raise UsageError(f"No column looks like the prompt. Set data.prompt to one of: {_listed(present)}.")
        prompt = found
    if data.answer is None:
        return Columns(prompt, _guess_answer(data, sample, [name for name in present if name != prompt]))
    answer = path_named(data.answer, sample, "data.answer") if data.answer else None
    if answer == prompt:
        raise UsageError(f"data.prompt and data.answer are both {prompt!r}, which would give the answer away.")
    return Columns(prompt, answer)


def optional_columns(data: Data, sample: Sequence[Row]) -> Columns:
    """The prompt's and the gold's columns in a file of completions, which need have neither."""
    present = column_names(sample)
    prompt = first_of(["prompt", data.prompt or "prompt"], sample) or _guess_prompt(sample, present) or ""
    chosen = data.answer or "answer"
    answer = first_of([chosen, "answer"] if "." in chosen else ["answer", chosen], sample)
    return Columns(prompt, answer or _guess_answer(data, sample, [name for name in present if name != prompt]))


def first_of(paths: Iterable[str], sample: Sequence[Row]) -> str | None:
    """The first of these columns or dotted paths that the rows have, as they spell it."""
    spelt = {name.lower(): name for name in column_names(sample)}
    for path in paths:
        if any(prompt_template.lookup(row, path) is not prompt_template.MISSING for row in sample):
            return spelt.get(path.lower(), path)
    return None


def respelt(row: Row, names: Sequence[str]) -> Row:
    """The row with these spellings of its columns' names, since users' code tells letter cases apart."""
    wanted = {name.lower(): name for name in names if name not in row}
    return {name if name in names else wanted.pop(str(name).lower(), name): value for name, value in row.items()}


def cell(row: Row, path: str | None) -> Any:
    value = prompt_template.lookup(row, path) if path else None
    return None if value is prompt_template.MISSING else value


def overlap(path: str, other: str) -> bool:
    """Whether one column path is the other, or lies inside it."""
    ours, theirs = prompt_template.steps(path), prompt_template.steps(other)
    if len(ours) == len(theirs) == 1:  # a row may have both `Answer` and `answer`
        return path == other
    return all(a.lower() == b.lower() for a, b in zip(ours, theirs, strict=False))


def path_named(name: str, sample: Sequence[Row], field: str) -> str:
    present = column_names(sample)
    if len(prompt_template.steps(name)) > 1 and (path := first_of([name], sample)):
        return path
    inner = [
        f"{column}.{key}" for column, value in sample[0].items() if isinstance(value, dict) for key in list(value)[:10]
    ]
    return named(name, [*present, *inner], field)


def named(name: str, present: Sequence[str], field: str) -> str:
    matches = [name] if name in present else [column for column in present if column.lower() == name.lower()]
    if len(matches) != 1:
        raise UsageError(f"{field} names the column {name!r}, but the data has: {_listed(present)}.")
    return matches[0]


def _guess_prompt(sample: Sequence[Row], present: Sequence[str]) -> str | None:
    if {"instruction", "input"} <= {name.lower() for name in present}:  # Alpaca: the two are one prompt
        present = [name for name in present if name.lower() != "input"]
    if "question" in map(str.lower, present):  # RACE: the article is its context
        present = [name for name in present if name.lower() != "article"]
    matches = next(filter(None, (_called(names, present) for names in _PROMPTS)), [])
    if len(matches) > 1:
        raise UsageError(
            f"The prompt could be {' or '.join(map(repr, matches))}. "
            f"Set data.prompt to one of the columns: {_listed(present)}."
        )
    found = next(iter(matches), None)
    if found is None:
        return first_of(_RARER_PROMPTS, sample)
    is_arc = all(cell(row, f"{found}.stem") for row in sample)
    return f"{found}.stem" if is_arc else found


def _guess_answer(data: Data, sample: Sequence[Row], present: Sequence[str]) -> str | None:
    if found := _called([*_ANSWERS[0], *_ANSWERS[1]], present):
        return found[0]
    rarer = [*_RARER_ANSWERS, *(_CHOICE_ANSWERS if choice_columns(sample, present) else ())]
    spelt = {name.lower().replace(" ", "_"): name for name in present}
    shown = [path.lower() for path in [*prompt_template.paths(data.template or ""), data.prompt or "prompt"]]
    unshown = [name for name in rarer if not any(overlap(name, path.replace(" ", "_")) for path in shown)]
    return first_of([spelt.get(name, name) for name in unshown], sample)


def _called(names: Sequence[str], present: Sequence[str]) -> list[str]:
    return [column for name in names for column in present if column.lower().replace(" ", "_") == name]


def _listed(present: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in present[:30])
