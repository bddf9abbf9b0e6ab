"""Statistics of sampled groups: mean rewards, and the shares that are tied or truncated."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kit.core.episodes import Group, episodes_of, varies
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.recipe.environment import AGENT
from kit.rewards.scoring import mean

TRUNCATED_REMEDY = "Raise grpo.max_new_tokens, or ask for shorter replies and add rewards.overlong."


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    episodes = episodes_of(groups)
    names = {name: None for episode in episodes for name in episode.scores}
    if len(names) > 1 and all(e.is_agent and e.scores.get(AGENT) is None and AGENT not in e.failures for e in episodes):
        names.pop(AGENT, None)  # it left the scoring to the other rewards
    # The mean surprise of the sampled tokens estimates the entropy, and costs nothing on any backend.
    surprises = [
        -log_prob
        for episode in episodes
        for log_prob, is_own in zip(episode.sampler_log_probs, episode.loss_mask, strict=True)
        if is_own
    ]
    return {
        "reward": mean(e.reward for e in episodes if set(e.scores.values()) - {None}),
        "rewards": {name: mean(episode.scores.get(name) for episode in episodes) for name in names},
        "varied": {
            name: mean(varies(e.scores.get(name) for e in group.episodes) for group in groups) for name in names
        },
        "tied": mean(group.is_tied for group in groups),
        "cut_off": mean(episode.is_truncated for episode in episodes),
        "length": mean(episode.length for episode in episodes),
        "entropy": mean(surprises),
        **_interactions(groups),
    }


def _interactions(groups: Sequence[Group]) -> dict[str, Any]:
    episodes = episodes_of(groups)
    interactions = [episode.interaction for episode in episodes if episode.interaction]
    if not interactions:
        return {}
    reasons = Counter(episode.stop_reason for episode in episodes)
    summary: dict[str, Any] = {
        "turns": mean(episode.turns for episode in episodes),
        "stop_reasons": {reason: count / len(episodes) for reason, count in reasons.most_common()},
    }
    if has_agent := interactions[0].is_agent:
        summary["forked"] = mean(bool(episode.forks) for episode in episodes)
    if any(TOOL_SCHEMAS in group.row for group in groups) or (has_agent and any(i.calls for i in interactions)):
        summary["tool_calls"] = mean(interaction.calls for interaction in interactions)
        summary["tool_errors"] = mean(len(interaction.errors) for interaction in interactions)
    return summary
