"""What the warm start and GRPO share: starting or resuming a stage, ending each step, and saving the weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kit.commands.loaded_model import LoadedModel
from kit.commands.train.recorder import Recorder
from kit.commands.train.step_records import gauges
from kit.commands.train.stop_signals import Stopper
from kit.commands.train.time_budget import TimeBudget
from kit.core.protocols import Learner
from kit.recipe import GRPO
from kit.report.live import View
from kit.runs import files
from kit.runs.checkpoints import Checkpoints
from kit.runs.folder import Record, RunFolder
from kit.training.loop import Step
from kit.training.objective import Objective
from kit.training.progress import Progress
from kit.training.rate import ceiling_for
from kit.training.saving import Saver
from kit.training.update import Updater

if TYPE_CHECKING:
    from kit.backends.policy import Weights


@dataclass(frozen=True)
class Stage:
    """The training state of the warm start, or of GRPO."""

    learner: Learner
    updater: Updater
    saver: Saver
    start: Progress
    is_supervised: bool
    steps: int


@dataclass(frozen=True)
class StageRunner:
    model: LoadedModel
    run: RunFolder
    view: View
    recorder: Recorder
    stopper: Stopper
    budget: TimeBudget

    @contextlib.contextmanager
    def stage(
        self, title: str, grpo: GRPO, reference: "Weights", folder: Path, checkpoint: int | None
    ) -> Iterator[Stage]:
        """Start training, or resume from a checkpoint under `folder`. An error in the block saves the last step."""
        recipe, ranks = self.model.plan.recipe, self.model.policy.ranks
        with contextlib.closing(self.model.learner(grpo, reference, folder)) as learner:
            saver = Saver(Checkpoints(folder / "checkpoints"), learner, ranks, grpo, self.run.sync)
            start, micro_batch = Progress(), self.model.plan.budget.setup.micro_batch
            if checkpoint is not None:
                start, shrunk_to = saver.restore(checkpoint)
                micro_batch = grpo.micro_batch or min(micro_batch, shrunk_to)
                self.view.say(f"Resuming from step {checkpoint}.")
            objective, is_supervised = Objective(grpo, [*recipe.rewards], recipe.advantage), folder != self.run.path
            part = "warm_start" if is_supervised else "grpo"
            is_trained = reference is not self.model.policy.initial
            ceiling = ceiling_for(recipe.model.lora, self.model.plan.shape.hidden, is_trained)
            updater = Updater(learner, ranks, objective, micro_batch, self.recorder.warn, part, ceiling)
            self.view.phase(title, grpo.steps)
            with self.stopper.between_steps(), saver.saving_on_error():
                yield Stage(learner, updater, saver, start, is_supervised, grpo.steps)

    def end_step(self, stage: Stage, step: Step, metrics: Record) -> None:
        """Save a checkpoint if one is due, and stop if any rank was asked to."""
        must_stop = any(self.model.policy.ranks.all_gather(self.stopper.is_asked))
        is_last = step.progress.step == (stage.steps if stage.is_supervised else self.budget.steps)
        with self.budget.saving():
            stage.saver.after(step, metrics, must_save=must_stop or is_last)
        if stage.is_supervised:
            self.budget.after_warm_step(step.progress.step, step.seconds)
        stage.learner.report(gauges(metrics))
        if must_stop:
            raise KeyboardInterrupt

    def latest_checkpoint(self, checkpoints: Checkpoints) -> int | None:
        latest = checkpoints.latest(lambda message: self.view.say(f"Warning: {message}", "yellow"))
        return self.model.policy.ranks.broadcast(latest)

    def save_weights(self, folder: Path) -> None:
        if self.model.policy.ranks.rank == 0:
            folder.parent.mkdir(exist_ok=True)
            with files.replacing(folder) as partial:
                self.model.policy.save(partial)
