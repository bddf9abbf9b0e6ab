"""Passes of a learner over a batch: in segments, in micro-batches, and shared between the ranks."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from kit.core.episodes import Episode, Top
from kit.core.protocols import Learner
from kit.core.ranks import Ranks
from kit.training.micro_batches import MicroBatcher
from kit.training.segments import Segments

T = TypeVar("T")


class Passes:
    def __init__(self, learner: Learner, ranks: Ranks, size: int, by_rows: bool, warn: Callable[[str], None]) -> None:
        self._learner, self._ranks, self.batcher = learner, ranks, MicroBatcher(learner, size, by_rows, warn)

    def log_probs(self, episodes: Sequence[Episode], of_reference: bool) -> dict[int, list[float]]:
        """Log-probabilities, by each episode's identity."""
        segments = Segments(episodes, self._learner)
        rows = self.over_ranks(lambda batches: self._learner.log_probs(batches, of_reference), segments.in_order)
        return segments.joined(rows, with_prompts=True)

    def grades(self, segments: Sequence[Episode], top_k: int) -> dict[int, list[tuple[float, Top]]]:
        """`Learner.grades`, by each segment's identity."""
        in_order = self._learner.in_order(segments)
        rows = self.over_ranks(lambda batches: self._learner.grades(batches, top_k), in_order)
        return dict(zip(map(id, in_order), rows, strict=True))

    def over_ranks(self, work: Callable[[list[list[Episode]]], list[T]], episodes: list[Episode]) -> list[T]:
        """Each rank works on a stretch of the episodes, so that neighbours stay together; all get every result."""
        size = math.ceil(len(episodes) / self._ranks.world_size)
        mine = episodes[self._ranks.rank * size : (self._ranks.rank + 1) * size]
        results = self.batcher.run(work, mine) if mine else []
        return [result for theirs in self._ranks.all_gather(results) for result in theirs]
