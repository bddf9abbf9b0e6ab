"""The warm start: a saved adapter, supervised steps, or both, before GRPO."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from kit.commands.preflight import Prepared
from kit.commands.train.stage import Stage, StageRunner
from kit.commands.train.step_records import update_metrics
from kit.core.episodes import Row
from kit.core.protocols import SamplingParams
from kit.data.lessons import TRIED_ROWS, Lesson, NoLesson, lesson_for, usual_marks
from kit.data.splits import Prompts
from kit.recipe import GRPO, WarmStart
from kit.recipe.fields import AUTO_WARM_START
from kit.runs import files
from kit.runs.checkpoints import Checkpoints
from kit.runs.records import AutoWarmStartRecord, ProbeRecord
from kit.support.errors import KitError, UsageError
from kit.training import cold_start
from kit.training.loop import supervised_steps
from kit.training.rate import supervised_rate

_SHARED_WITH_GRPO = {"seed", "optim", "max_grad_norm", "micro_batch", "save_every", "save_minutes", "max_new_tokens"}
_NO_TIME = "its share of grpo.hours is spent"


class WarmStartStage:
    """`must_end` is asked between the steps of an automatic warm start, on every rank, and all must agree."""

    def __init__(self, prepared: Prepared, runner: StageRunner, must_end: Callable[[], bool] = lambda: False) -> None:
        self._prepared, self._runner, self._must_end = prepared, runner, must_end
        self._recipe, self._policy, self._run = prepared.recipe, runner.model.policy, runner.run
        self._auto: AutoWarmStartRecord | None = None

    def run(self) -> str | None:
        """Leave the policy at the weights that GRPO starts from. Returns words for them, or None if nothing changed."""
        weights, adapter, examples = self._run.warm_start_weights, self._prepared.adapter, self._prepared.examples
        if self._policy.ranks.broadcast(weights.exists()):
            self._policy.load(weights)
            self._auto = self._policy.ranks.broadcast(self._run.info().auto_warm_start)
        else:
            if adapter:
                self._policy.load(adapter)
            if (settings := self._recipe.fixed_warm_start) and examples:
                self._teach_fixed(settings, examples)
            elif self._recipe.warm_start == "auto":
                self._teach_if_cold()
            if self._has_taught or adapter:
                self._runner.save_weights(weights)
                files.remove(self._run.warm_start / "checkpoints")
        return "After the warm start" if self._has_taught else "With the adapter" if adapter else None

    @property
    def _has_taught(self) -> bool:
        return bool(self._prepared.examples or (self._auto and self._auto.is_needed))

    def _teach_fixed(self, settings: WarmStart, examples: Prompts) -> None:
        size = settings.batch_size
        with self._stage("Warm start", settings, warmup_steps=settings.steps // 10) as stage:
            rows, ends = examples.stream(stage.start.drawn), itertools.count(stage.start.drawn + size, size)
            for _ in self._steps(stage, settings, ((list(itertools.islice(rows, size)), end) for end in ends)):
                pass

    def _teach_if_cold(self) -> None:
        ranks, rows = self._policy.ranks, self._prepared.prompts.first(TRIED_ROWS)
        self._auto = ranks.broadcast(self._run.info().auto_warm_start)
        if self._auto and not self._auto.is_needed:
            return
        try:
            lesson = lesson_for(self._recipe, self._policy.chat, rows)
            top = ranks.broadcast(usual_marks(lesson, rows))
        except KitError as error:
            if self._auto:  # its steps are on record, and cannot be followed by others of another kind
                raise UsageError(f"The warm start cannot go on: {error}") from error
            self._decide(is_needed=False, decision=f"No warm start: {str(error).rstrip('.')}.")
            return
        if not self._auto:
            self._runner.view.phase(f"Sampling {cold_start.FIRST_GROUPS} groups, to see if a warm start is needed")
            probe = self._probe(0, top)
            is_cold, decision = cold_start.is_cold(probe), f"No warm start is needed: only {_in_words(probe)}."
            if is_cold:
                decision = (
                    f"Warm start: {_in_words(probe)}. Teaching the {lesson.source} until few tie there, for at most "
                    f"{AUTO_WARM_START.steps} steps."
                )
            self._decide(is_needed=is_cold, decision=decision, probes=[probe])
        if self._has_taught:
            self._teach_until_warm(lesson, top)

    def _teach_until_warm(self, lesson: Lesson, top: float) -> None:
        assert self._auto
        settings, ranks, say = AUTO_WARM_START, self._policy.ranks, self._runner.view.say
        with self._stage("Warm start, up to its cap", settings, warmup_steps=5, lr_scheduler_type="cosine") as stage:
            step, ending = stage.start.step, f"{settings.steps} is the most that it takes"
            probes = [probe for probe in self._auto.probes if probe.step <= step]
            batches = cold_start.taught_batches(
                lesson, self._prepared.prompts, settings.batch_size, stage.start.drawn, ranks
            )
            try:
                for step in itertools.chain([stage.start.step], self._steps(stage, settings, batches)):
                    if cold_start.is_probe_due(step) and probes[-1].step < step:
                        probes.append(self._probe(step, top))
                        self._record(probes=probes)
                        say(f"After {step} steps, {_in_words(probes[-1])}.")
                    if reason := cold_start.why_enough(probes) or (step and self._must_end() and _NO_TIME):
                        ending = reason
                        break
            except NoLesson as error:
                ending = str(error)
        self._record(probes=probes, steps=step, ending=f"The warm start ended after {step} steps: {ending}.")
        say(str(self._auto.ending))

    def _probe(self, step: int, top: float) -> ProbeRecord:
        """Sample training prompts as GRPO would. The same prompts and seed make one probe comparable with the next."""
        grpo, count = self._recipe.grpo, cold_start.LATER_GROUPS if step else cold_start.FIRST_GROUPS
        rows = list(itertools.islice(cold_start.training_rows(self._prepared.prompts), count))
        collector, seed = self._runner.model.collector(self._recipe), self._policy.ranks.seed_for(grpo.seed, "probe")
        groups = collector.collect(rows, grpo.group_size, SamplingParams.of(grpo), seed).groups
        return self._policy.ranks.broadcast(cold_start.probe_of(groups, self._recipe, top, step))

    def _decide(self, **fields: Any) -> None:
        self._record(**fields)
        self._runner.view.say(fields["decision"])

    def _record(self, **fields: Any) -> None:
        self._auto = self._auto.replace(**fields) if self._auto else AutoWarmStartRecord(**fields)
        self._run.update(auto_warm_start=self._auto)

    def _stage(self, title: str, settings: WarmStart, **schedule: Any) -> AbstractContextManager[Stage]:
        rate = settings.learning_rate
        grpo = GRPO(
            steps=settings.steps,
            learning_rate=supervised_rate(self._recipe.model.lora, self._prepared.plan.shape.hidden)
            if rate == "auto"
            else rate,
            loss_type="cispo",  # see supervised_steps
            **schedule,
            **self._recipe.grpo.model_dump(include=_SHARED_WITH_GRPO),
        )
        checkpoint = self._runner.latest_checkpoint(Checkpoints(self._run.warm_start / "checkpoints"))
        files.drop_steps_after(self._run.examples_file, checkpoint or 0)
        return self._runner.stage(title, grpo, self._policy.initial, self._run.warm_start, checkpoint)

    def _steps(self, stage: Stage, settings: WarmStart, batches: Iterator[tuple[list[Row], int]]) -> Iterator[int]:
        """Take steps, and yield the number of each once it is on record."""
        for step in supervised_steps(batches, self._policy.chat, stage.updater, settings.steps, stage.start):
            metrics = update_metrics(step)
            self._runner.recorder.log_warm_start(step, metrics)
            self._runner.end_step(stage, step, metrics)
            yield step.progress.step


def _in_words(probe: ProbeRecord) -> str:
    return (
        f"{probe.at_bottom} of {probe.groups} sampled groups tie at the bottom, and {probe.varied} "
        f"{'varies' if probe.varied == 1 else 'vary'} (mean score {probe.score:.2f})"
    )
