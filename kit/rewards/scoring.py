"""Scoring a batch with a whole bundle, so that one odd reply costs one score and never the run."""

import asyncio
import copy
import functools
import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from kit.core.episodes import ENVIRONMENT, Episode, Scores
from kit.execution.calls import Called, call_within
from kit.execution.randomness import OwnRandomness
from kit.execution.scheduler import gather, on_host, run
from kit.execution.threads import finished, in_background
from kit.recipe.bundle import Bundle, Member, RewardFunction
from kit.rewards.base import PART, Batch, Failure, Itemised, Reward, Score
from kit.rewards.calling import built_ins, call, is_per_sample, is_trusted, place_of, waits
from kit.support.errors import KitError, one_line
from kit.support.outage import is_outage
from kit.support.text import redact

HUNG = "no answer within"
_FAILING_BATCHES = 3  # in a row, before the run stops
_HANGS_IN_A_ROW = 3
_MOST_WAITING_CALLS = 128  # each holds a thread


class Scored(NamedTuple):
    scores: Scores
    failures: dict[str, str]
    """Why a reward raised or hung. It then has its `on_failure` score, or none."""
    logged: dict[str, Any]
    """What rewards passed to TRL's `log_metric` and `log_extra`."""
    faults: tuple[str, ...] = ()
    """The rewards that have no score because they failed, other than in an outage."""


@dataclass
class _Call:
    """The result of one call to a reward, for a batch or for one completion of it."""

    scores: list[Score] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


class Scorer:
    def __init__(self, bundle: Bundle, timeout: float) -> None:
        self.bundle = bundle
        self.state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)  # rewards see it as trainer_state
        self._timeout = timeout
        self._failing: Counter[str] = Counter()
        self._hangs: Counter[str] = Counter()
        self._one_by_one, self._threads = asyncio.Lock(), asyncio.Semaphore(_MOST_WAITING_CALLS)

    def __call__(self, batch: Batch) -> list[Scored]:
        self._hangs.clear()
        return run(self.score, list(self.bundle), batch)

    async def score(self, members: Sequence[Member], batch: Batch, seed: int | None = None) -> list[Scored]:
        """Score a batch with some of the bundle. `seed` decides what plain functions draw from the global generators,
        so that the order in which batches come does not."""
        waiting = [member for member in members if waits(member.function)]
        wholes: dict[str, _Call | Failure] = {}
        calls: dict[str, list[_Call]] = {}

        async def call_whole(member: Member) -> None:
            wholes[member.name] = await self._attempt(member, batch, seed)

        async def in_turn() -> None:
            for member in (member for member in members if member not in waiting):
                # A function of one sample is called one by one, so that each sample has the whole time-out.
                whole = None if is_per_sample(member.function) else await self._attempt(member, batch, seed)
                calls[member.name] = await self._or_one_by_one(whole, member, batch, seed)

        await gather([*map(call_whole, waiting), in_turn()])
        # Retries wait for every first call, so that one reward's blocking call cannot fail another's.
        for member in waiting:
            calls[member.name] = await self._or_one_by_one(wholes[member.name], member, batch, seed)
        return _results([(member, calls[member.name]) for member in members], len(batch))

    def stop_if_failing(self, episodes: Sequence[Episode]) -> None:
        """Raise once a reward or the environment has failed in several rounds in a row. A failure that has its
        `on_failure` score is an answer like any other."""
        failures = [{name: why for name, why in e.failures.items() if e.scores.get(name) is None} for e in episodes]
        self._hangs.clear()
        is_broken = bool(failures) and all(ENVIRONMENT in failed for failed in failures)
        self._failing[ENVIRONMENT] = self._failing[ENVIRONMENT] + 1 if is_broken else 0
        if self._failing[ENVIRONMENT] >= _FAILING_BATCHES:
            raise KitError(
                f"The {'agent' if episodes[-1].is_agent else 'environment'} failed in every episode of "
                f"{_FAILING_BATCHES} batches in a row; last, {failures[-1][ENVIRONMENT]}"
            )
        for name, _, _ in self.bundle:
            reasons = [failed[name] for failed in failures if name in failed]
            self._failing[name] = self._failing[name] + 1 if 2 * len(reasons) > len(failures) else 0
            if self._failing[name] >= _FAILING_BATCHES:
                raise KitError(
                    f"The reward {name} failed on most completions of {_FAILING_BATCHES} batches in a row, "
                    f"last with: {reasons[-1]}"
                )

    async def _or_one_by_one(
        self, whole: _Call | Failure | None, member: Member, batch: Batch, seed: int | None
    ) -> list[_Call]:
        if isinstance(whole, _Call):
            return [whole]
        if whole and len(batch) == 1:
            return [_Call([whole])]
        async with self._one_by_one:
            results = [await self._alone(member, batch.only(i), seed, i) for i in range(len(batch))]
        return [_Call([one]) if isinstance(one, Failure) else one for one in results]

    async def _alone(self, member: Member, sample: Batch, seed: int | None, place: int) -> _Call | Failure:
        """Score one completion. After a few hangs in a row, a harmless one tells whether the reward itself is down."""
        name, hung = member.name, self._hung(member)
        if self._hangs[name] == _HANGS_IN_A_ROW:
            control = await self._attempt(member, replace(sample, texts=["OK"], turns=None), seed)
            self._hangs[name] = self._hangs[name] + 1 if control == hung else 0
        if self._hangs[name] > _HANGS_IN_A_ROW:
            return Failure(f"not tried, since it gave {hung.reason} whatever the reply", is_outage=True)
        result = await self._attempt(member, sample, seed, place)
        self._hangs[name] = self._hangs[name] + 1 if result == hung else 0
        return result

    async def _attempt(self, member: Member, batch: Batch, seed: int | None, place: int = 0) -> _Call | Failure:
        (name, function, _), made, seconds = member, _Call(), self._seconds(member)
        context = {
            "trainer_state": copy.copy(self.state),
            "log_metric": lambda name, value: made.metrics.append((name, float(value))),
            "log_extra": lambda column, values: made.extras[column].extend(values),
        }
        given = replace(batch, context={**context, **batch.context}, timeout=seconds)
        work, is_plain = functools.partial(call, name, function, given, seconds), not waits(function)
        async with self._threads:
            if is_trusted(function):
                called = Called.of(await (on_host(work) if is_plain else finished(in_background(work))))
            else:
                if is_plain and seed is not None:
                    work = functools.partial(OwnRandomness(zlib.crc32(f"{seed} {name} {place}".encode())).call, work)
                judges = any(reward.is_judge for reward in built_ins([function]))
                limit = seconds * (len(batch) if judges else 1)
                called = await call_within(limit, work, place_of(name, function), on_main=is_plain)
        if called.has_hung:
            return self._hung(member)
        if called.error:
            return Failure(one_line(called.error), is_outage(called.error))
        made.scores = called.value
        return made

    def _seconds(self, member: Member) -> float:
        return (member.function.timeout if isinstance(member.function, Reward) else None) or self._timeout

    def _hung(self, member: Member) -> Failure:
        seconds = self._seconds(member)
        return Failure(f"{HUNG} {seconds:g} s{' (grpo.reward_timeout)' if seconds == self._timeout else ''}")


def _on_failure(function: RewardFunction) -> float | None:
    return function.on_failure if isinstance(function, Reward) else None


def _results(calls: Sequence[tuple[Member, list[_Call]]], size: int) -> list[Scored]:
    results, metrics = [Scored({}, {}, {}) for _ in range(size)], defaultdict(list)
    for member, made in calls:
        _enter_scores(member, [score for each in made for score in each.scores], results)
        _enter_logs(made, results)
        for metric, value in (pair for each in made for pair in each.metrics):
            metrics[metric].append(value)
    for result in results:
        result.logged.update({metric: statistics.fmean(values) for metric, values in metrics.items()})
    return results


def _enter_scores(member: Member, scores: Sequence[Score], results: list[Scored]) -> None:
    for i, (result, score) in enumerate(zip(results, scores, strict=True)):
        if isinstance(failure := score, Failure):
            result.failures[member.name] = redact(failure.reason)
            score = None if failure.is_outage else _on_failure(member.function)
            if score is None and not failure.is_outage:
                results[i] = result._replace(faults=(*result.faults, member.name))
        result.scores[member.name] = float(score) if isinstance(score, float) else None
        if isinstance(score, Itemised):
            result.scores.update({f"{member.name}{PART}{part}": value for part, value in score.parts.items()})


def score_named(name: str, scores: Mapping[str, float | None], failures: Iterable[str]) -> float | None:
    """A reward's or a part's score. Where a reward failed it has no parts, and each gets its `on_failure` score."""
    owner = name.partition(PART)[0]
    return scores.get(owner if owner in failures else name)


def _enter_logs(calls: Sequence[_Call], results: Sequence[Scored]) -> None:
    samples = ((each, i) for each in calls for i in range(len(each.scores)))
    for result, (each, i) in zip(results, samples, strict=True):
        for name, values in each.extras.items():
            if len(values) == len(each.scores):
                result.logged[name] = values[i]


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that exist."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def total(bundle: Bundle, scores: Mapping[str, float | None]) -> float:
    return sum(weight * (scores.get(name) or 0.0) for name, _, weight in bundle)
