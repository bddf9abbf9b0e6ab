"""Training until a held-out score is reached, on the kit's loop or on the plain script. Scoring is not timed."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import sides
from kit.commands.loaded_model import load_model
from kit.commands.loaded_teacher import LoadedTeacher
from kit.commands.preflight import Prepared, prepare
from kit.planning.planner import plan_to_run
from kit.recipe import Recipe
from kit.training.loop import grpo_steps
from kit.training.objective import Objective
from kit.training.progress import Progress
from kit.training.rate import ceiling_for
from kit.training.update import Updater

Scoring = Callable[[Any, Prepared], float]
"""From the network as it is now, and its run's data."""


@dataclass
class Race:
    """One run towards a target. If it gives up, its figures are lower bounds."""

    target: float
    every: int = 1
    """Steps between scores."""
    most_seconds: float = float("inf")
    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """On one thread, other programs change these less than they do the clock's."""
    completions: int = 0
    tied: list[float] = field(default_factory=list)
    """The share of each step's groups."""
    score: float = 0.0
    cpu_mark: float = 0.0

    @property
    def has_arrived(self) -> bool:
        return self.score >= self.target

    def after_step(self, seconds: float, completions: int, score: Callable[[], float]) -> None:
        self.steps, self.seconds, self.completions = (
            self.steps + 1,
            self.seconds + seconds,
            self.completions + completions,
        )
        self.cpu_seconds += time.process_time() - self.cpu_mark
        if self.steps % self.every == 0:
            self.score = score()
        self.cpu_mark = time.process_time()
        if self.has_arrived or self.seconds > self.most_seconds:
            raise sides.Enough

    def __str__(self) -> str:
        said = f"{self.score:.0%} after {self.steps} steps, {self.completions:,} completions and {self.seconds:.0f} s"
        said += f" ({self.cpu_seconds:.0f} s of CPU)"
        return said if self.has_arrived else f"{said}, and gave up"


def on_the_kit(recipe: Recipe, scoring: Scoring, race: Race) -> Race:
    prepared = prepare(plan_to_run(recipe))
    recipe, grpo = prepared.recipe, prepared.recipe.grpo
    model, setup = load_model(prepared.plan, prepared.chat), prepared.plan.budget.setup
    learner = model.learner(grpo, model.policy.initial, Path("trainer"))
    objective = Objective(grpo, [*recipe.rewards], recipe.advantage)
    ceiling = ceiling_for(recipe.model.lora, prepared.plan.shape.hidden, is_trained=False)
    updater = Updater(learner, model.policy.ranks, objective, setup.micro_batch, print, ceiling=ceiling)
    teacher = recipe.teacher and LoadedTeacher(model, recipe.teacher, model.policy.initial).distillation(learner, print)
    collector, held = model.collector(recipe), setup.steps_per_sample
    steps = grpo_steps(prepared.prompts, collector, updater, grpo, held, Progress(), distillation=teacher)
    race.cpu_mark = time.process_time()
    with contextlib.suppress(sides.Enough):
        for step in steps:
            race.tied.append(sum(group.is_tied for group in step.groups) / len(step.groups))
            completions = step.collected.stats.completions if step.collected else 0
            race.after_step(step.seconds, completions, lambda: scoring(model.policy.model, prepared))
    return race


def on_the_plain_script(recipe: Recipe, scoring: Scoring, race: Race) -> Race:
    resumed = 0.0

    def progress(step: int, loaded: tuple[Any, Prepared]) -> None:
        nonlocal resumed
        if step:
            race.after_step(time.perf_counter() - resumed, recipe.grpo.completions_per_step, lambda: scoring(*loaded))
        resumed, race.cpu_mark = time.perf_counter(), time.process_time()

    with contextlib.suppress(sides.Enough):
        sides.run_baseline(recipe, progress=progress)
    return race
