"""`learning_rate="auto"`: steer the rate so that each update moves the policy by a target KL.

An update is linear in its rate, and its KL is about quadratic. So the optimiser takes a trial step, large enough to
stand out from 16-bit rounding. The learner measures that step's KL, and the step is then resized to the rate wanted:

    sensitivity = sqrt(the trial's KL) / the trial's rate       smoothed over steps
    rate = schedule * sqrt(target KL) / sensitivity
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from kit.core.episodes import Episode
from kit.core.protocols import Learner
from kit.recipe import Lora

_FIRST_RATE = 1e-2  # far too high: a step can be shrunk, but a tiny one is lost in the weights' rounding
_STILL = 64
_TRIAL_KL = 0.01  # for each token
_OVER_NOISE = 10
_TRUSTED = 16  # a trial that is this many times off its KL is resized and measured again
_MOST_TRIALS = 8
_DECAY = 0.8  # one step's KL varies tenfold
_MOST_OVERSHOOT = 4  # times the target KL
_MOST_RISE, _MOST_JUMP = 4, 3
_MEASURED_SHARE = 0.25  # of the trained episodes
_RUN_KL, _LENGTH_POWER, _MOST_KL = 11, 2 / 3, 0.12  # fitted to `make bench-defaults`
_SHORT_RUN = 16  # steps
_SUPERVISED_RATE = 0.7  # 1.8e-3 for a width of 576 at alpha 16
_LEAST_HIDDEN, _LEAST_ALPHA = 512, 8
_FULL_AS_ALPHA = 320  # full tuning takes a tenth of the rate of LoRA at alpha 32


@dataclass(frozen=True)
class Sensitivity:
    """How far a unit of learning rate moves the policy, as a moving average. A checkpoint holds it."""

    total: float = 0.0
    weight: float = 0.0
    highest: float = 0.0
    trial_kl: float = _TRIAL_KL
    """The least that a trial aims at. It is higher where the forward pass is noisy."""

    def after(self, measured: float) -> "Sensitivity":
        if self.weight:  # one odd batch must not slow the rest of the run
            measured = min(measured, _MOST_JUMP * self.total / self.weight)
        total, weight = _DECAY * self.total + measured, _DECAY * self.weight + 1
        return Sensitivity(total, weight, max(self.highest, total / weight), self.trial_kl)

    def rate_for(self, kl: float) -> float:
        """A policy that has settled hardly moves at any rate, and must not be forced to."""
        return math.sqrt(kl) / max(self.total / self.weight, self.highest / _MOST_RISE)


class Steered(NamedTuple):
    learning_rate: float
    step_kl: float | None
    sensitivity: Sensitivity


def target_kl(length: float | None, steps: int) -> float:
    """The KL for each token that an update should make, for replies of this length in a run of so many steps.

    A reply has one reward however long it is, so each token of a long one is told less. A longer run adds up more
    batches' noise, so its rate falls with the square root of its steps, as in SGD. No `length` stands for a
    loss that tells every token what it should have been, as a teacher's top k alone does.
    """
    each = _RUN_KL / max(steps, _SHORT_RUN)
    return each if length is None else min(each / max(length, 1) ** _LENGTH_POWER, _MOST_KL)


def supervised_rate(lora: Lora | None, hidden: int) -> float:
    """The warm start's "auto". KL is no guide there, since teaching an unlikely reply is all movement.

    Adam moves a weight by about its rate, LoRA scales that by alpha, and a wider model has smaller weights.
    """
    rate = _SUPERVISED_RATE / math.sqrt(max(hidden, _LEAST_HIDDEN))
    return float(f"{rate / (max(lora.alpha or lora.rank, _LEAST_ALPHA) if lora else _FULL_AS_ALPHA):.2g}")


def ceiling_for(lora: Lora | None, hidden: int, is_trained: bool) -> float:
    """A short run's highest rate, from the weights' size: where outputs saturate, ruining them makes little KL.

    It is lower where the weights are already trained, and so have something to lose.
    """
    return supervised_rate(lora, hidden) * (1 if is_trained else 2)


def highest_rate(ceiling: float, steps: int) -> float:
    return ceiling / math.sqrt(max(steps / _SHORT_RUN, 1))


def measured_part(trained: Sequence[Episode]) -> list[Episode]:
    """The episodes to measure a step on: some of those that have an advantage, spread over the batch."""
    moved = [episode for episode in trained if episode.has_signal]
    count = min(len(moved), max(round(_MEASURED_SHARE * len(moved)), 2))
    return [moved[(2 * i + 1) * len(moved) // (2 * count)] for i in range(count)]


def kl_between(episodes: Sequence[Episode], before: Sequence[list[float]], after: Sequence[list[float]]) -> float:
    """The k2 estimate for each token. `before` has the model's own tokens alone, and `after` the whole completion."""
    rows = zip(episodes, before, after, strict=True)
    pairs = (pair for e, old, new in rows for pair in zip(old, compress(new, e.loss_mask), strict=True))
    return statistics.fmean((new - old) * (new - old) / 2 for old, new in pairs)


def steer(
    learner: Learner,
    sensitivity: Sensitivity,
    share: float,
    target: float,
    measure: Callable[[], float] | None,
    highest: float = math.inf,
) -> Steered:
    """Step the optimiser at `share` of the rate that makes the target KL. Without `measure`, at the rate so far."""
    is_first = not sensitivity.weight
    if not (measure and share):
        rate = 0.0 if is_first else share * min(sensitivity.rate_for(target), highest)
        learner.step(rate)
        return Steered(rate, None, sensitivity)

    wanted = max(sensitivity.trial_kl, share * share * target)
    start, trial = learner.copy_weights(), _FIRST_RATE if is_first else sensitivity.rate_for(wanted)
    learner.step(trial)

    def resize(rate: float) -> None:
        nonlocal trial
        learner.resize_step(start, rate / trial)
        trial = rate

    def fitted_kl() -> float:
        """Resize the trial until its KL can be trusted. 0 if no size of it can be measured."""
        for _ in range(_MOST_TRIALS):
            kl = measure()
            if kl == 0 or (kl <= _TRUSTED * wanted and (kl >= wanted / 2 or not is_first)):
                return kl
            resize(trial * (min(math.sqrt(wanted / kl), 30) if math.isfinite(kl) else 0.01))
        return 0.0

    if (kl := fitted_kl()) and is_first:
        resize(trial / _STILL)  # so small a step shows only the forward pass's own noise
        sensitivity = Sensitivity(trial_kl=max(_TRIAL_KL, _OVER_NOISE * measure()))
        resize(trial * _STILL)
        wanted = max(wanted, sensitivity.trial_kl)
        kl = kl if kl >= wanted / 2 else fitted_kl()
    if not kl:
        resize(0.0)
        return Steered(0.0, 0.0, sensitivity)
    measured = math.sqrt(kl) / trial
    sensitivity = sensitivity.after(measured)
    resize(share * min(sensitivity.rate_for(target), math.sqrt(_MOST_OVERSHOOT * target) / measured, highest))
    return Steered(trial, (trial * measured) ** 2, sensitivity)
