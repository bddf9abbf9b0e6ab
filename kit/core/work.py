"""What sampling took, in counts that are the same on any hardware, and in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Work:
    completions: int = 0
    tokens: int = 0
    """The model's own."""
    calls: int = 0
    """To the sampler."""
    decode_iterations: int | None = 0
    """Passes of the sampler over its batch, which are what a GPU's time goes by. None: the sampler cannot tell."""
    sample_seconds: float = 0.0
    score_seconds: float = 0.0

    def __add__(self, later: "Work") -> "Work":
        iterations = None
        if self.decode_iterations is not None and later.decode_iterations is not None:
            iterations = self.decode_iterations + later.decode_iterations
        return Work(
            self.completions + later.completions,
            self.tokens + later.tokens,
            self.calls + later.calls,
            iterations,
            self.sample_seconds + later.sample_seconds,
            self.score_seconds + later.score_seconds,
        )


def side_by_side(ranks: Sequence[Work]) -> Work:
    """Ranks sample at the same time, so the busiest one's calls and iterations are the round's."""
    busiest = max(ranks, key=lambda work: (work.decode_iterations or 0, work.calls))
    return replace(
        busiest, completions=sum(work.completions for work in ranks), tokens=sum(work.tokens for work in ranks)
    )
