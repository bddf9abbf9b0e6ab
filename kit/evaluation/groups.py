"""What a set of sampled groups shows."""

from collections.abc import Sequence
from typing import Any

from kit.core.episodes import Group, episodes_of, varies
from kit.rewards.scoring import mean


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    episodes = episodes_of(groups)
    names = {name: None for episode in episodes for name in episode.scores}
    # The mean surprise of the sampled tokens estimates the entropy, and costs nothing on any backend.
    surprises = [
        -log_prob
        for episode in episodes
        for log_prob, is_own in zip(episode.sampler_log_probs, episode.loss_mask, strict=True)
        if is_own
    ]
    return {
        "reward": mean(episode.reward for episode in episodes),
        "rewards": {name: mean(episode.scores.get(name) for episode in episodes) for name in names},
        "varied": {
            name: mean(varies(e.scores.get(name) for e in group.episodes) for group in groups) for name in names
        },
        "tied": mean(group.is_tied for group in groups),
        "cut_off": mean(episode.is_truncated for episode in episodes),
        "length": mean(episode.length for episode in episodes),
        "entropy": mean(surprises),
    }
