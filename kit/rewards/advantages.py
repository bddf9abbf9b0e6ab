"""From a group's scores to its advantages."""

import statistics
from collections.abc import Sequence

from kit.core.episodes import ROUNDING, Episode
from kit.recipe import Bundle
from kit.rewards.scoring import mean, total

_STABILISER = 1e-4  # added to the standard deviation, as in TRL


def group_totals(bundle: Bundle, group: Sequence[Episode]) -> list[float]:
    """Weighted total rewards.

    An abstention takes the group's mean for that reward, so it gives no advantage. A reply that made a reward or
    the environment fail gets no more than the worst reply that did not, or the model would learn to cause that.
    """
    means = {name: mean(episode.scores[name] for episode in group) for name, _, _ in bundle}
    filled = ({n: means[n] if each.scores[n] is None else each.scores[n] for n in means} for each in group)
    totals = [(each, total(bundle, scores)) for each, scores in zip(group, filled, strict=True)]
    ranked = [(each, value) for each, value in totals if not each.is_void]

    def capped(episode: Episode, value: float) -> float:
        return min([value, *(theirs for other, theirs in ranked if not set(episode.faults) <= set(other.faults))])

    return [capped(episode, value) for episode, value in totals]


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
