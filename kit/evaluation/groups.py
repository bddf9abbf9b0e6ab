"""What a set of sampled groups shows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kit.rewards.advantages import varies
from kit.rewards.scoring import mean

if TYPE_CHECKING:
    from kit.engine.rollouts import Group


def summarise(groups: Sequence["Group"]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    names = list(rollouts[0].scores)
    return {
        "reward": mean(rollout.reward for rollout in rollouts),
        "rewards": {name: mean(rollout.scores[name] for rollout in rollouts) for name in names},
        "varied": {name: mean(varies(r.scores[name] for r in group.rollouts) for group in groups) for name in names},
        "tied": mean(group.is_tied for group in groups),
        "cut_off": mean(rollout.cut_off for rollout in rollouts),
        "length": mean(len(rollout.ids) for rollout in rollouts),
        # The mean surprise of the sampled tokens estimates it, and costs nothing on either trainer.
        "entropy": mean(-log_prob for rollout in rollouts for log_prob in rollout.sampled or []),
    }
