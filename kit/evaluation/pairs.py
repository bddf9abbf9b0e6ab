"""Lining up the stages' scores, prompt by prompt. A score that is missing is never a 0."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kit.core.episodes import ENVIRONMENT
from kit.rewards.base import PART
from kit.rewards.scoring import score_named

Reply = dict[str, Any]
Stages = Mapping[str, Sequence[Reply]]
"""Replies to the same prompts, by stage."""


class Paired(NamedTuple):
    scores: dict[str, list[float]]
    """By stage, for the prompts that have a score at every stage."""
    lost: int
    """Prompts that a failure or an abstention took out, and that might have changed the result."""

    @property
    def size(self) -> int:
        return len(next(iter(self.scores.values())))


def headline_of(reply: Reply) -> str:
    """With no metric. Total reward can rise while the answers get worse, so a task with answers is judged by them."""
    return "strict_accuracy" if "strict_accuracy" in reply else "reward"


def pair_headline(stages: Stages, metric: str | None) -> Paired:
    if metric:
        return pair_reward(stages, metric)
    return pair_overall(stages, headline_of(next(iter(stages.values()))[0]))


def pair_overall(stages: Stages, measure: str) -> Paired:
    rows, lost = [], 0
    for replies in zip(*stages.values(), strict=True):
        row = [_score_of(reply, measure) for reply in replies]
        has_same_terms = measure != "reward" or len({_scored_by(reply) for reply in replies}) == 1
        if None not in row and has_same_terms:
            rows.append(row)
        else:
            lost += _is_a_loss(row, any(map(_unscored, replies)))
    return _paired(stages, rows, lost)


def pair_reward(stages: Stages, name: str) -> Paired:
    rows, lost = [], 0
    for replies in zip(*stages.values(), strict=True):
        row = [score_named(name, reply["rewards"], reply.get("failures", ())) for reply in replies]
        if None not in row:
            rows.append(row)
        else:
            causes = {name.partition(PART)[0], ENVIRONMENT}
            lost += _is_a_loss(row, any(causes.intersection(reply.get("failures", ())) for reply in replies))
    return _paired(stages, rows, lost)


def _score_of(reply: Reply, measure: str) -> float | None:
    """A total with a failure in it, or with nothing in it, is no score."""
    if ENVIRONMENT in reply.get("failures", ()):
        return None
    if measure == "reward" and (_unscored(reply) or not _scored_by(reply)):
        return None
    return reply[measure]


def _unscored(reply: Reply) -> bool:
    """Whether a reward failed on it, and has no `on_failure` score."""
    return any(reply["rewards"].get(name) is None for name in reply.get("failures", ()))


def _is_a_loss(row: Sequence[float | None], has_failed: bool) -> bool:
    """A prompt on which a reward always abstains, as for a row of another task, was never in the comparison."""
    return has_failed or any(score is not None for score in row)


def _scored_by(reply: Reply) -> frozenset[str]:
    return frozenset(name for name, score in reply["rewards"].items() if score is not None and PART not in name)


def _paired(stages: Stages, rows: Sequence[Sequence[Any]], lost: int) -> Paired:
    return Paired({stage: [float(row[i]) for row in rows] for i, stage in enumerate(stages)}, lost)
