"""The two halves of the held-out prompts: one picks weights and settings, and the other judges what was picked."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from kit.runs.folder import RunFolder
from kit.support.strict_json import to_json

Prompt = str
"""A hash that is the same in every run that held the prompt out."""
PickedOn = Literal["half", "all"] | None
"""The held-out prompts that had a say in some weights. Before 0.2.0, runs picked on them all."""
PICKING_SIZE = "held_out_prompts"
"""In metrics.jsonl, beside each held-out score that is of the picking half."""

_Row = TypeVar("_Row", bound=Mapping[str, Any])


def prompts_of(rows: Iterable[Mapping[str, Any]]) -> list[Prompt]:
    """Hash held-out rows, or the replies to them. The system prompt is a setting, and no part of the question."""
    seen: Counter[str] = Counter()
    prompts = []
    for row in rows:
        text = to_json([row["prompt"][-1], row.get("answer")])
        seen[text] += 1  # an environment's episodes may all start from one prompt
        prompts.append(hashlib.sha256(f"{text} {seen[text]}".encode()).hexdigest()[:16])
    return prompts


def picks(prompt: Prompt) -> bool:
    """Whether a prompt is in the picking half. Its own hash decides, so it is in the same half in every set."""
    return prompt < "8"


def half_of(rows: Sequence[_Row], *, picking: bool) -> list[_Row]:
    """The rows, or the replies, of the picking half or of the other."""
    return [row for row, prompt in zip(rows, prompts_of(rows), strict=True) if picks(prompt) == picking]


def picked_on(run: RunFolder, checkpoint: int | str | None = None) -> PickedOn:
    """Which held-out prompts picked a run's final weights or a checkpoint, or the weights that it started from.

    An evaluated step short of the last counts as picked however it is named, since its score was there to see.
    """
    info, metrics = run.info(), run.metrics()
    scored = {line["step"]: line for line in metrics if line.get("held_out") is not None}
    kept, evaluations = (info.picked.step, info.picked.evaluations) if info.picked else (None, 0)
    step = run.step_of(run.final_weights if checkpoint is None else run.weights(checkpoint))
    is_chosen = checkpoint == "best" or step == kept or (step in scored and step != metrics[-1]["step"])
    if is_chosen and max(len(scored), evaluations) > 1:
        return "half" if scored and all(PICKING_SIZE in line for line in scored.values()) else "all"
    return "half" if info.won_sweep or (info.parent and info.parent.was_picked) else None
