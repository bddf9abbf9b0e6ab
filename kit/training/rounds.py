"""A round: what one call to the sampler gives, cut into the batches of the next few steps."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kit.core.episodes import Group, Row
from kit.core.protocols import Decoding
from kit.recipe import GRPO
from kit.rewards.advantages import advantages
from kit.training.collect import Collected, Collector


@dataclass(frozen=True)
class Progress:
    """All that the loop needs to go on from the end of a step."""

    step: int = 0
    drawn: int = 0
    """How many rows have been taken from the stream."""
    batches: Sequence[list[Group]] = ()
    """The round in hand. It is empty when the next step has to sample."""
    used: int = 0
    """How many steps that round has fed."""

    @property
    def batch(self) -> list[Group]:
        """The next step's."""
        return self.batches[self.used % len(self.batches)]

    @property
    def is_first_use(self) -> bool:
        return self.used < len(self.batches)

    def with_round(self, batches: Sequence[list[Group]], collected: Collected) -> "Progress":
        return Progress(self.step, self.drawn + len(collected.groups) + len(collected.discarded), batches)

    def advanced(self, num_iterations: int) -> "Progress":
        if self.used + 1 == len(self.batches) * num_iterations:
            return Progress(self.step + 1, self.drawn)
        return replace(self, step=self.step + 1, used=self.used + 1)


def collect_round(rows: Iterator[Row], collector: Collector, grpo: GRPO, step: int, steps_per_sample: int) -> Collected:
    """The groups for `steps_per_sample` batches, or for as many as the run has steps left to use."""
    collector.scorer.state.global_step = step
    collector.scorer.state.max_steps = grpo.steps

    def draw(count: int, attempt: int) -> Collected:
        seed = collector.ranks.seed_for(grpo.seed, step, attempt)
        return collector.collect(list(itertools.islice(rows, count)), grpo.group_size, Decoding.of(grpo), seed)

    batches_left = math.ceil((grpo.steps - step) / grpo.num_iterations)
    collected = draw(min(steps_per_sample, batches_left) * grpo.prompts_per_step, 0)
    for attempt in range(1, grpo.resample_tied + 1):
        if tied := sum(group.is_tied for group in collected.groups):
            collected = _with_tied_replaced(collected, draw(tied, attempt))
    return collected


def in_batches(groups: Sequence[Group], size: int) -> list[list[Group]]:
    return [list(groups[start : start + size]) for start in range(0, len(groups), size)]


def with_advantages(batch: Sequence[Group], scaling: str) -> list[Group]:
    """An episode whose environment broke has none, and no part in the others'."""
    rewards = [[episode.reward for episode in group.episodes if not episode.has_failed] for group in batch]
    groups = []
    for group, values in zip(batch, advantages(rewards, scaling), strict=True):
        left = iter(values)
        episodes = [
            episode if episode.has_failed else replace(episode, advantage=next(left)) for episode in group.episodes
        ]
        groups.append(Group(group.row, episodes))
    return groups


def _with_tied_replaced(collected: Collected, fresh: Collected) -> Collected:
    replacements = iter(fresh.groups)
    return Collected(
        groups=[next(replacements) if group.is_tied else group for group in collected.groups],
        sample_seconds=collected.sample_seconds + fresh.sample_seconds,
        score_seconds=collected.score_seconds + fresh.score_seconds,
        discarded=[*collected.discarded, *(group for group in collected.groups if group.is_tied)],
    )
