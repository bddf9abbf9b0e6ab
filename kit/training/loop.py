"""The training loop. It yields each step when it is done; recording and saving are the caller's."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kit.core.episodes import Group, Row, episodes_of
from kit.data.examples import demonstration
from kit.data.splits import Prompts
from kit.recipe import GRPO
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.rollouts.collector import Collector, RolloutBatch
from kit.training.distillation import Distillation
from kit.training.learnable import Learnable
from kit.training.progress import Progress
from kit.training.uniform import Uniform
from kit.training.update import Update, Updater


@dataclass(frozen=True)
class Step:
    progress: Progress
    """Where the run stands after this step."""
    update: Update
    seconds: float
    groups: list[Group]
    is_first_use: bool = True
    collected: RolloutBatch | None = None
    """The round that this step sampled, if it sampled one."""


def grpo_steps(
    prompts: Prompts,
    collector: Collector,
    updater: Updater,
    grpo: GRPO,
    steps_per_sample: int,
    progress: Progress,
    planned_steps: Callable[[], int] | None = None,
    distillation: Distillation | None = None,
) -> Iterator[Step]:
    """One round of sampling feeds up to `steps_per_sample` batches, and each is used `grpo.num_iterations` times.

    `planned_steps` stands for `grpo.steps`, and is asked before each step.
    """
    objective, kind = updater.objective, Learnable if grpo.select == "learnable" else Uniform
    objective = replace(objective, is_graded=distillation.grades) if distillation else objective
    selector = kind(prompts, collector, objective, steps_per_sample, progress)

    while (step := progress.step) < (steps := planned_steps() if planned_steps else grpo.steps):
        started = time.perf_counter()
        updater.begin(step)

        collected = None
        if not progress.batches:
            collector.scorer.state.global_step, collector.scorer.state.max_steps = step, steps
            size, batches_left = grpo.settled_prompts, math.ceil((steps - step) / grpo.num_iterations)
            collected, progress = selector.next_round(min(steps_per_sample, batches_left) * size, progress)
            scored = collected.groups
            batches = [objective.with_advantages(scored[i : i + size]) for i in range(0, len(scored), size)]
            batches = distillation.graded(batches) if distillation else batches
            collected = replace(collected, groups=list(itertools.chain(*batches)))
            progress = replace(progress, batches=updater.with_reference(batches))

        groups, is_first_use = progress.batch, progress.is_first_use
        update, progress = updater.update(episodes_of(groups), progress, steps)
        progress = progress.advanced(grpo.num_iterations)
        yield Step(progress, update, time.perf_counter() - started, groups, is_first_use, collected)


def supervised_steps(
    batches: Iterator[tuple[list[Row], int]], chat: ChatFormat, updater: Updater, steps: int, progress: Progress
) -> Iterator[Step]:
    """The warm start. With an advantage of 1 for every example, the libraries' CISPO loss is exactly the
    cross-entropy on the reply, in value and in gradient, so it needs no loss of its own.

    Each batch of examples comes with the number of rows that have been drawn by its end.
    """
    tool_format = ToolFormat(chat)
    for step in range(progress.step, steps):
        started = time.perf_counter()
        updater.begin(step)

        rows, drawn = next(batches)
        groups = [Group(row, [demonstration(row, chat, tool_format)]) for row in rows]
        update, progress = updater.update(episodes_of(groups), progress, steps)
        progress = replace(progress, step=step + 1, drawn=drawn)
        yield Step(progress, update, time.perf_counter() - started, groups)
