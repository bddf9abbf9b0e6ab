"""Where a run stands between two steps. A checkpoint holds all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kit.core.episodes import Group
from kit.training.rate import Sensitivity


class Screened(NamedTuple):
    """A prompt's first few episodes."""

    position: int
    """Its row's, in the stream."""
    step: int
    """How many steps the policy that sampled them had taken."""
    group: Group


class Rest(NamedTuple):
    """How long a prompt that tied sits out, in passes over the data."""

    length: int = 0
    passes: int = 0
    """Those that are left."""
    has_varied: bool = False


@dataclass(frozen=True)
class Selection:
    """The state of `grpo.select="learnable"`."""

    waiting: Sequence[Screened] = ()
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

    @property
    def batch(self) -> list[Group]:
        """The next step's."""
        return self.batches[self.used % len(self.batches)]

    @property
    def is_first_use(self) -> bool:
        return self.used < len(self.batches)

    def advanced(self, num_iterations: int) -> "Progress":
        if self.used + 1 == len(self.batches) * num_iterations:
            return replace(self, step=self.step + 1, batches=(), used=0)
        return replace(self, step=self.step + 1, used=self.used + 1)
