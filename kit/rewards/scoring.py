"""Scoring a batch with a whole bundle, so that one odd reply costs one score and never the run."""

import functools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from kit.core.episodes import Scores
from kit.recipe.bundle import Bundle, Member
from kit.rewards.calling import call, is_per_sample, parts_of, waits
from kit.rewards.deadline import in_background, within
from kit.rewards.reward import Batch, Failure, Reward, Score
from kit.support.errors import KitError, UsageError, one_line

_FAILING_BATCHES = 3  # in a row, before the run stops
_HANGS_PER_BATCH = 3  # in a row, before the rest of the batch is given up


class Scored(NamedTuple):
    scores: Scores
    failures: dict[str, str]
    """Why a reward abstained, where it did so by raising or hanging."""
    logged: dict[str, Any]
    """What rewards passed to TRL's `log_metric` and `log_extra`."""


class Scorer:
    def __init__(self, bundle: Bundle, timeout: float) -> None:
        self.bundle = bundle
        self.state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)  # rewards see it as trainer_state
        self._timeout = timeout
        self._failing: Counter[str] = Counter()

    def __call__(self, batch: Batch) -> list[Scored]:
        logged: dict[str, Sequence[Any]] = {}
        context = {
            "trainer_state": self.state,
            "log_metric": lambda name, value: logged.update({name: [float(value)] * len(batch)}),
            "log_extra": lambda column, values: logged.update({column: values}),
        }
        results = self._try_all(replace(batch, context=context))
        return [
            Scored(
                {name: s if isinstance(s := scores[i], float) else None for name, scores in results.items()},
                {name: s.reason for name, scores in results.items() if isinstance(s := scores[i], Failure)},
                {name: values[i] for name, values in logged.items() if len(values) == len(batch)},
            )
            for i in range(len(batch))
        ]

    def stop_if_failing(self, failures: Sequence[Mapping[str, str]]) -> None:
        """Called with each batch's failures; raises once a reward keeps failing."""
        for name, _, _ in self.bundle:
            reasons = [failed[name] for failed in failures if name in failed]
            self._failing[name] = self._failing[name] + 1 if 2 * len(reasons) > len(failures) else 0
            if self._failing[name] >= _FAILING_BATCHES:
                raise KitError(
                    f"The reward {name} failed on most completions of {_FAILING_BATCHES} batches in a row, "
                    f"last with: {reasons[-1]}"
                )

    def _try_all(self, batch: Batch) -> dict[str, list[Score]]:
        waiting = {
            member.name: in_background(functools.partial(self._try, member, batch))
            for member in self.bundle
            if waits(member.function)
        }
        done = {member.name: self._try(member, batch) for member in self.bundle if member.name not in waiting}
        return {name: done[name] if name in done else waiting[name].result() for name, _, _ in self.bundle}

    def _try(self, member: Member, batch: Batch) -> list[Score]:
        # A plain function of one sample goes straight to the loop, where each sample has the whole time-out.
        if waits(member.function) or not is_per_sample(member.function):
            whole = self._attempt(member, batch)
            if not isinstance(whole, Failure):
                return whole
            if len(batch) == 1:
                return [whole]
        scores: list[Score] = []
        hung = self._hung()
        for i in range(len(batch)):
            gave_up = scores[-_HANGS_PER_BATCH:] == [hung] * _HANGS_PER_BATCH
            one = hung if gave_up else self._attempt(member, batch.only(i))
            scores += [one] if isinstance(one, Failure) else one
        return scores

    def _attempt(self, member: Member, batch: Batch) -> list[Score] | Failure:
        def work() -> list[Score]:
            return call(member.name, member.function, batch, self._timeout)

        parts = list(parts_of(member.function))
        keeps_its_own_time = all(isinstance(part, Reward) for part in parts)
        judges = any(isinstance(part, Reward) and part.is_judge for part in parts)
        try:
            return work() if keeps_its_own_time else within(self._timeout * (len(batch) if judges else 1), work)
        except UsageError:
            raise
        except TimeoutError:
            return self._hung()
        except (Exception, SystemExit) as error:
            return Failure(one_line(error))

    def _hung(self) -> Failure:
        return Failure(f"no answer within {self._timeout:g} s (grpo.reward_timeout)")


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that exist."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def total(bundle: Bundle, scores: Mapping[str, float | None]) -> float:
    return sum(weight * (scores.get(name) or 0.0) for name, _, weight in bundle)
