"""The prompts that a run's weights were trained on: its own, its warm start's, and those of the runs before it."""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from kit.commands.preflight import chat_format_or_guess
from kit.commands.run import recorded_recipe
from kit.core.episodes import Row
from kit.data.conversations import as_conversations
from kit.data.seen_prompts import PromptSignature, RecipePromptFormat, signatures_of
from kit.data.splits import Prompts
from kit.evaluation.halves import PickedOn, half_of
from kit.recipe import Data, Recipe
from kit.recipe.loading import run_file
from kit.runs import files
from kit.runs.folder import Record, RunFolder
from kit.runs.snapshot import with_defaults
from kit.support.errors import KitError, UsageError
from kit.support.text import printable


def recorded_signatures(run: RunFolder, last_step: int | None = None) -> Iterator[PromptSignature]:
    """From what the folder holds. Nothing is executed, and no source is read."""
    yield from inherited_signatures(run)
    prompt_format = _prompt_format(run)
    for line in files.read_lines(run.rollouts_file):
        if "columns" in line and (last_step is None or line["step"] <= last_step):
            row = line["columns"] | {"prompt": line["prompt"], "answer": line["answer"]}
            yield from signatures_of(row, prompt_format, line.get("observation") or "")
    prompt_format = _prompt_format(run, of_warm_start=True)
    for line in files.read_lines(run.examples_file):
        for row in line["rows"]:
            yield from signatures_of(row, prompt_format)


def picking_marks(run: RunFolder, picked: PickedOn) -> Iterator[PromptSignature]:
    """The held-out prompts that picked some of a run's weights. An environment's are also known by `reset`'s text."""
    rows, replies = (run.held_out(), run.replies("before")) if picked else ([], [])
    if picked == "half":
        rows, replies = half_of(rows, picking=True), half_of(replies, picking=True)
    prompt_format = _prompt_format(run)
    yield from (signature for row in rows for signature in signatures_of(row, prompt_format))
    for row, reply in zip(rows, replies, strict=False):
        yield from signatures_of(row, prompt_format, reply.get("observation", ""))


def inherited_signatures(run: RunFolder) -> list[PromptSignature]:
    if not (parent := run.info().get("parent")):
        return []
    signatures = [PromptSignature(line["said"], line["columns"]) for line in files.read_lines(run.parent_prompts_file)]
    if len(signatures) != parent["marks"]:
        raise UsageError(f"{run.parent_prompts_file} is damaged or missing. Restore it from a copy.")
    return signatures


def unrecorded_signatures(run: RunFolder, warn: Callable[[str], None]) -> list[PromptSignature]:
    """Earlier releases did not record the warm start's prompts, so every row that it could have drawn counts."""
    name, stage = run.path.resolve().name, run.info()["recipe"]["warm_start"]
    if not any("columns" in line for line in files.read_lines(run.rollouts_file)):
        warn(f"{name} has lost its rollouts.jsonl, so some held-out prompts may be ones that it trained on.")
    if not stage or len({line["step"] for line in files.read_lines(run.examples_file)}) == stage["steps"]:
        return []
    try:
        prompt_format = _prompt_format(run, of_warm_start=True)
        return [signature for row in _possible_examples(run, stage) for signature in signatures_of(row, prompt_format)]
    except KitError as error:
        warn(f"The warm start of {name} cannot be read again, so some held-out prompts may have been in it.")
        print(printable(str(error)), file=sys.stderr)
        return []


def _possible_examples(run: RunFolder, stage: Record) -> list[Row]:
    recipe, record = recorded_recipe(run, trust_remote_code=False), _data_record(run, of_warm_start=True)
    source = record["source"]
    data = Data(**record | {"source": source or [], "map": None, "held_out_source": None, "held_out_split": None})
    if source is None or record["map"]:  # only its code knows the rows
        own = _executed(run)
        code = (own.warm_start and own.warm_start.data) or own.data
        data = data.replace(map=code.map, **({} if source else {"source": code.source}))
    data = data.replace(held_out=0, shuffle=False)
    data = as_conversations(data, stage["working"]) or data
    held_out = run.held_out()
    prompts = Prompts(recipe, chat_format_or_guess(recipe)[0], data, avoid=held_out)
    # A generator has no end, and the warm start passed over those of its rows that had no usable solution.
    return list(itertools.islice(prompts.stream(), prompts.training_size or 10 * stage["steps"] * stage["batch_size"]))


def _executed(run: RunFolder) -> Recipe:
    if not run.recipe_file.exists():
        raise UsageError(f"The data of {run.path} was made in a notebook or a script.")
    print(printable(f"Executing {run.recipe_file}, since only it knows its warm start's prompts."), file=sys.stderr)
    return run_file(run.recipe_file.resolve(), home=Path(run.info()["recipe"]["file"] or run.recipe_file).parent)


def _data_record(run: RunFolder, of_warm_start: bool) -> Record:
    record = with_defaults(run.info()["recipe"])
    return (of_warm_start and record["warm_start"] and record["warm_start"]["data"]) or record["data"]


def _prompt_format(run: RunFolder, of_warm_start: bool = False) -> RecipePromptFormat:
    info, record = run.info(), _data_record(run, of_warm_start)
    example, has_environment = info["recipe"]["data"]["example"], bool(info["recipe"].get("environment"))
    return RecipePromptFormat(info["system_prompt"], example, record["template"], record["prompt"], has_environment)
