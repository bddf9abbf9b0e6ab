"""Scoring settings against each other: on the same prompts, by the same measure, over their seeds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kit.evaluation.halves import PickedOn, Prompt, picked_on, prompts_of
from kit.evaluation.intervals import interval_over_seeds
from kit.evaluation.pairs import Paired, Reply, Weights, headline_of, pair_headline
from kit.evaluation.results import Change, bounded_gain, is_fair
from kit.rewards.base import PART
from kit.runs.folder import RunFolder
from kit.runs.records import RewardRecord
from kit.runs.snapshot import differences

PICKED_ON_ALL = (
    "An earlier release picked some of these weights on all their held-out prompts, so their scores are optimistic, "
    "and show no gain or lead. Give `kit eval` other prompts with --data."
)

Rewards = Mapping[str, RewardRecord]


class Scores(NamedTuple):
    """One run's scored replies, and how to read its headline from them."""

    before: dict[Prompt, Reply]
    after: dict[Prompt, Reply]
    metric: str | None
    weights: Weights
    picked_on: PickedOn = None


def scores_of(run: RunFolder, metric: str | None, stage: str = "after") -> Scores | None:
    """A run's scores at a stage. None if it has not reached that stage, or too much of it went unscored."""
    before, after = run.replies("before"), run.replies(stage)
    prompts = prompts_of(before)
    if not after or prompts != prompts_of(after):
        return None
    old, new = (dict(zip(prompts, replies, strict=True)) for replies in (before, after))
    scores = Scores(old, new, metric, run.info().recipe.reward_weights, picked_on(run))
    return scores if is_fair(lined_up([scores], prompts)) else None


def measure_of(run: RunFolder) -> tuple[str | None, str | None]:
    """A finished run's metric, and the name of its headline."""
    metric, replies = (run.evaluation() or {}).get("metric"), run.replies("after")
    return metric, metric or (headline_of(replies[0]) if replies else None)


def rewards_behind(metric: str | None, headline: str, rewards: Rewards) -> Rewards:
    """The rewards that a headline depends on. Accuracy depends on none."""
    if metric:
        name = metric.partition(PART)[0]
        return {name: rewards[name].replace(weight=1)}
    return rewards if headline == "reward" else {}


def are_alike(ours: Rewards, theirs: Rewards) -> bool:
    """Whether two runs' rewards have the same code, options and weights."""
    old, new = ({"rewards": {name: reward.as_json() for name, reward in each.items()}} for each in (ours, theirs))
    return not differences(old, new)


def is_relative(rewards: Rewards) -> bool:
    """Whether scores are relative: a judge that compares has scored each run against its own start."""
    return any(reward.compares for reward in rewards.values())


def shared_prompts(runs: Iterable[Scores]) -> list[Prompt]:
    scored = [set(scores.after) for scores in runs]
    return sorted(set.intersection(*scored)) if scored else []


def lined_up(runs: Sequence[Scores], prompts: Sequence[Prompt]) -> Paired:
    """The runs' headline scores, as the stages "before 0", "after 0", "before 1" and so on."""
    stages = {
        f"{stage} {i}": [replies[prompt] for prompt in prompts]
        for i, scores in enumerate(runs)
        for stage, replies in (("before", scores.before), ("after", scores.after))
    }
    return pair_headline(stages, runs[0].metric, runs[0].weights)


def gain_over_seeds(seeds: Sequence[Scores], prompts: Sequence[Prompt]) -> Change | None:
    """A setting's gain from training. None if no prompt has all its scores."""
    if not (prompts and (paired := lined_up(seeds, prompts)).size):
        return None
    stages = {stage: [f"{stage} {i}" for i in range(len(seeds))] for stage in ("before", "after")}
    means = {stage: float(np.mean([paired.scores[name] for name in names])) for stage, names in stages.items()}
    return means | bounded_gain(
        paired, stages["before"], stages["after"], lambda old, new: interval_over_seeds(old, new, same_runs=True)
    )


def lead_over(
    other: Sequence[Scores], seeds: Sequence[Scores], prompts: Sequence[Prompt], over_seeds: bool = True
) -> Change | None:
    """One setting's final score less the other's. Without `over_seeds`, the interval covers the prompts alone."""
    if not (prompts and (paired := lined_up([*other, *seeds], prompts)).size):
        return None

    def interval(old: list[list[float]], new: list[list[float]]) -> tuple[float, float]:
        if not over_seeds:
            old, new = (np.mean(rows, axis=0, keepdims=True).tolist() for rows in (old, new))
        return interval_over_seeds(old, new, same_runs=False)

    names = [f"after {i}" for i in range(len(other) + len(seeds))]
    return bounded_gain(paired, names[: len(other)], names[len(other) :], interval)


def on_the_best(best: str, others: Sequence[tuple[str, Change | None]], fewest_seeds: int) -> list[str]:
    """Sentences on whether the best stands out. `others` has each other setting's label and its lead over the best."""
    close = [label for label, lead in others if not lead or lead["gain_high"] >= 0]
    sentences = []
    if close:
        more = f", nor from {len(close) - 1} more" if len(close) > 1 else ""
        sentences.append(
            f"The best, {best}, cannot be told from {close[0]}{more}. "
            "More seeds or held-out prompts would narrow the intervals."
        )
    elif others:
        sentences.append(f"The best, {best}, is clearly ahead of the rest.")
    if fewest_seeds == 1:
        sentences.append(
            "Where a setting has one seed, its intervals cover the choice of prompts, not that seed's luck."
        )
    return sentences
