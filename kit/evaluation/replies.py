"""A policy's scored replies to held-out prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kit.core.episodes import ROUNDING, Group, Row
from kit.core.protocols import SamplingParams
from kit.data.mapping.prompts import observed
from kit.evaluation.pairs import Reply, Stages
from kit.recipe import Bundle, Recipe
from kit.rewards.base import PART, Batch
from kit.rewards.calling import compares
from kit.rewards.marks import grades_in, has_answers, scores_in
from kit.rewards.measure import metric_of
from kit.rewards.scoring import Scorer, total
from kit.rollouts.collector import Collector
from kit.runs.episode_records import record_of
from kit.support.errors import UsageError, did_you_mean


def reply_to(collector: Collector, recipe: Recipe, rows: Sequence[Row]) -> list[Reply]:
    """Sample and score replies to held-out rows. The sampling params and the seed are the same at every stage."""
    seed = collector.ranks.seed_for(recipe.grpo.seed, "evaluation")
    groups = collector.collect(rows, 1, SamplingParams.of(recipe.grpo, recipe.eval.temperature), seed).groups
    replies = [
        {"prompt": group.row["prompt"], "answer": group.row.get("answer"), **record_of(e), "failures": e.failures}
        for group in groups
        for e in group.episodes
    ]
    columns, metric = {}, metric_of(recipe)
    if has_answers(recipe, rows):
        columns["strict_accuracy"] = _solved(recipe, groups, lenient=False)
        columns["lenient_accuracy"] = _solved(recipe, groups, lenient=True)
    if k := recipe.eval.pass_at:
        sampled = collector.collect(rows, k, SamplingParams.of(recipe.grpo), seed).groups
        columns["pass_at_k"] = _passed(sampled, metric) if metric else _solved(recipe, sampled, lenient=False)
    for name, values in columns.items():
        for reply, value in zip(replies, values, strict=True):
            reply[name] = value
    _require_part(metric, replies)
    return replies


def samples_for_each(recipe: Recipe) -> int:
    """How many episodes `reply_to` samples for a row."""
    return 1 + (recipe.eval.pass_at or 0)


def side_by_side(stages: Stages, recipe: Recipe, rows: Sequence[Row]) -> Stages:
    """Add the scores of judges that compare. To them, a prompt's replies from all the stages are a group."""
    comparing = [member for member in recipe.rewards if compares(member.function)]
    if not comparing:
        return stages
    by_prompt = [[dict(reply) for reply in replies] for replies in zip(*stages.values(), strict=True)]
    flat = [reply for replies in by_prompt for reply in replies]
    texts, ids = [reply["text"] for reply in flat], [[0] * reply["length"] for reply in flat]
    asked = zip((row for row in rows for _ in stages), flat, strict=True)
    shown = [row | {"prompt": observed(row["prompt"], reply.get("observation", ""))} for row, reply in asked]
    turns = [reply.get("messages") or [{"role": "assistant", "content": reply["text"]}] for reply in flat]
    batch = replace(Batch.of(shown, texts, ids), turns=turns)
    scorer = Scorer(Bundle(comparing), recipe.grpo.reward_timeout)
    names = dict(zip((member.name for member in scorer.bundle), (member.name for member in comparing), strict=True))
    for reply, scored in zip(
        flat,
        scorer(replace(batch, group_ids=[i for i in range(len(rows)) for _ in stages], in_both_orders=True)),
        strict=True,
    ):
        reply["rewards"] = reply["rewards"] | {name: scored.scores[key] for key, name in names.items()}
        reply["failures"] = reply["failures"] | {names[key]: reason for key, reason in scored.failures.items()}
        reply["reward"] = total(recipe.rewards, reply["rewards"])
    return {stage: [replies[i] for replies in by_prompt] for i, stage in enumerate(stages)}


def _require_part(metric: str | None, replies: Sequence[Reply]) -> None:
    """Refuse a metric that names an unknown part. A part's name is known only once its reward has returned it."""
    if metric and PART in metric:
        name = metric.partition(PART)[0]
        known = {key for reply in replies for key in reply["rewards"] if key.partition(PART)[0] == name}
        has_answered = any(reply["rewards"][name] is not None and name not in reply["failures"] for reply in replies)
        if has_answered and metric not in known:
            raise UsageError(f"{name} returns no {metric!r} for eval.metric. {did_you_mean(metric, known)}")


def _passed(groups: Sequence[Group], metric: str) -> list[Any]:
    """For each group, whether any of its replies has full marks."""
    scores = scores_in(groups, metric)
    scores = [[0.0] if all(e.broke_agent for e in g.episodes) else own for g, own in zip(groups, scores, strict=True)]
    return [_any_right([None if each is None else float(each >= 1 - ROUNDING) for each in group]) for group in scores]


def _solved(recipe: Recipe, groups: Sequence[Group], lenient: bool) -> list[Any]:
    """For each group, whether any of its replies is right."""
    return [_any_right(grades) for grades in grades_in(recipe, groups, lenient)]


def _any_right(grades: Sequence[float | None]) -> float | None:
    """Whether any reply is right; None when one that could not be graded might have been."""
    if 1.0 in grades:
        return 1.0
    return None if None in grades else 0.0
