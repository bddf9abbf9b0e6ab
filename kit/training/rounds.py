"""A round: what one call to the sampler gives, cut into the batches of the next few steps."""

import math
from collections.abc import Sequence

from kit.core.episodes import Group
from kit.recipe import GRPO


def groups_in_round(grpo: GRPO, step: int, steps_per_sample: int) -> int:
    """For `steps_per_sample` batches, or for as many as the run has steps left to use."""
    batches_left = math.ceil((grpo.steps - step) / grpo.num_iterations)
    return min(steps_per_sample, batches_left) * grpo.prompts_per_step


def in_batches(groups: Sequence[Group], size: int) -> list[list[Group]]:
    return [list(groups[start : start + size]) for start in range(0, len(groups), size)]
