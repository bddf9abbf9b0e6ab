"""`grpo.select="uniform"`: the prompts in their order, with DAPO's dynamic sampling if the recipe asks for it."""

import itertools
from dataclasses import replace

from kit.core.protocols import SamplingParams
from kit.data.splits import Prompts
from kit.rollouts.collector import Collector, RolloutBatch
from kit.training.objective import Objective
from kit.training.progress import Progress


class Uniform:
    def __init__(self, prompts: Prompts, collector: Collector, objective: Objective, progress: Progress) -> None:
        self._collector, self._grpo, self._is_tied = collector, objective.grpo, objective.is_tied
        self._rows = prompts.stream(progress.drawn)

    def next_round(self, count: int, progress: Progress) -> tuple[RolloutBatch, Progress]:
        collected = self._draw(count, progress.step, 0)
        for attempt in range(1, self._grpo.resample_tied + 1):
            if any(tied := list(map(self._is_tied, collected.groups))):
                fresh = self._draw(sum(tied), progress.step, attempt)
                new, dropped = iter(fresh.groups), itertools.compress(collected.groups, tied)
                groups = [next(new) if drop else group for group, drop in zip(collected.groups, tied, strict=True)]
                collected = RolloutBatch(groups, collected.stats + fresh.stats, [*collected.discarded, *dropped])
        return collected, replace(progress, drawn=progress.drawn + count + len(collected.discarded))

    def _draw(self, count: int, step: int, attempt: int) -> RolloutBatch:
        grpo, rows = self._grpo, list(itertools.islice(self._rows, count))
        seed = self._collector.ranks.seed_for(grpo.seed, step, attempt)
        return self._collector.collect(rows, grpo.group_size, SamplingParams.of(grpo), seed)
