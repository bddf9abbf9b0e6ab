"""The stream of training rows, picked up where a run's progress left it."""

import itertools
from collections.abc import Sequence

from kit.core.episodes import Group, Row
from kit.data.splits import Prompts
from kit.training.progress import Progress, Started


class Rows:
    def __init__(self, prompts: Prompts, progress: Progress) -> None:
        held = [*progress.carried, *progress.selection.waiting]
        first = min((started.position for started in held), default=progress.drawn)
        self._stream = enumerate(prompts.stream(first), first)
        self._read_again = dict(itertools.islice(self._stream, progress.drawn - first))
        self.drawn = progress.drawn

    def draw(self) -> tuple[int, Row]:
        """The next row, and its position."""
        self.drawn += 1
        return next(self._stream)

    def restored(self, held: Sequence[Started]) -> list[Started]:
        """A checkpoint holds rows as JSON, so groups that are still to be scored get theirs from the data again."""
        return [
            Started(position, step, Group(self._read_again.get(position, group.row), group.episodes))
            for position, step, group in held
        ]
