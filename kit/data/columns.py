"""Which column holds the prompt, and which the gold."""

from collections.abc import Sequence
from typing import NamedTuple

from kit.recipe import Data
from kit.support.errors import UsageError

# The first line that has a match decides; two matches on one line are a doubt.
_PROMPTS = [
    ("prompt", "question", "problem", "instruction", "query", "article", "input"),
    ("messages", "conversations", "conversation"),
    ("document", "text"),
]
_ANSWERS = [
    ("answer", "solution", "final_answer", "ground_truth", "gold", "target", "reference", "highlights", "summary"),
    ("output", "response", "completion", "label"),
]
TOKEN_COLUMNS = frozenset({"input_ids", "attention_mask", "labels", "token_type_ids"})  # they spell the answer


class Columns(NamedTuple):
    prompt: str
    answer: str | None


def expected_names(data: Data) -> set[str]:
    chosen = {name.lower() for name in (data.prompt, data.answer) if name}
    return chosen | {name for line in _PROMPTS + _ANSWERS for name in line}


def find_columns(data: Data, present: Sequence[str]) -> Columns:
    if data.prompt:
        prompt = named(data.prompt, present, "data.prompt")
    else:
        others = [name for name in present if name.lower() != str(data.answer).lower()]
        found = _guess("prompt", _PROMPTS, others)
        if found is None:
            raise UsageError(f"No column looks like the prompt. Set data.prompt to one of: {_listed(present)}.")
        prompt = found
    if data.answer is None:
        return Columns(prompt, _guess("answer", _ANSWERS, [name for name in present if name != prompt]))
    answer = named(data.answer, present, "data.answer") if data.answer else None
    if answer == prompt:
        raise UsageError(f"data.prompt and data.answer are both {prompt!r}, which would give the answer away.")
    return Columns(prompt, answer)


def optional_columns(data: Data, present: Sequence[str]) -> tuple[str | None, str | None]:
    """The prompt's and the gold's columns in a file of completions, which need have neither."""

    def find(role: str, chosen: str | bool | None, usual: Sequence[Sequence[str]]) -> str | None:
        by_name = {name.lower(): name for name in present}
        return by_name.get(role) or by_name.get(str(chosen).lower()) or _guess(role, usual, present)

    return find("prompt", data.prompt, _PROMPTS), find("answer", data.answer, _ANSWERS)


def named(name: str, present: Sequence[str], field: str) -> str:
    matches = [name] if name in present else [column for column in present if column.lower() == name.lower()]
    if len(matches) != 1:
        raise UsageError(f"{field} names the column {name!r}, but the data has: {_listed(present)}.")
    return matches[0]


def _guess(role: str, usual: Sequence[Sequence[str]], present: Sequence[str]) -> str | None:
    for names in usual:
        matches = [column for column in present if column.lower().replace(" ", "_") in names]
        if len(matches) > 1:
            raise UsageError(
                f"The {role} could be {' or '.join(map(repr, matches))}. "
                f"Set data.{role} to one of the columns: {_listed(present)}."
            )
        if matches:
            return matches[0]
    return None


def _listed(present: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in present[:30])
