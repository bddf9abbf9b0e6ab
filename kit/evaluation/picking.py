"""A sweep's decisions. They rest on one half of the held-out prompts, which leaves the other to report on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kit.evaluation.intervals import paired_interval
from kit.evaluation.standings import Prompt, Scores, mean_of, shared_prompts

RUNGS = (0.25, 0.5)
"""The shares of its steps after which halving looks at a trial."""


class Halves(NamedTuple):
    picking: list[Prompt]
    reporting: list[Prompt]

    @classmethod
    def of(cls, prompts: Sequence[Prompt]) -> "Halves":
        """By hash, so that neither the data's order nor a score has a say."""
        ordered = sorted(prompts)
        return cls(ordered[: len(ordered) // 2], ordered[len(ordered) // 2 :])

    def scored_in(self, settings: Mapping[int, Sequence[Scores]]) -> "Halves":
        """Without the prompts that any of these trials has no score for."""
        scored = set(shared_prompts(scores for seeds in settings.values() for scores in seeds))
        return Halves(*([prompt for prompt in half if prompt in scored] for half in self))


def ranked(settings: Mapping[int, Sequence[Scores]], prompts: Sequence[Prompt]) -> list[int]:
    """From the best down. Of two that tie, the one that came first in the grid stays first."""
    return sorted(settings, key=lambda place: -mean_of(settings[place], prompts))


def clear_losers(settings: Mapping[int, Sequence[Scores]], halves: Halves) -> list[int]:
    """Those of the worse half whose interval lies below the leader, and whose every seed is behind its every seed."""
    if not (prompts := halves.scored_in(settings).picking):
        return []
    order = ranked(settings, prompts)

    def by_prompt(place: int) -> list[float]:
        return [mean_of(settings[place], [prompt]) for prompt in prompts]

    def by_seed(place: int) -> list[float]:
        return [mean_of([scores], prompts) for scores in settings[place]]

    leader, worse_half = order[0], order[(len(order) + 1) // 2 :]
    return [
        place
        for place in worse_half
        if paired_interval(by_prompt(leader), by_prompt(place))[1] < 0 and max(by_seed(place)) < min(by_seed(leader))
    ]
