"""The prompts that a run's weights were trained on: its own, its warm start's, and those of the runs before it."""

from collections.abc import Iterator

from kit.data.seen_prompts import PromptSignature, RecipePromptFormat, signatures_of
from kit.evaluation.halves import PickedOn, half_of
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.runs.migrate import redaction_warning
from kit.support.errors import UsageError


def recorded_signatures(run: RunFolder, last_step: int | None = None) -> Iterator[PromptSignature]:
    """The signatures of a run's seen prompts, from its folder. Nothing is executed, and no source is read."""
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
    if not (parent := run.info().parent):
        return []
    signatures = [PromptSignature(line["said"], line["columns"]) for line in files.read_lines(run.parent_prompts_file)]
    if len(signatures) != parent.marks:
        raise UsageError(f"{run.parent_prompts_file} is damaged or missing. Restore it from a copy.")
    return signatures


def gaps(run: RunFolder) -> list[str]:
    """A warning for each part of its training of which the run has no record. Only its held-out prompts are safe."""
    info, lost = run.info(), []
    prompts = [line["prompt"] for line in files.read_lines(run.rollouts_file) if "columns" in line]
    if not prompts or redaction_warning(info, prompts):
        lost.append("no whole rollouts.jsonl")
    if len({line["step"] for line in files.read_lines(run.examples_file)}) < info.warm_start_steps:
        lost.append("no record of its warm start's prompts")
    name = run.path.resolve().name
    return [f"{name} has {what}, so it may have trained on any prompt that it did not hold out." for what in lost]


def _prompt_format(run: RunFolder, of_warm_start: bool = False) -> RecipePromptFormat:
    info = run.info()
    recipe = info.recipe
    data = (of_warm_start and recipe.fixed_warm_start and recipe.fixed_warm_start.data) or recipe.data
    example, has_environment = recipe.data.example, bool(recipe.environment)
    return RecipePromptFormat(info.system_prompt, example, data.template, data.prompt, has_environment)
