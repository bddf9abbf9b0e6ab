"""A reply's prediction: the part of it that the run's reward would score. Rewards are known by their definitions."""

import ast
import contextlib
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kit.rewards.answers.comparing import compare
from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.grading import stands_alone
from kit.rewards.builtin.code import code_in, program_in
from kit.rewards.builtin.matching import gold_keys, label_key, picks_in, whole_answer
from kit.rewards.builtin.queries import query_in
from kit.rewards.builtin.structured import last_value
from kit.rewards.builtin.tool_calls import calls_made
from kit.support.strict_json import to_json

# The built-in rewards that read an answer. Of several, the first here decides.
_KINDS = (
    "correctness", "cosine", "choice", "label", "exact_match", "json_fields", "sql", "python_tests", "tool_call",
    "json_schema", "rouge",
)  # fmt: skip
_MOST_LABELS = 5000
_ROWS_FOR_A_LABEL = 3  # on average, where only that shows golds to be labels
_MOST_ANSWERS = 10
_SQL = re.compile(r"(?i)[\s(]*(?:--|/\*|(?:select|with|values|insert|replace|update|delete|create|alter|drop)\b)")


def kind_of(definitions: Iterable[str]) -> str | None:
    """The built-in reward that reads the answer, even inside a gate. A user's function has a space before its `(`."""
    names = {name for each in definitions for name in re.findall(r"""(?:^|(?:reward|when)=[\\'"]+)(\w+)\(""", each)}
    return next((kind for kind in _KINDS if kind in names), None)


def labels_in(definitions: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The golds' spellings, the commonest first, if they are labels."""
    kind = kind_of(definitions)
    if kind not in ("label", "exact_match", "choice") or any("strict=True" in each for each in definitions):
        return []
    counts: Counter[str] = Counter()
    for row in rows:
        golds = gold if isinstance(gold := row.get("answer"), list | tuple) else [gold]
        counts.update(str(each).strip() for each in golds if each is not None)
        if len(counts) > _MOST_LABELS:
            return []
    are_labels = kind == "label" or counts.total() >= _ROWS_FOR_A_LABEL * len(counts)
    return [label for label, _ in counts.most_common()] if are_labels else []


class Predictor:
    def __init__(self, definitions: Sequence[str], labels: Sequence[str]) -> None:
        self.kind, self.labels = kind_of(definitions), labels
        self._is_bare = any(re.search("(?:bare|lenient)=True", each) for each in definitions)
        self._spellings = {key: label for label in reversed(labels) for key in gold_keys(label)}
        self._spellings |= {label_key(label): label for label in reversed(labels)}

    def __call__(
        self, text: str, turns: Sequence[Mapping[str, Any]], row: Mapping[str, Any], is_closed: bool = False
    ) -> str | None:
        """The prediction as text, or None if the reply holds none. `is_closed`: there are no labels but those known."""
        final = final_answer(text)
        match self.kind:
            case "correctness" | "cosine":
                alone = [final.visible.strip()] if self._is_bare and stands_alone(final.visible) else []
                found = _one_of(final.marked or alone)
            case "label" | "exact_match":
                found = self._label(text, is_closed and self.kind == "label" and bool(self.labels))
            case "json_fields" | "json_schema":
                found = None if (value := last_value(text, dict)) is None else to_json(value)
            case "sql":
                found = query if _SQL.match(query := query_in(text)) else None
            case "python_tests":
                asked = to_json(row.get("prompt"))
                is_program = re.search(r"(?i)\b(?:stdin|standard input)\b", asked) and not row.get("entry_point")
                found = program_in(text) if is_program else code_in(text, str(row.get("entry_point") or asked))
                found = found if _is_python(found) else None
            case "tool_call":
                found = None if None in (calls := calls_made(text, turns)) else to_json(calls)
            case "rouge":
                found = final.part
            case _:
                found = _one_of(final.marked) if final.marked else final.part
        return (found or "").strip("\n").rstrip() or None

    def has_several(self, text: str) -> bool:
        """Whether the prediction joins marked answers that differ."""
        marked = final_answer(text).marked if self.kind in ("correctness", "cosine", None) else []
        return len(marked) > 1 and _one_of(marked) != marked[-1]

    def picked(self, text: str, choices: Sequence[str]) -> int | None:
        """The index of the one choice that a reply picks."""
        picks = picks_in(final_answer(text), choices)
        return min(set.intersection(*picks), default=None) if picks else None

    def _label(self, text: str, is_closed: bool) -> str | None:
        final = final_answer(text)
        if (key := label_key(whole_answer(final))) in self._spellings:
            return self._spellings[key]
        answers = (final.marked or [final.visible]) if self.kind == "label" else final.answers
        if len(keys := set(map(label_key, answers))) > 1:
            return None
        return self._spellings.get(keys.pop(), None if is_closed else answers[0].strip())


def _is_python(code: str) -> bool:
    """Whether this is a program or a function's body. A word or a number parses too, and is neither."""
    for whole in (textwrap.dedent(code), f"if 1:\n    {code.lstrip()}"):  # a body's first line may have lost its indent
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(whole)
            return any(not isinstance(each, ast.Expr) or isinstance(each.value, ast.Call) for each in tree.body)
    return False


def _one_of(answers: Sequence[str]) -> str | None:
    """The answer, if the others only restate it. Otherwise they are its parts, or a hedge, and all are kept."""
    if not 0 < len(answers) <= _MOST_ANSWERS:
        return None
    return answers[-1] if all(compare(each, answers[-1]) is True for each in answers[:-1]) else ", ".join(answers)
