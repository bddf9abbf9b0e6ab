"""From a group's scores to its total rewards."""

from collections.abc import Sequence
from dataclasses import replace

from kit.core.episodes import Episode, Scores
from kit.recipe import Bundle
from kit.rewards.base import PART
from kit.rewards.scoring import mean, total


def with_worst_scores(bundle: Bundle, group: Sequence[Episode]) -> list[Episode]:
    """Give an episode that broke its agent each reward's worst: 0, or twice the group's lowest if that is less.

    Only to rank it last would teach nothing where every episode that the agent survives earns the same.
    """
    weights, worst = {name: weight for name, _, weight in bundle}, {}
    for name in {name: None for episode in group for name in episode.scores}:
        if scores := [score for episode in group if (score := episode.scores.get(name)) is not None]:
            is_cost = weights.get(name, weights.get(name.partition(PART)[0], 1.0)) < 0
            worst[name] = max(1.0, *scores) if is_cost else 2 * min(0.0, *scores)
    return [replace(episode, scores=episode.scores | worst) if episode.broke_agent else episode for episode in group]


def group_totals(bundle: Bundle, group: Sequence[Episode]) -> list[float]:
    """Weighted total rewards. An abstention takes the group's mean for that reward, so it gives no advantage."""
    own = [_with_parts_filled(episode, group) for episode in group]
    means = {name: mean(scores[name] for scores in own) for name, _, _ in bundle}
    filled = ({n: means[n] if scores[n] is None else scores[n] for n in means} for scores in own)
    return with_faults_last(group, [total(bundle, scores) for scores in filled])


def _with_parts_filled(episode: Episode, group: Sequence[Episode]) -> Scores:
    """An episode's scores, with the group's mean for each part that abstained, which its sum counted as 0."""
    scores = dict(episode.scores)
    for part in (name for name, score in episode.scores.items() if score is None and PART in name):
        if (counted := scores[owner := part.partition(PART)[0]]) is not None:
            scores[owner] = counted + (mean(other.scores.get(part) for other in group) or 0.0)
    return scores


def with_faults_last(group: Sequence[Episode], totals: Sequence[float]) -> list[float]:
    """Cap a reply that crashed a reward or the environment at the worst that did not, or the model would learn to."""
    pairs = list(zip(group, totals, strict=True))
    ranked = [(set(episode.faults), value) for episode, value in pairs if not episode.is_void]
    return [min([value, *(theirs for faults, theirs in ranked if set(each.faults) - faults)]) for each, value in pairs]
