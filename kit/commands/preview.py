"""`kit data`: a recipe's prompts as the model will see them."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kit.commands.preflight import chat_format_or_guess, proved_prompts
from kit.core.episodes import ENVIRONMENT, Row
from kit.data.hint_survey import survey
from kit.data.mapping.prompts import observed
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.recipe import Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.rendering.chat_format import ChatFormat, Messages
from kit.rendering.tool_format import ToolFormat
from kit.rollouts.multi_turn import MultiTurn
from kit.support.arguments import refusing_bools
from kit.support.display import Block, Note, Shown, Table
from kit.support.text import shorten

_LENGTH_SAMPLE = 2000
_RESETS = 8  # each may be slow


@dataclass(frozen=True)
class Preview(Shown):
    rows: Sequence[dict[str, Any]]
    dropped: dict[str, int]
    warnings: Sequence[str]
    counts: dict[str, int | None]
    tokens: dict[str, float]
    tried: int
    """The number of rows that the rewards were proved on."""

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))

    def _blocks(self) -> Sequence[Block]:
        blocks: list[Block] = []
        for row in self.rows:
            heading = f"{row['tokens']} tokens{', held out' if row['held_out'] else ''}"
            gold = "" if row["answer"] is None else f", gold: {shorten(str(row['answer']), 200)}"
            blocks += [Note(heading + gold, "bold"), row["rendered"]]
        train = "generated as it goes" if self.counts["train"] is None else f"{self.counts['train']:,}"
        summary = [("to train on", train), ("held out", f"{self.counts['held_out']:,}")]
        summary += [("tried on the reward", f"{self.tried:,}")] * bool(self.tried)
        summary += [(f"dropped: {reason}", f"{count:,}") for reason, count in self.dropped.items()]
        summary.append(("tokens: shortest, median, longest", ", ".join(f"{n:g}" for n in self.tokens.values())))
        return [*blocks, Table(["prompts", ""], summary), *(Note(f"Warning: {w}", "yellow") for w in self.warnings)]


@refusing_bools
def preview(recipe: RecipeLike, *, rows: int | None = 3) -> Preview:
    """The first prompts as the model will see them (None: all), their lengths, and what was dropped."""
    recipe = load_recipe(recipe)
    chat, warnings = chat_format_or_guess(recipe)
    prompts = proved_prompts(recipe, chat)
    if hints := survey(recipe, chat, prompts):
        warnings += hints.warnings
    shown, tool_format = [], ToolFormat(chat)
    failures: list[str] = []
    for row, is_held_out in itertools.islice(prompts.in_source_order(), rows):
        asked = _as_started(recipe, chat, row, failures), row.get(TOOL_SCHEMAS)
        details = {
            "rendered": tool_format.render(*asked),
            "tokens": tool_format.length(*asked),
            "held_out": is_held_out,
        }
        shown.append({"prompt": row["prompt"], "answer": row.get("answer"), **details})
    sample = prompts.first(_LENGTH_SAMPLE if recipe.environment is None else _RESETS)
    lengths = [tool_format.length(_as_started(recipe, chat, row, failures), row.get(TOOL_SCHEMAS)) for row in sample]
    return Preview(
        shown,
        dict(+prompts.dropped),
        [*warnings, *prompts.warnings, *filter(None, [prompts.proof.error]), *failures[:1]],
        {"train": prompts.training_size, "held_out": len(prompts.held_out)},
        {"shortest": min(lengths), "median": statistics.median(lengths), "longest": max(lengths)},
        prompts.proof.tried,
    )


def _as_started(recipe: Recipe, chat: ChatFormat, row: Row, failures: list[str]) -> Messages:
    """The prompt with whatever the environment's `reset` adds. If that fails, the reason joins `failures`."""
    if recipe.environment is None:
        return row["prompt"]
    episode = MultiTurn(recipe, chat).at_start(row, lambda episode: episode)
    if episode.has_failed:
        failures.append(f"The environment failed to start an episode: {episode.failures[ENVIRONMENT]}")
    return observed(row["prompt"], episode.observation)
