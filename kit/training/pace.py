"""How long a run's steps and evaluations take, and how many more steps fit in the time that is left."""

import bisect
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

_RECENT = 20  # steps
_FEWEST_ROUNDS = 4
_MOST_STEPS = 10**8


class _Round(NamedTuple):
    step: int
    seconds: float
    completions: int


class Pace:
    """One round of sampling feeds `period` steps."""

    def __init__(self, period: int) -> None:
        self._period, self._window = period, period * math.ceil(_RECENT / period)
        self._sampling: list[float] = []
        self._updating: list[float] = []
        self._rounds: list[_Round] = []

    def add(self, metrics: Mapping[str, Any], seconds: float) -> None:
        """A step's line of metrics.jsonl, and all the time that the step took."""
        sampling = (metrics.get("sample_seconds") or 0) + (metrics.get("score_seconds") or 0)
        self._sampling.append(sampling)
        self._updating.append(max(seconds - sampling, 0))
        if completions := metrics.get("sampled_completions"):
            self._rounds.append(_Round(metrics["step"], sampling, completions))

    def of_steps(self, count: int, in_hand: int) -> float:
        """Seconds for `count` more steps, of which the first `in_hand` need no sampling."""
        if not (sampling := self._sampling[-self._window :]):
            return math.inf if count else 0
        a_round = sum(sampling) / math.ceil(len(sampling) / self._period)
        updating = self._updating[-self._window - 1 :]
        an_update = statistics.fmean(updating[1:] or updating)  # a run's first update also compiles kernels
        return count * an_update + math.ceil(max(count - in_hand, 0) / self._period) * a_round

    def of_completion(self) -> float:
        """Seconds to sample and score one completion, of late."""
        return _per_completion(self._rounds[-self._stretch :])

    def slowdown_since(self, step: int) -> float:
        """How many times longer sampling takes now than at that step. Replies grow or shrink as a model learns."""
        middle = bisect.bisect(self._rounds, step, key=lambda each: each.step)
        first = max(min(middle - self._stretch // 2, len(self._rounds) - self._stretch), 0)
        then = _per_completion(self._rounds[first : first + self._stretch])
        return self.of_completion() / then if then else 1.0

    @property
    def _stretch(self) -> int:
        """How many rounds stand for one point of the run. More are less noisy, and blur a change."""
        return max(len(self._rounds) // 20, _FEWEST_ROUNDS)


def steps_that_fit(seconds_for: Callable[[int], float], seconds: float) -> int:
    """The number of steps whose time is nearest to `seconds`."""
    over = bisect.bisect(range(_MOST_STEPS), seconds, key=seconds_for)
    return min(max(over - 1, 0), over, key=lambda count: abs(seconds_for(count) - seconds))


def least_seconds(first: float, now: float, ended: int, total: int, at_once: int) -> float:
    """The least time for `total` episodes, of which one had ended after `first` seconds, and `ended` by `now`.

    Up to `at_once` more may be all but done, and the wait for the first may have been the sampler's warm-up.
    """
    return first + (now - first) * max(total / (ended + at_once), 1)


def _per_completion(rounds: Sequence[_Round]) -> float:
    return sum(each.seconds for each in rounds) / max(sum(each.completions for each in rounds), 1)
