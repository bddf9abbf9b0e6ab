"""Lining up the stages' scores, prompt by prompt. A missing score is never a 0: it is bounded.

A reply that broke its agent has failed the task, so its score is not missing: it is the worst of the range.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kit.core.episodes import ENVIRONMENT
from kit.rewards.base import PART
from kit.rewards.scoring import score_named

Reply = dict[str, Any]
Stages = Mapping[str, Sequence[Reply]]
"""Replies to the same prompts, by stage."""
Weights = Mapping[str, float]
"""Each reward's weight in the total. One that is not named has 1."""
_Bounds = tuple[float, float]
_Rows = list[list[_Bounds] | None]
"""By prompt and then by stage. None for a prompt on which the reward always abstains, as for another task's row."""


class Paired(NamedTuple):
    """Paired scores by stage: the least and the most that each prompt's can have been, equal where it is known."""

    low: dict[str, list[float]]
    high: dict[str, list[float]]
    scores: dict[str, list[float]]
    """Of the prompts that have a score at every stage."""

    @property
    def size(self) -> int:
        return len(next(iter(self.scores.values())))

    @property
    def lost(self) -> int:
        """Prompts that a failure or an abstention left unscored, and that might have changed the result."""
        return len(next(iter(self.low.values()))) - self.size


def headline_of(reply: Reply) -> str:
    """The default headline score. A task with answers is judged by them, since total reward can rise as they worsen."""
    return "strict_accuracy" if "strict_accuracy" in reply else "reward"


def pair_headline(stages: Stages, metric: str | None, weights: Weights | None = None) -> Paired:
    if metric:
        return pair_reward(stages, metric)
    return pair_overall(stages, headline_of(next(iter(stages.values()))[0]), weights)


def pair_overall(stages: Stages, measure: str, weights: Weights | None = None) -> Paired:
    if measure == "reward":
        return _paired(stages, _totals(stages, weights or {}))
    by_prompt = list(zip(*stages.values(), strict=True))
    scores = [[None if _is_void(reply) else reply[measure] for reply in replies] for replies in by_prompt]
    failed = (any(_unscored(reply) and not broke_agent(reply) for reply in replies) for replies in by_prompt)
    return _paired(stages, _bounded(scores, failed))


def pair_reward(stages: Stages, name: str) -> Paired:
    return _paired(stages, _reward(stages, name))


def picking_score(before: Sequence[Reply], now: Sequence[Reply], metric: str | None, weights: Weights) -> float | None:
    """The held-out score that ranks checkpoints: a mean over every prompt, with the worst score for an unscored one.

    So no checkpoint gains by failing or abstaining on hard prompts. None if no reply has a score.
    """
    if not pair_headline({"now": now}, metric, weights).size:
        return None
    low = pair_headline({"before": before, "now": now}, metric, weights).low
    worst, _ = _range_of([*low["before"], *low["now"]])
    return statistics.fmean([*low["now"], *[worst] * (len(now) - len(low["now"]))])


def _range_of(scores: Sequence[float]) -> _Bounds:
    """A reward's range. None declares one, so it is 0 to 1 and whatever lies beyond that on any reply."""
    return min([0.0, *scores]), max([1.0, *scores])


def _bounded(scores: Sequence[Sequence[float | None]], has_failed: Iterable[bool]) -> _Rows:
    unknown = _range_of([score for row in scores for score in row if score is not None])
    return [
        [unknown if score is None else (score, score) for score in row]
        if failed or any(score is not None for score in row)
        else None
        for row, failed in zip(scores, has_failed, strict=True)
    ]


def _reward(stages: Stages, name: str, is_cost: bool = False) -> _Rows:
    """Bounds on a reward's scores. The worst of one that `is_cost`, by its negative weight, is its highest."""
    by_prompt, causes = list(zip(*stages.values(), strict=True)), {name.partition(PART)[0], ENVIRONMENT}
    scores = [
        [None if _broke(reply) else score_named(name, reply["rewards"], reply.get("failures", ())) for reply in replies]
        for replies in by_prompt
    ]
    known = [score for row in scores for score in row if score is not None]
    worst = _range_of(known)[is_cost]
    for own, replies in zip(scores, by_prompt, strict=True):
        # Where the other stages all abstain, the reward is not for this prompt.
        if known and (any(score is not None for score in own) or all(map(broke_agent, replies))):
            own[:] = [worst if broke_agent(reply) else score for score, reply in zip(own, replies, strict=True)]
    failed = (any(causes.intersection(r.get("failures", ())) for r in rs if not broke_agent(r)) for rs in by_prompt)
    rows = _bounded(scores, failed)
    for part in {key for replies in by_prompt for r in replies for key in r["rewards"] if key.startswith(name + PART)}:
        # A sum of parts counted one that abstained as 0.
        for row, of_part, replies in zip(rows, _reward(stages, part, is_cost), by_prompt, strict=True):
            for stage, reply in enumerate(replies):
                is_counted = reply["rewards"].get(name) is not None and not broke_agent(reply)
                if row and of_part and is_counted and reply["rewards"].get(part, 0) is None:
                    row[stage] = (row[stage][0] + of_part[stage][0], row[stage][1] + of_part[stage][1])
    return rows


def _totals(stages: Stages, weights: Weights) -> _Rows:
    """Bounds on total rewards. A stored total has 0 for a missing term, which is bounded by its range and weight."""
    names = {name: None for replies in stages.values() for reply in replies for name in reply["rewards"]}
    terms = {name: _reward(stages, name, weights.get(name, 1.0) < 0) for name in names if PART not in name}
    rows: _Rows = []
    for prompt, replies in enumerate(zip(*stages.values(), strict=True)):
        own = {name: row for name, term in terms.items() if (row := term[prompt])}
        totals = []
        for stage, reply in enumerate(replies):
            known, counted = (0.0, {}) if _broke(reply) else (reply["reward"], reply["rewards"])
            ends = [
                [weights.get(name, 1.0) * (end - (counted.get(name) or 0.0)) for end in row[stage]]
                for name, row in own.items()
                if row[stage][0] != row[stage][1] or broke_agent(reply)
            ]
            totals.append((known + sum(map(min, ends)), known + sum(map(max, ends))))
        rows.append(totals if own else None)
    return rows


def _broke(reply: Reply) -> bool:
    return ENVIRONMENT in reply.get("failures", ())


def broke_agent(reply: Reply) -> bool:
    return bool(reply.get("broke_agent"))


def _is_void(reply: Reply) -> bool:
    return _broke(reply) and not broke_agent(reply)


def _unscored(reply: Reply) -> bool:
    """Whether a reward failed on this reply, and has no `on_failure` score."""
    return any(reply["rewards"].get(name) is None for name in reply.get("failures", ()))


def _paired(stages: Stages, rows: _Rows) -> Paired:
    compared = [row for row in rows if row]
    whole = [row for row in compared if all(low == high for low, high in row)]

    def by_stage(rows: Sequence[Sequence[_Bounds]], end: int) -> dict[str, list[float]]:
        return {stage: [float(row[i][end]) for row in rows] for i, stage in enumerate(stages)}

    return Paired(by_stage(compared, 0), by_stage(compared, 1), by_stage(whole, 0))
