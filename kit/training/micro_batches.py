"""Splitting a batch into micro-batches, which shrink when memory runs out."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

from kit.core.episodes import Episode
from kit.core.protocols import Learner
from kit.support.errors import OutOfMemory

T = TypeVar("T")
SizeOf = Callable[[Sequence[Episode]], float]


class MicroBatcher:
    def __init__(self, learner: Learner, size: int, by_rows: bool, warn: Callable[[str], None]) -> None:
        """`size` counts completions of the longest length. Unless `by_rows`, more go in if they take no more room."""
        self.size, self._learner, self._warn = size, learner, warn
        self._size_of: SizeOf = len if by_rows else learner.size_of

    def run(self, work: Callable[[list[list[Episode]]], list[T]], episodes: list[Episode]) -> list[T]:
        """Call `work` on all the micro-batches. If memory runs out, drop the gradient and start again with less."""
        while True:
            micro_batches = filled(episodes, self.size, self._size_of)
            try:
                return work(micro_batches)
            except OutOfMemory:
                pass
            # Out here the exception, and every tensor that its frames held, is gone.
            self._learner.discard_gradient()
            self._warn(f"Ran out of memory, so {self._use_less(micro_batches)}. The gradient is the same.")

    def _use_less(self, micro_batches: list[list[Episode]]) -> str:
        if self._learner.start_checkpointing():
            return "gradient checkpointing is now on"
        if all(len(each) == 1 for each in micro_batches):
            raise OutOfMemory("Ran out of memory in the update, with one completion at a time.")
        largest = min(self.size, max(map(self._size_of, micro_batches)))
        if largest <= 1:
            self._size_of = len
        self.size = max(int(largest / 2), 1)
        return f"the micro-batch is now {self.size}"


def filled(episodes: list[Episode], size: float, size_of: SizeOf) -> list[list[Episode]]:
    """The episodes in order, as many to a micro-batch as stay within `size`, and at least one."""
    micro_batches = []
    while episodes:
        counts = range(1, len(episodes) + 1)
        count = max(bisect.bisect_right(counts, size, key=lambda count: size_of(episodes[:count])), 1)
        micro_batches.append(episodes[:count])
        episodes = episodes[count:]
    return micro_batches
