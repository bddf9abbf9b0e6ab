"""Scoring a batch with a whole bundle, so that one odd reply costs one score and never the run."""

import contextlib
import copy
import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from kit.core.episodes import ENVIRONMENT, Scores
from kit.execution.event_loop import abandon_if_blocked
from kit.execution.guard import in_background, watching, within
from kit.recipe.bundle import Bundle, Member, RewardFunction
from kit.rewards.base import PART, Batch, Failure, Itemised, Reward, Score
from kit.rewards.calling import call, is_per_sample, is_trusted, parts_of, place_of, waits
from kit.support.errors import KitError, UsageError, one_line
from kit.support.outage import is_outage
from kit.support.text import redact

_FAILING_BATCHES = 3  # in a row, before the run stops
_HANGS_PER_BATCH = 3  # in a row, before the rest of the batch is given up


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
    """What one call to a reward gave, for a batch or for one sample of it."""

    scores: list[Score] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


class Scorer:
    def __init__(self, bundle: Bundle, timeout: float) -> None:
        self.bundle = bundle
        self.state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)  # rewards see it as trainer_state
        self._timeout = timeout
        self._failing: Counter[str] = Counter()

    def __call__(self, batch: Batch) -> list[Scored]:
        with contextlib.nullcontext() if all(map(is_trusted, self.bundle.functions)) else watching():
            calls = self._call_all(batch)
        results = [Scored({}, {}, {}) for _ in range(len(batch))]
        for member in self.bundle:
            _enter_scores(member, [score for each in calls[member.name] for score in each.scores], results)
            _enter_logs(calls[member.name], results)
        metrics = defaultdict(list)
        for metric, value in (pair for made in calls.values() for each in made for pair in each.metrics):
            metrics[metric].append(value)
        for result in results:
            result.logged.update({metric: statistics.fmean(values) for metric, values in metrics.items()})
        return results

    def stop_if_failing(self, failures: Sequence[Mapping[str, str]]) -> None:
        """Called with each batch's failures; raises once a reward or the environment keeps failing."""
        is_broken = bool(failures) and all(ENVIRONMENT in failed for failed in failures)
        self._failing[ENVIRONMENT] = self._failing[ENVIRONMENT] + 1 if is_broken else 0
        if self._failing[ENVIRONMENT] >= _FAILING_BATCHES:
            raise KitError(
                f"The environment failed in every episode of {_FAILING_BATCHES} batches in a row; "
                f"last, {failures[-1][ENVIRONMENT]}"
            )
        for name, function, _ in self.bundle:
            if _on_failure(function) is not None:  # there, failing is an answer like any other
                continue
            reasons = [failed[name] for failed in failures if name in failed]
            self._failing[name] = self._failing[name] + 1 if 2 * len(reasons) > len(failures) else 0
            if self._failing[name] >= _FAILING_BATCHES:
                raise KitError(
                    f"The reward {name} failed on most completions of {_FAILING_BATCHES} batches in a row, "
                    f"last with: {reasons[-1]}"
                )

    def _call_all(self, batch: Batch) -> dict[str, list[_Call]]:
        waiting = {
            member.name: in_background(functools.partial(self._attempt, member, batch))
            for member in self.bundle
            if waits(member.function)
        }
        calls = {}
        for member in self.bundle:
            if member.name not in waiting:
                # A function of one sample is called one by one, so that each sample has the whole time-out.
                whole = None if is_per_sample(member.function) else self._attempt(member, batch)
                calls[member.name] = self._or_one_by_one(whole, member, batch)
        # Retries wait for every first call, so that one reward's blocking call cannot fail another's.
        wholes = [(member, waiting[member.name].result()) for member in self.bundle if member.name in waiting]
        calls |= {member.name: self._or_one_by_one(whole, member, batch) for member, whole in wholes}
        return {name: calls[name] for name, _, _ in self.bundle}

    def _or_one_by_one(self, whole: _Call | Failure | None, member: Member, batch: Batch) -> list[_Call]:
        if isinstance(whole, _Call):
            return [whole]
        if whole and len(batch) == 1:
            return [_Call([whole])]
        calls, hung, hangs = [], self._hung(member), 0
        for i in range(len(batch)):
            # Where a hang has a score of its own, an untried sample must not get it.
            gave_up = hangs >= _HANGS_PER_BATCH and _on_failure(member.function) is None
            one = hung if gave_up else self._attempt(member, batch.only(i))
            hangs = hangs + 1 if one == hung else 0
            calls.append(_Call([one]) if isinstance(one, Failure) else one)
        return calls

    def _attempt(self, member: Member, batch: Batch) -> _Call | Failure:
        made, seconds = _Call(), self._seconds(member)
        context = {
            "trainer_state": copy.copy(self.state),
            "log_metric": lambda name, value: made.metrics.append((name, float(value))),
            "log_extra": lambda column, values: made.extras[column].extend(values),
        }

        def work() -> _Call:
            given = replace(batch, context={**context, **batch.context}, timeout=seconds)
            made.scores = call(member.name, member.function, given, seconds)
            return made

        judges = any(isinstance(part, Reward) and part.is_judge for part in parts_of(member.function))
        try:
            if is_trusted(member.function):
                return work()
            return within(seconds * (len(batch) if judges else 1), work, place_of(member.name, member.function))
        except UsageError:
            raise
        except TimeoutError:
            abandon_if_blocked()
            return self._hung(member)
        except (Exception, SystemExit) as error:
            return Failure(one_line(error), is_outage(error))

    def _seconds(self, member: Member) -> float:
        return (member.function.timeout if isinstance(member.function, Reward) else None) or self._timeout

    def _hung(self, member: Member) -> Failure:
        seconds = self._seconds(member)
        return Failure(f"no answer within {seconds:g} s{' (grpo.reward_timeout)' if seconds == self._timeout else ''}")


def _on_failure(function: RewardFunction) -> float | None:
    return function.on_failure if isinstance(function, Reward) else None


def _enter_scores(member: Member, scores: Sequence[Score], results: list[Scored]) -> None:
    parts = {part: None for score in scores if isinstance(score, Itemised) for part in score.parts}
    for i, (result, score) in enumerate(zip(results, scores, strict=True)):
        has_failed = isinstance(score, Failure)
        if isinstance(score, Failure):
            result.failures[member.name] = redact(score.reason)
            if not score.is_outage and _on_failure(member.function) is None:
                results[i] = result._replace(faults=(*result.faults, member.name))
            score = _on_failure(member.function)
        result.scores[member.name] = None if score is None else float(score)
        own = score.parts if isinstance(score, Itemised) else dict.fromkeys(parts, score if has_failed else None)
        result.scores.update({f"{member.name}{PART}{part}": own.get(part) for part in parts})


def score_named(name: str, scores: Mapping[str, float | None], failures: Iterable[str]) -> float | None:
    """A reward's or a part's. Where a reward failed it has no parts, and each gets its `on_failure` score."""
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
