"""An episode as JSON, for rollouts.jsonl, replies/ and checkpoints."""

import itertools
from typing import Any

from kit.core.episodes import Episode, Interaction

_STATE = {
    "prompt_ids": "prompt_ids", "ids": "completion_ids", "loss_mask": "loss_mask", "sampled": "sampler_log_probs",
    "old": "old_log_probs", "reference": "reference_log_probs", "advantages": "advantages", "messages": "messages",
    "stop_reason": "stop_reason", "images": "images", "rewards": "scores", "reward": "reward", "failures": "failures",
    "faults": "faults", "logged": "logged",
}  # fmt: skip
_TEACHER = ("teacher_weight", "teacher_log_probs", "teacher_top")


def record_of(episode: Episode, *, whole: bool = False) -> dict[str, Any]:
    """Serialise an episode for a reader; or `whole`, with its tokens, for `episode_from`."""
    record: dict[str, Any] = {"text": episode.text, "rewards": episode.scores, "reward": episode.reward}
    record |= {"cut_off": episode.is_truncated, "length": episode.length}
    record |= {"messages": episode.messages} if episode.is_conversation else {}
    if interaction := episode.interaction:
        record |= {"stop_reason": episode.stop_reason, "turns": episode.turns}
        record |= {"tool_calls": interaction.calls, "tool_errors": len(interaction.errors)}
        record |= {"observation": interaction.observation} if interaction.observation else {}
    if episode.is_agent:
        record |= {"forks": episode.forks, "broke_agent": episode.broke_agent}
    if episode.teacher_weight:
        record["distilled"] = True
    if episode.ages:
        record["ages"] = [[age, len(list(run))] for age, run in itertools.groupby(episode.ages)]
    if whole:
        record |= {key: getattr(episode, name) for key, name in _STATE.items()}
        record |= {name: getattr(episode, name) for name in _TEACHER if episode.teacher_weight}
        record["interaction"] = interaction and vars(interaction) | {"scores": {}}  # they are the episode's by now
    return record


def episode_from(record: dict[str, Any]) -> Episode:
    fields = {name: record[key] for key, name in _STATE.items()}
    fields |= {name: tuple(fields[name]) for name in ("images", "faults")}
    fields["forks"] = record.get("forks", [])
    fields |= {name: record[name] for name in _TEACHER if name in record}
    fields["ages"] = [age for age, count in record.get("ages", ()) for _ in range(count)]
    return Episode(**fields, interaction=record["interaction"] and Interaction(**record["interaction"]))
