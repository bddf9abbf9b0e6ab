"""A round: what one call to the sampler gives, cut into the batches of the next few steps."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kit.core.episodes import Group
from kit.recipe import GRPO
from kit.rewards.advantages import advantages


def groups_in_round(grpo: GRPO, step: int, steps_per_sample: int) -> int:
    """For `steps_per_sample` batches, or for as many as the run has steps left to use."""
    batches_left = math.ceil((grpo.steps - step) / grpo.num_iterations)
    return min(steps_per_sample, batches_left) * grpo.prompts_per_step


def in_batches(groups: Sequence[Group], size: int) -> list[list[Group]]:
    return [list(groups[start : start + size]) for start in range(0, len(groups), size)]


def with_advantages(batch: Sequence[Group], scaling: str) -> list[Group]:
    """A void episode has none, and no part in the others'."""
    rewards = [[episode.reward for episode in group.episodes if not episode.is_void] for group in batch]
    groups = []
    for group, values in zip(batch, advantages(rewards, scaling), strict=True):
        left = iter(values)
        episodes = [
            episode if episode.is_void else replace(episode, advantage=next(left)) for episode in group.episodes
        ]
        groups.append(Group(group.row, episodes))
    return groups
