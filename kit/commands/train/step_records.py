"""The lines that a step adds to metrics.jsonl and rollouts.jsonl."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kit.core.episodes import Group, episodes_of
from kit.evaluation.groups import summarise
from kit.rewards.scoring import mean
from kit.rollouts.collector import RolloutBatch
from kit.runs.episode_records import record_of
from kit.training.loop import Step


def update_metrics(step: Step) -> dict[str, Any]:
    update = dataclasses.asdict(step.update)
    update = {name: value for name, value in update.items() if value is not None or name not in ("kl", "teacher_kl")}
    return {"step": step.progress.step, **update, "seconds": step.seconds}


def step_metrics(step: Step) -> dict[str, Any]:
    collected, episodes = step.collected or RolloutBatch([]), episodes_of(step.groups)
    stats = collected.stats
    tied = [*collected.discarded, *filter(_teaches_nothing, collected.groups)]
    metrics = update_metrics(step) | summarise(step.groups)
    ages = [age for episode in episodes for age in itertools.compress(episode.ages, episode.loss_mask)]
    metrics |= {
        "token_age": sum(ages) / max(sum(episode.length for episode in episodes), 1),
        "max_token_age": max(ages, default=0),
        "sampled_completions": stats.completions,
        "sampled_tokens": stats.tokens,
        "tied_tokens": sum(episode.length for episode in episodes_of(tied)),
        "sampler_calls": stats.calls,
        "decode_iterations": stats.decode_iterations,
        "sample_seconds": stats.sample_seconds,
        "score_seconds": stats.score_seconds,
        "update_seconds": step.seconds - stats.sample_seconds - stats.score_seconds,
        "tokens_per_second": stats.tokens / stats.sample_seconds if stats.tokens else None,
        "reward_failures": sum(len(episode.failures) for episode in episodes if not episode.has_failed),
        "replaced_groups": len(collected.discarded),
    }
    if distilled := mean(bool(episode.teacher_weight) for episode in episodes):
        metrics["distilled"] = distilled
    for name, value in {name: value for episode in episodes for name, value in episode.logged.items()}.items():
        if isinstance(value, int | float):
            metrics[f"logged/{name}"] = mean(episode.logged.get(name) for episode in episodes)
    return metrics


def _teaches_nothing(group: Group) -> bool:
    return group.is_tied and not any(episode.teacher_weight for episode in group.episodes)


def gauges(metrics: dict[str, Any]) -> dict[str, float]:
    """A step's metrics as TensorBoard and its like take them."""
    flat = metrics | {f"rewards/{name}": value for name, value in metrics.get("rewards", {}).items()}
    return {name: value for name, value in flat.items() if isinstance(value, int | float) and name != "step"}


def rollout_lines(step: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for position, episode in enumerate(group.episodes):
            line = {"step": step, "group": index, "prompt": group.row["prompt"], "answer": group.row.get("answer")}
            line |= record_of(episode) | {"advantage": episode.advantage}
            if episode.logged:
                line["logged"] = episode.logged
            if position == 0:  # once a group, since they can be long
                line["columns"] = {name: value for name, value in group.row.items() if name not in ("prompt", "answer")}
            yield line
