"""Where a run stands between two steps. A checkpoint holds all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kit.core.episodes import Episode, Group
from kit.training.rate import Sensitivity


class Started(NamedTuple):
    """A group that a later round will finish."""

    position: int
    """Its row's, in the stream."""
    step: int
    """How many steps the policy had taken when it began."""
    group: Group

    def aged(self) -> "Started":
        return self._replace(group=self.group.map(Episode.aged))


class Rest(NamedTuple):
    """How long a prompt that tied sits out, in passes over the data."""

    length: int = 0
    passes: int = 0
    """Those that are left."""
    has_varied: bool = False


@dataclass(frozen=True)
class Selection:
    """The state of `grpo.select="learnable"`."""

    waiting: Sequence[Started] = ()
    """Those whose rewards varied, newest first."""
    rests: Mapping[str, Rest] = field(default_factory=dict)
    """By a digest of the row."""
    screened: float = 0.0
    varied: float = 0.0
    """These two count prompts, with less weight on earlier calls."""


@dataclass(frozen=True)
class Progress:
    step: int = 0
    drawn: int = 0
    """How many rows have been taken from the stream."""
    batches: Sequence[list[Group]] = ()
    """The round in hand. It is empty when the next step has to sample."""
    used: int = 0
    """How many steps that round has fed."""
    selection: Selection = field(default_factory=Selection)
    sensitivity: Sensitivity = field(default_factory=Sensitivity)
    carried: Sequence[Started] = ()
    """The groups that are under way, oldest first, with their unfinished replies."""

    @property
    def batch(self) -> list[Group]:
        """The next step's."""
        return self.batches[self.used % len(self.batches)]

    @property
    def is_first_use(self) -> bool:
        return self.used < len(self.batches)

    def with_batch(self, batch: list[Group]) -> "Progress":
        place = self.used % len(self.batches)
        return replace(self, batches=[*self.batches[:place], batch, *self.batches[place + 1 :]])

    def advanced(self, num_iterations: int) -> "Progress":
        """The progress after one more step, which ages every token that has not been trained on yet."""
        used = self.used + 1
        unused = [[group.map(Episode.aged) for group in batch] for batch in self.batches[used:]]
        is_spent = used == len(self.batches) * num_iterations
        return replace(
            self,
            step=self.step + 1,
            batches=() if is_spent else [*self.batches[:used], *unused],
            used=0 if is_spent else used,
            selection=replace(self.selection, waiting=tuple(map(Started.aged, self.selection.waiting))),
            carried=tuple(map(Started.aged, self.carried)),
        )
