"""What sampling took, in counts that are the same on any hardware, and in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kit.core.episodes import Episode


@dataclass(frozen=True)
class SamplingStats:
    completions: int = 0
    tokens: int = 0
    """The model's own."""
    calls: int = 0
    """To the sampler, one after another: the turns of each round's longest episode."""
    decode_iterations: int | None = 0
    """Passes of the sampler over its batch, which are what a GPU's time goes by. None: the sampler cannot tell."""
    sample_seconds: float = 0.0
    """Until the last episode ended."""
    score_seconds: float = 0.0
    """After that: the part of scoring that sampling did not hide."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], iterations: int | None, seconds: float) -> "SamplingStats":
        turns = max((episode.turns for episode in episodes), default=0)
        return cls(len(episodes), sum(episode.length for episode in episodes), turns, iterations, seconds)

    def __add__(self, later: "SamplingStats") -> "SamplingStats":
        iterations = None
        if self.decode_iterations is not None and later.decode_iterations is not None:
            iterations = self.decode_iterations + later.decode_iterations
        return SamplingStats(
            self.completions + later.completions,
            self.tokens + later.tokens,
            self.calls + later.calls,
            iterations,
            self.sample_seconds + later.sample_seconds,
            self.score_seconds + later.score_seconds,
        )


def side_by_side(ranks: Sequence[SamplingStats]) -> SamplingStats:
    """Ranks sample at the same time, so the busiest one's calls and iterations are the round's."""
    busiest = max(ranks, key=lambda stats: (stats.decode_iterations or 0, stats.calls))
    return replace(
        busiest,
        completions=sum(stats.completions for stats in ranks),
        tokens=sum(stats.tokens for stats in ranks),
        sample_seconds=max(stats.sample_seconds for stats in ranks),
    )
