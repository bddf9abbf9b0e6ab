"""Watching a run's metrics for the ways in which GRPO learns nothing, or the wrong thing.

The loss is not among them: advantages sum to zero, so it sits near 0 in a healthy run.
"""

import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kit.checks.findings import PENALTIES
from kit.evaluation.groups import TRUNCATED_REMEDY
from kit.recipe.advice import lower_rate
from kit.rewards.base import PART
from kit.rewards.scoring import mean

WINDOW = 10  # steps
_LARGE_SAMPLER_GAP = 0.1  # nats a token: a probability that is typically 10% off
_COLLAPSE_ERRORS = 5  # standard errors; so many, since the best of many windows was also a lucky one
NO_CALLS_REMEDY = "Tell it to in data.system, or show it how with a warm start on conversations that hold calls."

Metrics = dict[str, Any]


class _Course:
    """A reward's mean over its latest window and over its best."""

    def __init__(self) -> None:
        self.now, self.best = 0.0, -math.inf
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._jumps: deque[float] = deque(maxlen=5 * WINDOW)  # squared; one window is too few to tell the noise
        self._noise = 0.0  # the highest yet, since a quiet stretch is luck too

    def add(self, value: float) -> None:
        if self._recent:
            self._jumps.append((value - self._recent[-1]) ** 2)
        self._recent.append(value)
        if len(self._recent) == WINDOW:
            self.now = statistics.fmean(self._recent)
            self.best = max(self.best, self.now)
            self._noise = max(self._noise, math.sqrt(statistics.fmean(self._jumps) / WINDOW))

    @property
    def has_collapsed(self) -> bool:
        """Whether half of the best is gone, and noise cannot explain that."""
        return self.best - self.now > max(abs(self.best) / 2, _COLLAPSE_ERRORS * self._noise, 0.05)


class Watch:
    def __init__(self, metric: str | None = None, remedy: Callable[[], str] = str) -> None:
        """`metric` is the reward that matters. Without one, names such as "accuracy" are a guess at it.
        `remedy` says what to do about the recent groups' ties."""
        self._metric, self._remedy = metric, remedy
        self._reported: set[str] = set()
        self._first: list[Metrics] = []
        self._recent: deque[Metrics] = deque(maxlen=WINDOW)
        self._has_varied: set[str] = set()
        self._courses: defaultdict[str | None, _Course] = defaultdict(_Course)  # None stands for the total

    def __call__(self, metrics: Metrics) -> dict[str, str]:
        """The warnings that this step brings, by topic. Each topic comes up once."""
        self._recent.append(metrics)
        self._has_varied |= {name for name, share in metrics["varied"].items() if share}
        if len(self._first) < WINDOW:
            self._first.append(metrics)
        for name, value in [(None, metrics.get("reward")), *metrics["rewards"].items()]:
            if value is not None:
                self._courses[name].add(value)
        new = {topic: text for topic, text in self._concerns() if topic not in self._reported}
        for topic in new.keys() & {"tied", f"flat:{self._metric}"}:
            new[topic] = f"{new[topic]} {self._remedy()}".rstrip()
        self._reported |= new.keys()
        return new

    def _concerns(self) -> Iterator[tuple[str, str]]:
        if len(self._recent) < WINDOW:
            return
        latest, slow_down = self._recent[-1], lower_rate(self._now("learning_rate"))
        is_taught = bool(self._now("distilled"))  # a teacher grades tied groups too
        for name in () if is_taught else latest["varied"]:
            if name not in self._has_varied and not name.startswith(PENALTIES) and PART not in name:
                yield (
                    f"flat:{name}",
                    f"The reward {name} has not varied within any group in {latest['step']} steps, so it has "
                    "taught nothing. `kit check` shows whether it can fire.",
                )
        if (tied := self._now("tied")) > 0.6 and not is_taught:
            yield "tied", f"{tied:.0%} of recent groups are tied, and a tied group teaches nothing."
        if (cut := self._now("cut_off")) > 0.5:
            yield "cut_off", f"{cut:.0%} of recent completions are truncated before they end. {TRUNCATED_REMEDY}"
        if "tool_calls" in latest and not self._now("tool_calls"):
            yield "no_calls", f"The model has called no tool in {WINDOW} steps. {NO_CALLS_REMEDY}"
        if (errors := self._now("tool_errors")) > (calls := self._now("tool_calls")) / 2:
            yield (
                "tool_errors",
                f"{errors / calls:.0%} of recent tool calls failed. The report shows what each returned.",
            )
        if (clipped := self._now("clipped")) > 0.01:
            yield (
                "clipped",
                f"{clipped:.1%} of recent tokens were clipped, and those can hold most of the gradient: the policy "
                "moves far while a batch is used again. grpo.loss_type=cispo keeps them; or lower "
                f"grpo.num_iterations; or {slow_down}.",
            )
        if (gap := self._now("sampler_gap")) > _LARGE_SAMPLER_GAP:
            yield (
                "sampler_gap",
                f"The sampler's log-probabilities are {gap:.2f} a token from the learner's, so replies come from "
                "another policy than the one in training. Under vLLM, grpo.top_k, top_p, min_p and "
                "repetition_penalty do that; without them, run `kit doctor --train`.",
            )
        if (kl := self._now("kl")) > max(1.0, 5 * self._then("kl")):
            yield (
                "kl",
                f"KL has run up to {kl:.1f}: the model is drifting. Raise grpo.beta, or {slow_down}.",
            )
        then, now = self._then("entropy"), self._now("entropy")
        if now > max(2 * then, then + 1):
            yield (
                "entropy",
                f"Entropy rose from {then:.2f} to {now:.2f}: replies are turning to noise, so {slow_down}.",
            )
        elif now < min(then / 20, 0.02):
            yield (
                "entropy",
                f"Entropy fell from {then:.2f} to {now:.3f}: the model has stopped exploring. Raise "
                "grpo.temperature or grpo.beta.",
            )
        changes = {name: _change(self._first, self._recent, name) for name in latest["rewards"]}
        measures = [self._metric] if self._metric else [name for name in changes if re.search("correct|accura", name)]
        rising = [name for name, change in changes.items() if change > 0 and name not in measures]
        falling = [name for name in measures if changes.get(name, 0) < 0]
        if rising and falling:
            yield (
                "hacking",
                f"{rising[0]} is rising while {falling[0]} falls: the model is trading one for the other. "
                f"Lower the weight of {rising[0]}, or make it depend on {falling[0]} with rewards.gate.",
            )
        for watched in [None] if rising else [None, *measures]:  # a measure that is traded away has another remedy
            if (course := self._courses[watched]).has_collapsed:
                yield (
                    "collapse",
                    f"The {f'reward {watched}' if watched else 'training reward'} has collapsed, from "
                    f"{course.best:.2f} over its best {WINDOW} steps to {course.now:.2f} now: the updates are undoing "
                    f"what the model could do. Train again, and {slow_down}.",
                )
                break

    def _now(self, key: str) -> float:
        return mean(metrics.get(key) for metrics in self._recent) or 0.0

    def _then(self, key: str) -> float:
        return mean(metrics.get(key) for metrics in self._first) or 0.0


def _change(first: Sequence[Metrics], recent: Iterable[Metrics], name: str) -> float:
    """How far a reward moved between two windows; 0 if noise could explain it."""
    then, now = ([value for m in window if (value := m["rewards"].get(name)) is not None] for window in (first, recent))
    if min(len(then), len(now)) < 2:
        return 0.0
    change = statistics.fmean(now) - statistics.fmean(then)
    noise = (statistics.variance(then) / len(then) + statistics.variance(now) / len(now)) ** 0.5
    return change if abs(change) > max(0.05, 3 * noise) else 0.0
