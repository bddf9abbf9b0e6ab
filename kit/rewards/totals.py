"""From a group's scores to its total rewards."""

from collections.abc import Sequence

from kit.core.episodes import Episode
from kit.recipe import Bundle
from kit.rewards.scoring import mean, total


def group_totals(bundle: Bundle, group: Sequence[Episode]) -> list[float]:
    """Weighted total rewards. An abstention takes the group's mean for that reward, so it gives no advantage."""
    means = {name: mean(episode.scores[name] for episode in group) for name, _, _ in bundle}
    filled = ({n: means[n] if each.scores[n] is None else each.scores[n] for n in means} for each in group)
    return with_faults_last(group, [total(bundle, scores) for scores in filled])


def with_faults_last(group: Sequence[Episode], totals: Sequence[float]) -> list[float]:
    """Cap a reply that crashed a reward or the environment at the worst that did not, or the model would learn to."""
    pairs = list(zip(group, totals, strict=True))
    ranked = [(set(episode.faults), value) for episode, value in pairs if not episode.is_void]
    return [min([value, *(theirs for faults, theirs in ranked if set(each.faults) - faults)]) for each, value in pairs]
