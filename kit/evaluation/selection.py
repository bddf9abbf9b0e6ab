"""Selection among settings, on the picking half of the held-out prompts, which leaves the other to report on."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kit.evaluation.halves import Prompt, picks
from kit.evaluation.ranking import Scores, lead_over, lined_up
from kit.support.errors import UsageError

RUNGS = (0.25, 0.5)
"""The shares of its steps after which halving looks at a trial."""


class Halves(NamedTuple):
    picking: list[Prompt]
    reporting: list[Prompt]

    @classmethod
    def of(cls, prompts: Sequence[Prompt]) -> "Halves":
        """Split prompts into halves, for a sweep or `eval.patience`, which need both."""
        halves = cls(sorted(filter(picks, prompts)), sorted(prompt for prompt in prompts if not picks(prompt)))
        if not all(halves):
            raise UsageError(
                "Sweeps and eval.patience pick on half of the held-out prompts and judge on the rest. Of these "
                f"{len(prompts)}, none falls in one of the halves. Raise data.held_out."
            )
        return halves


def ranked(settings: Mapping[int, Sequence[Scores]], prompts: Sequence[Prompt]) -> dict[int, list[float]]:
    """The settings from the best down, with each seed's mean score. Of two that tie, the first stays first.

    An unscored prompt counts as the worst, so that failing on hard ones wins nothing. Empty if none has a score.
    """
    runs = [scores for seeds in settings.values() for scores in seeds]
    if not (runs and prompts and (low := lined_up(runs, prompts).low)["after 0"]):
        return {}
    means = (statistics.fmean(low[f"after {i}"]) for i in range(len(runs)))
    by_seed = {place: [next(means) for _ in seeds] for place, seeds in settings.items()}
    return dict(sorted(by_seed.items(), key=lambda item: -statistics.fmean(item[1])))


def clear_losers(settings: Mapping[int, Sequence[Scores]], halves: Halves) -> list[int]:
    """The worse half's settings whose interval lies below the leader, and whose every seed is behind its every seed."""
    order = list(by_seed := ranked(settings, halves.picking))
    return [
        place
        for place in order[(len(order) + 1) // 2 :]
        if (lead := lead_over(settings[order[0]], settings[place], halves.picking, over_seeds=False))
        and lead["gain_high"] < 0
        and max(by_seed[place]) < min(by_seed[order[0]])
    ]
