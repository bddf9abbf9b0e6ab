"""Scoring settings against each other: on the same prompts, by the same measure, over their seeds."""

import hashlib
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kit.evaluation.intervals import interval_over_seeds
from kit.evaluation.pairs import Paired, headline_of, pair_headline
from kit.evaluation.results import Change, is_fair
from kit.rewards.base import PART
from kit.runs.files import to_json
from kit.runs.folder import Record, RunFolder

Prompt = str
"""A hash that is the same in every run that held the prompt out."""


class Scores(NamedTuple):
    """One run's headline scores."""

    before: dict[Prompt, float]
    after: dict[Prompt, float]


def prompts_of(rows: Iterable[Mapping[str, Any]]) -> list[Prompt]:
    """Of held-out rows, or of the replies to them. The system prompt is a setting, and no part of the question."""
    seen: Counter[str] = Counter()
    prompts = []
    for row in rows:
        text = to_json([row["prompt"][-1], row.get("answer")])
        seen[text] += 1  # an environment's episodes may all start from one prompt
        prompts.append(hashlib.sha256(f"{text} {seen[text]}".encode()).hexdigest()[:16])
    return prompts


def scores_of(run: RunFolder, metric: str | None, stage: str = "after") -> Scores | None:
    """None if the run has not reached that stage, or too much of it went unscored."""
    before, after = run.replies("before"), run.replies(stage)
    prompts = prompts_of(before)
    if not after or prompts != prompts_of(after):
        return None
    scores, lost = Scores({}, {}), 0
    for prompt, old, new in zip(prompts, before, after, strict=True):
        paired = pair_headline({"before": [old], "after": [new]}, metric)
        lost += paired.lost
        if paired.size:
            scores.before[prompt], scores.after[prompt] = paired.scores["before"][0], paired.scores["after"][0]
    return scores if is_fair(Paired({"after": list(scores.after.values())}, lost)) else None


def measure_of(run: RunFolder) -> tuple[str | None, str | None]:
    """A finished run's metric, and the name of its headline."""
    metric, replies = (run.evaluation() or {}).get("metric"), run.replies("after")
    return metric, metric or (headline_of(replies[0]) if replies else None)


def rewards_behind(metric: str | None, headline: str, rewards: Record) -> Record:
    """The part of a recipe's record that a headline depends on. Accuracy depends on no reward."""
    if metric:
        name = metric.partition(PART)[0]
        return {"rewards": {name: rewards[name] | {"weight": 1}}}
    return {"rewards": rewards if headline == "reward" else {}}


def is_relative(rewards: Record) -> bool:
    """A judge that compares has scored each run against its own start."""
    return "compare=True" in str(rewards)


def shared_prompts(runs: Iterable[Scores]) -> list[Prompt]:
    scored = [set(scores.after) for scores in runs]
    return sorted(set.intersection(*scored)) if scored else []


def mean_of(seeds: Sequence[Scores], prompts: Sequence[Prompt], stage: str = "after") -> float:
    return statistics.fmean(score for row in _rows(seeds, prompts, stage) for score in row)


def gain_over_seeds(seeds: Sequence[Scores], prompts: Sequence[Prompt]) -> Change:
    before, after = mean_of(seeds, prompts, "before"), mean_of(seeds, prompts)
    low, high = interval_over_seeds(_rows(seeds, prompts, "before"), _rows(seeds, prompts), same_runs=True)
    return {"before": before, "after": after, "gain": after - before, "gain_low": low, "gain_high": high}


def lead_over(other: Sequence[Scores], seeds: Sequence[Scores], prompts: Sequence[Prompt]) -> Change:
    """One setting's final score less the other's."""
    low, high = interval_over_seeds(_rows(other, prompts), _rows(seeds, prompts), same_runs=False)
    return {"gain": mean_of(seeds, prompts) - mean_of(other, prompts), "gain_low": low, "gain_high": high}


def on_the_best(best: str, others: Sequence[tuple[str, Change]], fewest_seeds: int) -> list[str]:
    """Sentences on whether the best stands out. `others` has each other setting's label and its lead over the best."""
    close = [label for label, lead in others if lead["gain_high"] >= 0]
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


def _rows(seeds: Sequence[Scores], prompts: Sequence[Prompt], stage: str = "after") -> list[list[float]]:
    return [[getattr(scores, stage)[prompt] for prompt in prompts] for scores in seeds]
