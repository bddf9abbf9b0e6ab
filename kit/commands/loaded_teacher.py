"""A teacher beside a loaded student: it samples, to be measured, and grades the student's tokens."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kit.backends.sizing.estimates import TEACHER_SEQUENCES
from kit.checks.teacher_fit import NO_TOP_K
from kit.commands.loaded_model import LoadedModel
from kit.core.episodes import Row
from kit.core.protocols import Learner
from kit.data.hints import Hints
from kit.evaluation.replies import reply_to
from kit.evaluation.teacher_gap import TeacherGap
from kit.recipe import GRPO, Teacher
from kit.rollouts.collector import Collector
from kit.rollouts.hinted import Hinted
from kit.support.errors import UsageError
from kit.training.distillation import Distillation
from kit.training.passes import Passes

if TYPE_CHECKING:
    from kit.backends.policy import Weights

_AS_THE_STUDENT = {"temperature", "seed", "max_prompt_tokens", "max_new_tokens"}


class LoadedTeacher:
    def __init__(self, student: LoadedModel, teacher: Teacher, start: "Weights") -> None:
        """`start` is the student's weights as GRPO begins."""
        self._student, self._plan, self._hints = student, student.plan, Hints(teacher, student.policy.chat)
        self._policy, place = student.teacher_policy or student.policy, student.plan.teacher
        self._at_work: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._fits_sampler = not student.teacher_policy
        if self._fits_sampler:
            weights = start if teacher.model is None else self._policy.initial
            if place and place.adapter:
                weights = self._policy.adapter_in(place.adapter)
                self._fits_sampler = self._policy.has_shapes_of(weights)
            self._at_work = functools.partial(self._policy.using, weights)
        elif place and place.is_parked:
            self._at_work = self._policy.visiting

    def gap(self, rows: Sequence[Row], watched: Callable[[Collector], Collector] = lambda c: c) -> TeacherGap | None:
        """Score the student and then the teacher on these rows, as the verdict would."""
        recipe, setup = self._plan.recipe.replace({"eval.pass_at": None}), self._plan.budget.setup
        collector = self._student.collector(recipe)
        ours = reply_to(watched(collector), recipe, rows)  # first, since vLLM gives its memory back once it has sampled
        if not self._fits_sampler:
            setup = replace(setup, max_sequences=TEACHER_SEQUENCES)
            collector = replace(collector, sampler=self._plan.backend.without_vllm().sampler(self._policy, setup))
        if self._hints.teacher.hint:
            context = recipe.grpo_with_hints.context
            collector = replace(collector, rollout=Hinted(collector.rollout, self._hints, context))
        with self._at_work():
            theirs = reply_to(watched(collector), recipe, rows)
        return TeacherGap.of(ours, theirs, recipe, rows)

    @functools.cached_property
    def own_learner(self) -> Learner | None:
        """For the log-probabilities of a teacher on another base. It is never stepped."""
        if not self._student.teacher_policy:
            return None
        plan, policy = self._plan, self._policy
        grpo = GRPO(**plan.recipe.grpo_with_hints.model_dump(include=_AS_THE_STUDENT))
        with self._at_work(), tempfile.TemporaryDirectory() as folder:
            return plan.backend.learner(policy, grpo, plan.budget.setup, policy.initial, Path(folder))

    def distillation(self, students: Learner, warn: Callable[[str], None]) -> Distillation:
        plan, size = self._plan, self._plan.budget.setup.micro_batch
        assert plan.teacher
        learner, vocabulary = self.own_learner or students, min(plan.shape.vocabulary, plan.teacher.shape.vocabulary)
        if self._hints.teacher.top_k and not (learner.has_top_k and students.has_top_k):
            raise UsageError(NO_TOP_K)
        passes = Passes(learner, self._policy.ranks, size, bool(plan.recipe.grpo.micro_batch), warn)
        return Distillation(plan.recipe, self._hints, passes, self._at_work, vocabulary)
