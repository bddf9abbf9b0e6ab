"""`kit data`, `kit check` and `kit plan`: looking at a recipe before training it."""

import contextlib
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kit.checks.findings import Check, Finding
from kit.checks.model_free import model_free
from kit.checks.sampled import with_samples
from kit.commands import plan_measure
from kit.commands.loaded_model import load_model
from kit.commands.preflight import chat_format_or_guess, prepare, resetter, start_judges
from kit.core.episodes import Row
from kit.core.protocols import Decoding
from kit.data.examples import notes_on, worked_examples
from kit.data.mapping.prompts import observed
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.splits import Prompts
from kit.planning.planner import Plan, gpu_for, make_plan, plan_to_run, require_a_prompt_each
from kit.planning.shapes import positions_of
from kit.recipe import Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.recipe.locations import is_local
from kit.rendering.chat_format import ChatFormat, Messages
from kit.rendering.tool_format import ToolFormat
from kit.rollouts.multi_turn import MultiTurn
from kit.support.arguments import refusing_bools
from kit.support.display import Block, Note, Shown, Table
from kit.support.errors import KitError, UsageError
from kit.support.gpu import GPU, named_gpu
from kit.support.log import quietly
from kit.support.text import shorten

_LENGTH_SAMPLE = 2000
_MOST_GPUS = 4096
_RESETS = 8  # each may be slow


@refusing_bools
def plan(
    recipe: RecipeLike,
    *,
    gpu: str | None = None,
    vram: float | None = None,
    measure: bool = False,
    gpus: int | None = None,
) -> Plan:
    """Whether a recipe fits this machine, a GPU by name, or so many GiB. It needs only config.json, and
    with `grpo.epochs` the data.

    `measure` also runs one worst-case step here, with random weights and at most that much memory.
    With `gpus`, the figures are for each of that many, with a training process on each.
    """
    recipe = load_recipe(recipe)
    if vram is not None and (gpu or not 0 < vram < 10_000):
        raise UsageError("Give either --gpu with a GPU's name, or --vram with its memory in GiB, such as 24.")
    if gpus is not None and not (isinstance(gpus, int) and 1 <= gpus <= _MOST_GPUS):
        raise UsageError(f"--gpus is how many GPUs train, from 1 to {_MOST_GPUS:,}; got {gpus!r}.")
    if measure and gpus not in (None, 1):
        raise UsageError("--measure runs one process, so it cannot answer for several. Leave out it or --gpus.")
    require_a_prompt_each(recipe, gpus or 1)
    wanted = named_gpu(gpu) if gpu else GPU("a GPU", vram) if vram else None
    if recipe.grpo.epochs:  # the hours depend on how much data there is
        prompts = Prompts(recipe, chat_format_or_guess(recipe)[0])
        recipe = recipe.replace(grpo=recipe.grpo.in_steps(prompts.training_size))
    planned = make_plan(recipe, wanted or gpu_for(recipe), gpus)
    return replace(planned, measured=plan_measure.measure(recipe, wanted)) if measure else planned


@refusing_bools
def check(recipe: RecipeLike, *, model: bool = True, groups: int = 8) -> Check:
    """Whether a recipe can learn. `model=False` tries the rewards and the data alone, with no weights."""
    recipe = load_recipe(recipe)
    if groups < 1:
        raise UsageError(f"The check needs at least one group; got {groups}.")
    if not model:
        chat, warnings = chat_format_or_guess(recipe)
        positions = None
        with contextlib.suppress(KitError):  # the warning above has said why
            positions = positions_of(recipe.model.name, recipe.model.revision)
        notes = [Finding("warning", None, warning) for warning in warnings]
        prompts = Prompts(recipe, chat, reset=resetter(recipe, chat))
        return Check([*notes, *_about_examples(recipe, chat, prompts), *model_free(recipe, prompts, chat, positions)])

    prepared = prepare(plan_to_run(recipe))
    findings = prepared.findings()
    with quietly(f"Loading {recipe.model.name}, and sampling {groups} groups..."):
        start_judges(recipe)
        loaded, grpo = load_model(prepared.plan, prepared.chat, prepared.adapter), recipe.grpo
        if prepared.adapter:
            loaded.policy.load(prepared.adapter)
        rows = prepared.prompts.first(groups)
        sampled = loaded.collector(recipe).collect(rows, grpo.group_size, Decoding.of(grpo), grpo.seed).groups
    return with_samples(findings, sampled, has_warm_start=bool(recipe.warm_start))


def _about_examples(recipe: Recipe, chat: ChatFormat, prompts: Prompts) -> list[Finding]:
    if not (recipe.warm_start and chat.backend):
        return []
    try:
        examples = worked_examples(recipe, chat, prompts.held_out, prompts.held_out_tasks)
    except KitError as error:  # the hub may only be out of reach
        is_sure = is_local((recipe.warm_start.data or recipe.data).source)
        return [Finding("error" if is_sure else "warning", None, str(error))]
    return [Finding("warning", None, note) for note in notes_on(examples)]


@dataclass(frozen=True)
class Preview(Shown):
    rows: Sequence[dict[str, Any]]
    dropped: dict[str, int]
    warnings: Sequence[str]
    counts: dict[str, int | None]
    tokens: dict[str, float]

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
        summary += [(f"dropped: {reason}", f"{count:,}") for reason, count in self.dropped.items()]
        summary.append(("tokens: shortest, median, longest", ", ".join(f"{n:g}" for n in self.tokens.values())))
        return [*blocks, Table(["prompts", ""], summary), *(Note(f"Warning: {w}", "yellow") for w in self.warnings)]


@refusing_bools
def preview(recipe: RecipeLike, *, rows: int | None = 3) -> Preview:
    """The first prompts as the model will see them (None: all), their lengths, and what was dropped."""
    recipe = load_recipe(recipe)
    chat, warnings = chat_format_or_guess(recipe)
    prompts = Prompts(recipe, chat, reset=resetter(recipe, chat))
    shown, tool_format = [], ToolFormat(chat)
    for row, is_held_out in itertools.islice(prompts.in_source_order(), rows):
        asked = _as_started(recipe, chat, row), row.get(TOOL_SCHEMAS)
        details = {
            "rendered": tool_format.render(*asked),
            "tokens": tool_format.length(*asked),
            "held_out": is_held_out,
        }
        shown.append({"prompt": row["prompt"], "answer": row.get("answer"), **details})
    sample = prompts.first(_LENGTH_SAMPLE if recipe.environment is None else _RESETS)
    lengths = [tool_format.length(_as_started(recipe, chat, row), row.get(TOOL_SCHEMAS)) for row in sample]
    return Preview(
        shown,
        dict(+prompts.dropped),
        [*warnings, *prompts.warnings],
        {"train": prompts.training_size, "held_out": len(prompts.held_out)},
        {"shortest": min(lengths), "median": statistics.median(lengths), "longest": max(lengths)},
    )


def _as_started(recipe: Recipe, chat: ChatFormat, row: Row) -> Messages:
    """The prompt with whatever the environment's `reset` adds."""
    if recipe.environment is None:
        return row["prompt"]
    with contextlib.closing(MultiTurn(recipe, chat)) as environment:
        return observed(row["prompt"], environment.start(row, 1)[0].observation)
