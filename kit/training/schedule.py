"""The learning-rate schedule: a linear warm-up, and then the decay that `grpo.lr_scheduler_type` names."""

import json
import math

from kit.recipe import GRPO


def share_of_peak(grpo: GRPO, step: int, steps: int) -> float:
    """The rate after `step` of `steps` steps, over the peak rate, as transformers' schedulers give it."""
    warmup = int(grpo.warmup_steps) if grpo.warmup_steps >= 1 else math.ceil(grpo.warmup_steps * steps)
    if step < warmup:
        return step / warmup
    done = (step - warmup) / max(steps - warmup, 1)
    if grpo.lr_scheduler_type == "cosine":
        options = grpo.passed_through.get("lr_scheduler_kwargs") or {}
        cycles = (json.loads(options) if isinstance(options, str) else options).get("num_cycles", 0.5)
        return (1 + math.cos(2 * math.pi * cycles * done)) / 2
    return 1 - done if grpo.lr_scheduler_type == "linear" else 1.0
