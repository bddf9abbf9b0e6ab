"""The lines that a step adds to metrics.jsonl and rollouts.jsonl."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from kit.evaluation.groups import summarise
from kit.rewards.scoring import mean

if TYPE_CHECKING:
    from kit.engine.feeds import RolloutFeed
    from kit.engine.rollouts import Group


def step_metrics(groups: Sequence["Group"], feed: "RolloutFeed", seconds: float) -> dict[str, Any]:
    effort = feed.effort
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    metrics = summarise(groups) | {
        "sample_seconds": effort.sample_seconds,
        "score_seconds": effort.score_seconds,
        "update_seconds": seconds - effort.sample_seconds - effort.score_seconds,
        "tokens_per_second": effort.tokens / effort.sample_seconds if effort.tokens else None,
        "reward_failures": sum(len(rollout.failures) for rollout in rollouts),
        "replaced_groups": len(feed.discarded),
    }
    for name, value in rollouts[0].logged.items():
        if isinstance(value, int | float):
            metrics[f"logged/{name}"] = mean(rollout.logged.get(name) for rollout in rollouts)
    return metrics


def rollout_lines(step: int, groups: Sequence["Group"]) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        others = {name: value for name, value in group.row.items() if name not in ("prompt", "answer")}
        for position, rollout in enumerate(group.rollouts):
            yield {
                "step": step,
                "group": index,
                "prompt": group.row["prompt"],
                "answer": group.row.get("answer"),
                "text": rollout.text,
                "rewards": rollout.scores,
                "reward": rollout.reward,
                "advantage": rollout.advantage,
                "cut_off": rollout.cut_off,
                "length": len(rollout.ids),
                **({"logged": rollout.logged} if rollout.logged else {}),
                **({"columns": others} if position == 0 else {}),  # once a group, since they can be long
            }
