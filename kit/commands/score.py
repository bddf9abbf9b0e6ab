"""`kit score`: a recipe's rewards on completions that exist already."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kit.commands.preflight import chat_format_or_guess
from kit.core.episodes import Message, Row
from kit.data.ambiguity import Doubts
from kit.data.data_warnings import about_golds
from kit.data.mapping.columns import cell, expected_names, named, optional_columns
from kit.data.mapping.messages import turns_of
from kit.data.mapping.prompts import observed
from kit.data.mapping.questions import Reader
from kit.data.mapping.tool_schemas import schemas_in, tools_column
from kit.data.readers import sources
from kit.recipe import Data, Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.rendering.chat_format import ChatFormat, Messages
from kit.rendering.tool_format import ToolFormat
from kit.rewards.base import Batch, content_of
from kit.rewards.calling import require_columns
from kit.rewards.scoring import Scorer, mean, total
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.display import Block, Note, Shown, Table, number
from kit.support.errors import Dropped, UsageError

_TEXT_COLUMNS = ("completion", "text", "reply", "response", "output")
_AT_ONCE = 256
_LENGTH, _TURNS, _EARNED = "sampled length", "sampled turns", "recorded scores"  # kept in a row until it is scored


@dataclass(frozen=True)
class Rescored(Shown):
    rows: Sequence[dict[str, Any]]
    """For each completion: `rewards` by name, their weighted total `reward`, and any `failures`."""
    warnings: Sequence[str]

    @property
    def means(self) -> dict[str, float | None]:
        return {name: mean(row["rewards"][name] for row in self.rows) for name in self.rows[0]["rewards"]}

    def as_json(self) -> dict[str, Any]:
        return {"n": len(self.rows), "means": self.means, "rows": list(self.rows), "warnings": list(self.warnings)}

    def _blocks(self) -> Sequence[Block]:
        table = [
            (name, number(value), str(sum(row["rewards"][name] is None for row in self.rows)))
            for name, value in self.means.items()
        ]
        table.append(("total", number(mean(row["reward"] for row in self.rows)), ""))
        notes = [Note(f"Warning: {warning}", "yellow") for warning in self.warnings]
        return [Table(["reward", f"mean of {len(self.rows):,}", "abstained"], table), *notes]


def score(recipe: RecipeLike, completions: Any) -> Rescored:
    """Score a run's rollouts, or any data source with a `completion` column, with a recipe's rewards."""
    recipe = load_recipe(recipe)
    warnings: dict[str, None] = {}
    is_run = hasattr(completions, "__fspath__") or isinstance(completions, str)
    if is_run and Path(completions).is_dir():
        rows = list(_rollouts(RunFolder.open(completions)))
    else:
        rows = list(_listed(recipe, Data(completions), warnings))
    if not rows:
        raise UsageError("There are no completions to score.")
    require_columns(recipe, {name for row, _ in rows for name in row})
    chat, _ = chat_format_or_guess(recipe)
    scorer, results = Scorer(recipe.rewards, recipe.grpo.reward_timeout), []
    for start in range(0, len(rows), _AT_ONCE):
        chunk, texts = zip(*rows[start : start + _AT_ONCE], strict=True)
        ids = [_token_ids(row, chat.rough_ids(text)) for row, text in zip(chunk, texts, strict=True)]
        turns = [row.pop(_TURNS, None) or [_as_turn(text, row, chat)] for row, text in zip(chunk, texts, strict=True)]
        earned = [row.pop(_EARNED, {}) for row in chunk]
        batch = replace(Batch.of(chunk, texts, ids), turns=turns, is_multi_turn=recipe.is_multi_turn)
        for scored in scorer(replace(batch, environment_scores=earned if recipe.environment or recipe.agent else None)):
            results.append(
                {"rewards": scored.scores, "reward": total(recipe.rewards, scored.scores), "failures": scored.failures}
            )
            warnings |= {f"{name} failed: {reason}": None for name, reason in scored.failures.items()}
    return Rescored(results, list(warnings)[:10])


def _as_turn(text: str, row: Row, chat: ChatFormat) -> Message:
    """A completion as a message with its tool calls, which may be in the model's own format."""
    turn: Message = {"role": "assistant", "content": text}
    if chat.backend and not chat.is_encoder_decoder and (tools := schemas_in(cell(row, tools_column([row])))):
        tool_format = ToolFormat(chat)
        read = tool_format.read(tool_format.ended(text), "", tools)
        turn |= {"tool_calls": read.message["tool_calls"]} if "tool_calls" in read.message else {}
    return turn


def _token_ids(row: Row, encoded: list[int]) -> list[int]:
    """Token ids of a rollout's recorded length, which counts the end of turn and which length rewards need."""
    length = row.pop(_LENGTH, len(encoded))
    return row.pop("completion_ids", None) or (encoded + [0] * length)[:length]


def _rollouts(run: RunFolder) -> Iterator[tuple[Row, str]]:
    columns: Row = {}
    for line in files.read_lines(run.rollouts_file):
        columns = line.get("columns", columns)
        gold = {} if line["answer"] is None else {"answer": line["answer"]}
        recorded = {_LENGTH: line["length"], _TURNS: line.get("messages"), _EARNED: line["rewards"]}
        if line.get("stop_reason") != "failed":
            prompt = observed(line["prompt"], line.get("observation", ""))
            yield columns | gold | recorded | {"prompt": prompt}, line["text"]


def _listed(recipe: Recipe, data: Data, warnings: dict[str, None]) -> Iterator[tuple[Row, str]]:
    rows = list(sources.read(data, expected_names(recipe.data) | set(_TEXT_COLUMNS), warnings.setdefault))
    completions = [_pop_completion(row) for row in rows]
    alike: dict[frozenset[str], list[Row]] = {}
    for row in rows:
        alike.setdefault(frozenset(row), []).append(row)
    readers = {
        names: Reader(recipe, recipe.data, optional_columns(recipe.data, sample), sample)
        for names, sample in alike.items()
    }
    for reader in readers.values():
        if recipe.data.answer is None and reader.columns.answer != "answer":
            Doubts(recipe, reader, {}, reader.sample).require_one_gold()
    warnings |= {warning: None for reader in readers.values() for warning in about_golds(reader)}
    for row, (text, turns) in zip(rows, completions, strict=True):
        yield _as_in_training(readers[frozenset(row)], row, text) | {_TURNS: turns}, text


def _pop_completion(row: Row) -> tuple[str, Messages | None]:
    """Take out a row's completion: its text, which is the model's last turn; and its turns, if it is a chat."""
    present = list(row)
    wanted = next((name for name in _TEXT_COLUMNS if name in map(str.lower, present)), _TEXT_COLUMNS[0])
    text = row.pop(named(wanted, present, "kit score"))
    if not isinstance(text, list):
        return "" if text is None else str(text), None
    try:
        turns = turns_of(text)
    except Dropped:  # parts, which have no roles
        return "".join(map(content_of, text)), None
    own = [content_of(given) for given, turn in zip(text, turns, strict=True) if turn["role"] == "assistant"]
    return "".join(own if len(own) == len(turns) else own[-1:]), turns


def _as_in_training(reader: Reader, row: Row, completion: str) -> Row:
    try:
        question = reader.question(row)
    except Dropped as reason:
        raise UsageError(f"A row cannot be scored: {reason}.") from None
    if question.reply == completion.strip():  # the chat ends in the completion, which is not its own gold
        question = question._replace(reply=None)
    column = reader.columns.answer
    scored = row | ({"answer": cell(row, column)} if column else {})
    with contextlib.suppress(Dropped):  # every row is scored, and a reward abstains where the gold is of no use
        scored |= reader.for_rewards(row, question)
    return scored | {"prompt": question.worded(question.text)}
