"""From a group's scores to its advantages."""

import statistics
from collections.abc import Sequence

from kit.core.episodes import ROUNDING, Scores
from kit.recipe import Bundle
from kit.rewards.scoring import mean, total

_STABILISER = 1e-4  # added to the standard deviation, as in TRL


def group_totals(bundle: Bundle, group: Sequence[Scores]) -> list[float]:
    """Weighted totals. An abstention takes the group's mean for that reward, so it gives no advantage."""
    means = {name: mean(scores[name] for scores in group) for name, _, _ in bundle}
    return [total(bundle, {n: means[n] if scores[n] is None else scores[n] for n in means}) for scores in group]


def advantages(groups: Sequence[Sequence[float]], scale: str) -> list[list[float]]:
    """Each total less its group's mean, over the group's or the batch's standard deviation, or over nothing."""
    everything = [value for totals in groups for value in totals]
    result = []
    for totals in groups:
        if len(totals) < 2:
            result.append([0.0] * len(totals))
            continue
        spread = 1.0 if scale == "none" else statistics.stdev(totals if scale == "group" else everything) + _STABILISER
        centre = statistics.fmean(totals)
        result.append([(value - centre) / spread if abs(value - centre) > ROUNDING else 0.0 for value in totals])
    return result
