"""`grpo.hours`: the clock of a run, over all the commands that trained it, and what there is still time for.

Rank 0 alone knows the time of earlier commands, so its clock decides. Without `grpo.hours`, time is only recorded.
"""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator

from kit.commands.preflight import Prepared
from kit.commands.train.recorder import Recorder
from kit.core.ranks import Ranks
from kit.evaluation.halves import half_of
from kit.planning.duration import WARM_START_SHARE
from kit.report.live import View
from kit.report.time_spent import in_words
from kit.runs.folder import Record, RunFolder
from kit.runs.records import ClockRecord, TimedRecord
from kit.support.errors import UsageError
from kit.training.pace import Pace, least_seconds, steps_that_fit
from kit.training.progress import Progress

_REPORT_SECONDS = 6  # with importing matplotlib, and the exit of a process that holds torch
_WARM_STEPS_TIMED = 3


class Clock:
    """The time that a run has taken. `started` is this command's start, by `time.perf_counter`."""

    def __init__(self, run: RunFolder, started: float) -> None:
        self._run, self._started, record = run, started, run.info().clock or ClockRecord()
        # A run by steps that was killed has recorded no more than its steps' own time.
        self.earlier = max(record.seconds, sum(line.get("seconds") or 0 for line in run.metrics()))
        self.has_steps = bool(run.checkpoints.steps())
        self.evaluation, self.half_evaluation = record.evaluation, record.half_evaluation

    @property
    def spent(self) -> float:
        return self.earlier + time.perf_counter() - self._started

    def write(self, steps: int | None = None) -> None:
        """Record the time in run.json, with the number of steps that it is now expected to hold."""
        info = self._run.info()
        if steps is not None:
            info = info.replace(recipe=info.recipe.replace(grpo=info.recipe.grpo.replace(steps=steps)))
        record = ClockRecord(seconds=self.spent, evaluation=self.evaluation, half_evaluation=self.half_evaluation)
        self._run.write(info.replace(clock=record))


def require_time_to_load(prepared: Prepared, clock: Clock) -> None:
    """Refuse a new run whose set-up alone has taken its hours."""
    hours = prepared.recipe.grpo.hours
    if hours and not clock.earlier and clock.spent + _REPORT_SECONDS > 3600 * hours:
        raise UsageError(
            f"grpo.hours={hours:g} is {in_words(3600 * hours)}, and reading and checking the data took "
            f"{in_words(clock.spent)}, which leaves no time to train. Raise grpo.hours."
        )


class TimeBudget:
    def __init__(self, prepared: Prepared, clock: Clock, ranks: Ranks, recorder: Recorder, view: View) -> None:
        self._clock, self._ranks, self._recorder, self._view = clock, ranks, recorder, view
        self._recipe, self._rows = prepared.recipe, prepared.prompts.held_out
        grpo, setup = self._recipe.grpo, prepared.plan.budget.setup
        self.steps = grpo.steps
        """How many steps GRPO takes in all. Under `grpo.hours` it is an estimate, which holds for the next step."""
        self._hours, self._seconds = grpo.hours, 3600 * (grpo.hours or math.inf)
        self._half = len(half_of(self._rows, picking=True))
        self._pace, self._max_sequences = Pace(setup.steps_per_sample * grpo.num_iterations), setup.max_sequences
        self._lap_began, self._saving_seconds = clock.spent, 0.0
        self._warm_steps: list[float] = []
        self._asked_at: float | None = None
        self._longest_wait = self._retention_seconds = 0.0
        self._may_refuse = (
            bool(self._hours) and ranks.rank == 0 and not clock.has_steps and clock.earlier < self._seconds
        )
        """A run that has trained, or whose time was up before this command, ends with the result that it has."""

    @contextlib.contextmanager
    def evaluating(self, is_half: bool = False, is_first: bool = False) -> Iterator[Callable[[int, int], None]]:
        """Time an evaluation, and yield the collector's hook. A first one that leaves no time to train is refused."""
        clock, began, ends = self._clock, self._clock.spent, itertools.count(1)
        is_watched, first = is_first and self._may_refuse, None
        own = len(self._ranks.shard(self._rows))
        at_once = own if self._recipe.is_multi_turn else self._max_sequences  # episodes take their turns side by side

        def on_episode(*_: int) -> None:
            nonlocal first
            now = clock.spent - began
            first = now if first is None else first
            if is_watched:  # pass@k's round follows the first, so the count is kept here
                self._require_evaluations(began, least_seconds(first, now, next(ends), own, at_once))

        yield on_episode
        timed = TimedRecord(step=self._recorder.step, seconds=clock.spent - began)
        self._lap_began += timed.seconds
        if is_half:
            clock.half_evaluation = timed
        else:
            clock.evaluation = timed
        if is_watched:
            self._require_evaluations(began, timed.seconds)
        self._write()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Time a step's checkpoint, if it has one."""
        began = self._clock.spent
        yield
        self._saving_seconds = max(self._saving_seconds, self._clock.spent - began)

    def reserve_for_retention(self, seconds: float) -> None:
        """Keep time at the end to measure what was forgotten. A new run that has too little is refused."""
        self._retention_seconds = seconds
        if self._may_refuse and self._left < seconds + _REPORT_SECONDS:
            raise UsageError(
                f"{self._named} cannot hold measuring what the model forgot, which takes about {in_words(seconds)} "
                "after training. Raise grpo.hours, or set eval.retain=false."
            )
        self._write()

    def has_time_for(self, seconds: float) -> bool:
        """Whether so many seconds can be spared before the report."""
        return self._ranks.broadcast(self._left > seconds + _REPORT_SECONDS)

    def warm_start_must_end(self) -> bool:
        """Whether an automatic warm start would, by the time it next asks, be over its share or short of an ending."""
        if not self._hours:
            return False
        now = self._clock.spent
        self._longest_wait = max(self._longest_wait, now - (self._asked_at or now))
        self._asked_at = now
        limit = min(WARM_START_SHARE * self._seconds, self._seconds - self._ending() - self._evaluation())
        return self._ranks.broadcast(now + self._longest_wait > limit)

    def after_warm_step(self, step: int, seconds: float) -> None:
        """Record the time. A warm start of fixed steps is refused as soon as its pace shows that it cannot fit."""
        self._write()
        self._warm_steps.append(seconds)
        settings = self._recipe.fixed_warm_start
        if not (self._may_refuse and len(self._warm_steps) == _WARM_STEPS_TIMED and settings):
            return
        each = statistics.median(self._warm_steps)
        ends_at = self._clock.spent + (settings.steps - step) * each
        problem = f"The warm start's {settings.steps:,} steps take about {in_words(settings.steps * each)}"
        remedy = "Raise grpo.hours, or start a new run with a lower warm_start.steps"
        if ends_at > self._seconds:
            raise UsageError(f"{problem}, which {self._named} cannot hold. {remedy}.")
        if ends_at + self._evaluation() + self._ending() > self._seconds:  # it may yet teach shorter replies
            self._recorder.warn(
                f"{problem}. With the two evaluations after it, {self._named} may leave no time for GRPO. "
                f"{remedy} or data.held_out."
            )

    def begin_grpo(self, metrics: list[Record], progress: Progress) -> None:
        """Estimate `steps`, from the steps of earlier commands if there were any."""
        if not self._hours:
            return
        for line in metrics:
            self._pace.add(line, line.get("seconds") or 0)
        self._lap_began = self._clock.spent
        if progress.step:
            self._estimate(progress, progress.step + 1)
        else:  # nothing is known of a step yet, so the first is taken as in a run of the default length
            self.steps = self._ranks.broadcast(self.steps if self._left > self._ending() else 0)
        if self.steps == progress.step:
            self._write(self.steps)
            self._recorder.warn(
                f"{self._named} leaves no time to train after step {progress.step:,}. To go further, raise grpo.hours."
            )

    def after_step(self, metrics: Record, progress: Progress) -> None:
        """Estimate `steps` again. It is `progress.step` when that was the last."""
        if not self._hours:
            return
        now = self._clock.spent
        self._pace.add(metrics, now - self._lap_began)
        self._lap_began = now
        self._estimate(progress, progress.step)

    def _estimate(self, progress: Progress, unscored: int) -> None:
        """`unscored` is the first step whose `eval.every` evaluation is still to come."""
        every, patience = self._recipe.eval.every, self._recipe.eval.patience
        in_hand, half = (
            len(progress.batches) * self._recipe.grpo.num_iterations - progress.used,
            self._half_evaluation(),
        )

        def seconds_for(count: int) -> float:
            last, evaluations = progress.step + count, 0
            if every and last >= unscored:
                evaluations = last // every - (unscored - 1) // every + bool(patience and last % every)
            return self._pace.of_steps(count, in_hand) + evaluations * half

        self.steps = self._ranks.broadcast(progress.step + steps_that_fit(seconds_for, self._left - self._ending()))
        self._write(self.steps)
        self._view.expect(self.steps, self._left)

    def _evaluation(self) -> float:
        """Seconds that all the held-out prompts would take now."""
        timed, half = self._clock.evaluation, self._clock.half_evaluation
        seconds = self._as_of_now(timed) if timed else len(self._rows) * self._pace.of_completion()
        if half and self._half and half.step > (timed.step if timed else 0):
            # The half is more recent. A GPU takes little longer for all the prompts, and a CPU takes it for each.
            least = self._as_of_now(half)
            return min(max(seconds, least), least * len(self._rows) / self._half)
        return seconds

    def _half_evaluation(self) -> float:
        if timed := self._clock.half_evaluation:
            return self._as_of_now(timed)
        return self._evaluation() * self._half / max(len(self._rows), 1)

    def _as_of_now(self, timed: TimedRecord) -> float:
        return timed.seconds * self._pace.slowdown_since(timed.step)

    def _ending(self) -> float:
        """Seconds for the last checkpoint, the final weights, their evaluations and the report."""
        return 2 * self._saving_seconds + self._evaluation() + self._retention_seconds + _REPORT_SECONDS

    @property
    def _left(self) -> float:
        return self._seconds - self._clock.spent

    @property
    def _named(self) -> str:
        return f"grpo.hours={self._hours:g} ({in_words(self._seconds)})"

    def _require_evaluations(self, began: float, seconds: float) -> None:
        # A warm start that is sure to run may teach far shorter replies, so only this evaluation is certain.
        count = 1 if self._recipe.fixed_warm_start else 2
        if began + count * seconds + _REPORT_SECONDS > self._seconds:
            fields = "data.held_out or eval.pass_at" if self._recipe.eval.pass_at else "data.held_out"
            raise UsageError(
                f"{self._named} cannot hold the evaluations. Starting took {in_words(began)}, and the "
                f"{len(self._rows):,} held-out prompts take at least {in_words(seconds)}, both before training and "
                f"after it. Raise grpo.hours, or lower {fields}."
            )

    def _write(self, steps: int | None = None) -> None:
        if self._hours:
            self._clock.write(steps)
