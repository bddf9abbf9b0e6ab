"""`grpo.select="uniform"`: the prompts in their order, with DAPO's dynamic sampling if the recipe asks for it.

With `steps_per_sample` above 1, more groups start than a step needs. The round ends when a step's worth have ended,
and the rest are carried over the update, as in APRIL (arXiv 2509.18521). Every group that starts is trained on.
"""

import itertools
from dataclasses import replace

from kit.core.episodes import Group
from kit.core.protocols import SamplingParams
from kit.data.splits import Prompts
from kit.rollouts.collector import Collector, Enough, RolloutBatch
from kit.training.objective import Objective
from kit.training.progress import Progress, Started
from kit.training.rows import Rows


class Uniform:
    def __init__(
        self, prompts: Prompts, collector: Collector, objective: Objective, steps_per_sample: int, progress: Progress
    ) -> None:
        self._collector, self._grpo, self._is_tied = collector, objective.grpo, objective.is_tied
        self._rows = Rows(prompts, progress)
        self._longest_wait = steps_per_sample * self._grpo.num_iterations

    def next_round(self, count: int, progress: Progress) -> tuple[RolloutBatch, Progress]:
        """With `count` groups under way, sample until a step's worth have ended. Returns whole steps' worth."""
        size, held = self._grpo.settled_prompts, self._rows.restored(progress.carried)
        held += [self._start(progress.step) for _ in range(count - len(held))]
        going = [started for started in held if not started.group.has_ended]
        overdue = sum(progress.step - started.step > self._longest_wait for started in going)
        sampled = self._sample(going, progress.step, 0, Enough(size - (len(held) - len(going)), overdue))

        grown = iter(sampled.groups)
        held = [started if started.group.has_ended else started._replace(group=next(grown)) for started in held]
        ended = [started for started in held if started.group.has_ended]
        taken = {started.position: started.group for started in ended[: min(len(ended), count) // size * size]}
        collected = self._without_ties(RolloutBatch([*taken.values()], sampled.stats), progress.step)
        carried = [started for started in held if started.position not in taken]
        return collected, replace(progress, drawn=self._rows.drawn, carried=carried)

    def _without_ties(self, collected: RolloutBatch, step: int) -> RolloutBatch:
        for attempt in range(1, self._grpo.resample_tied + 1):
            if any(tied := list(map(self._is_tied, collected.groups))):
                fresh = self._sample([self._start(step) for _ in range(sum(tied))], step, attempt)
                new, dropped = iter(fresh.groups), itertools.compress(collected.groups, tied)
                groups = [next(new) if drop else group for group, drop in zip(collected.groups, tied, strict=True)]
                collected = RolloutBatch(groups, collected.stats + fresh.stats, [*collected.discarded, *dropped])
        return collected

    def _start(self, step: int) -> Started:
        position, row = self._rows.draw()
        return Started(position, step, Group(row, []))

    def _sample(self, going: list[Started], step: int, attempt: int, enough: Enough | None = None) -> RolloutBatch:
        grpo, seed = self._grpo, self._collector.ranks.seed_for(self._grpo.seed, step, attempt)
        wanted = [(started.group, grpo.group_size) for started in going]
        return self._collector.grow(wanted, SamplingParams.of(grpo), seed, enough)
