"""`grpo.select="uniform"`: the prompts in their order, with DAPO's dynamic sampling if the recipe asks for it."""

import itertools
from dataclasses import replace

from kit.core.protocols import SamplingParams
from kit.data.splits import Prompts
from kit.recipe import GRPO
from kit.rollouts.collector import Collector, RolloutBatch
from kit.training.progress import Progress


class Uniform:
    def __init__(self, prompts: Prompts, collector: Collector, grpo: GRPO, progress: Progress) -> None:
        self._collector, self._grpo = collector, grpo
        self._rows = prompts.stream(progress.drawn)

    def next_round(self, count: int, progress: Progress) -> tuple[RolloutBatch, Progress]:
        collected = self._draw(count, progress.step, 0)
        for attempt in range(1, self._grpo.resample_tied + 1):
            if tied := sum(group.is_tied for group in collected.groups):
                collected = _with_tied_replaced(collected, self._draw(tied, progress.step, attempt))
        return collected, replace(progress, drawn=progress.drawn + count + len(collected.discarded))

    def _draw(self, count: int, step: int, attempt: int) -> RolloutBatch:
        grpo, rows = self._grpo, list(itertools.islice(self._rows, count))
        seed = self._collector.ranks.seed_for(grpo.seed, step, attempt)
        return self._collector.collect(rows, grpo.group_size, SamplingParams.of(grpo), seed)


def _with_tied_replaced(collected: RolloutBatch, fresh: RolloutBatch) -> RolloutBatch:
    replacements = iter(fresh.groups)
    return RolloutBatch(
        groups=[next(replacements) if group.is_tied else group for group in collected.groups],
        stats=collected.stats + fresh.stats,
        discarded=[*collected.discarded, *(group for group in collected.groups if group.is_tied)],
    )
