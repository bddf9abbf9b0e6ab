"""A run from its loaded model on: score, warm start, GRPO, score again. Each part is skipped if it is on disk.

Every rank of a launch runs this in step. Rank 0 has the real run folder and tells the others what is in it;
theirs is a scratch folder, and gets no weights.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kit.commands.loaded_model import LoadedModel
from kit.commands.preflight import Prepared
from kit.commands.train import early_stopping
from kit.commands.train.held_out import HeldOut
from kit.commands.train.recorder import Recorder
from kit.commands.train.step_records import gauges, step_metrics, update_metrics
from kit.commands.train.stop_signals import Stopper
from kit.core.protocols import Learner
from kit.data.splits import Prompts
from kit.recipe import GRPO, WarmStart
from kit.report.live import View
from kit.runs import files
from kit.runs.checkpoints import Checkpoints
from kit.runs.folder import Record, RunFolder
from kit.support.errors import NothingToLearn, UsageError
from kit.training.loop import Step, grpo_steps, supervised_steps
from kit.training.objective import Objective
from kit.training.progress import Progress
from kit.training.saving import Saver
from kit.training.update import Updater

if TYPE_CHECKING:
    from kit.backends.policy import Weights

_SHARED_WITH_WARM_START = {
    "seed", "optim", "max_grad_norm", "micro_batch", "save_every", "save_minutes", "max_new_tokens",
}  # fmt: skip


@dataclass(frozen=True)
class _Stage:
    """The training state of the warm start, or of GRPO."""

    learner: Learner
    updater: Updater
    saver: Saver
    start: Progress


class Pipeline:
    def __init__(self, prepared: Prepared, model: LoadedModel, run: RunFolder, view: View, stopper: Stopper) -> None:
        self._prepared, self._model, self._run, self._view, self._stopper = prepared, model, run, view, stopper
        self._recipe, self._policy, self._ranks = prepared.recipe, model.policy, model.policy.ranks
        self._recorder = Recorder(run, self._recipe, view)
        self._held_out = HeldOut(prepared.prompts.held_out, model, run, view, self._recorder)

    def run(self, notes: list[str]) -> None:
        prepared, run, policy = self._prepared, self._run, self._policy
        if len(set(self._ranks.all_gather(prepared.fingerprint))) > 1:
            raise UsageError("The processes read different prompts. Give each the same data.")
        checkpoint = self._latest_checkpoint(run.checkpoints)
        is_trained = self._ranks.broadcast(early_stopping.has_result(run, self._recipe))
        files.remove(run.eval_file)  # it is written again at the end
        if not is_trained:
            self._rewind(checkpoint)
        self._recorder.begin(notes)

        reference = policy.initial  # for the KL penalty: the weights that GRPO starts from
        if run.info().parent:
            policy.load(run.parent_weights)
            reference = policy.copy_weights()
        self._held_out.score_start("before", "Before training")

        if prepared.examples or prepared.adapter:
            self._warm_start()
            reference = policy.copy_weights()
            when = "After the warm start" if prepared.examples else "With the adapter"
            self._held_out.score_start("warm_start", when)

        if is_trained:
            policy.load(run.final_weights)
        else:
            self._grpo(reference, checkpoint)
            self._keep_result()
        self._held_out.score_result()

    def _warm_start(self) -> None:
        """Leave the policy at the warm-started weights."""
        folder, settings, examples = self._run.warm_start, self._recipe.warm_start, self._prepared.examples
        if self._ranks.broadcast((folder / "weights").exists()):
            self._policy.load(folder / "weights")
            return
        if self._prepared.adapter:
            self._policy.load(self._prepared.adapter)
        if settings and examples:
            self._supervise(settings, examples, folder)
        self._save_weights(folder / "weights")
        files.remove(folder / "checkpoints")

    def _supervise(self, settings: WarmStart, examples: Prompts, folder: Path) -> None:
        grpo = GRPO(
            steps=settings.steps,
            learning_rate=settings.learning_rate,
            warmup_steps=settings.steps // 10,
            loss_type="cispo",  # see supervised_steps
            **self._recipe.grpo.model_dump(include=_SHARED_WITH_WARM_START),
        )
        chat, checkpoint = self._policy.chat, self._latest_checkpoint(Checkpoints(folder / "checkpoints"))
        files.drop_steps_after(self._run.examples_file, checkpoint or 0)
        with self._stage("Warm start", grpo, self._policy.initial, folder, checkpoint) as stage:
            for step in supervised_steps(examples, chat, stage.updater, grpo.steps, settings.batch_size, stage.start):
                metrics = update_metrics(step)
                self._recorder.log_warm_start(step, metrics)
                self._end_step(stage, step, metrics)

    def _grpo(self, reference: "Weights", checkpoint: int | None) -> None:
        grpo, run, recorder, prompts = self._recipe.grpo, self._run, self._recorder, self._prepared.prompts
        recorder.resume_at(checkpoint or 0)
        for outdated in (run.replies_file("after"), run.final_weights):  # they would describe an earlier end
            files.remove(outdated)
        if run.info().picked:
            run.update(picked=None)
        collector, setup = self._model.collector(self._recipe), self._model.plan.budget.setup
        try:
            with self._stage("Training", grpo, reference, run.path, checkpoint) as stage:
                steps = grpo_steps(prompts, collector, stage.updater, grpo, setup.steps_per_sample, stage.start)
                while not self._has_stalled() and (step := next(steps, None)):
                    recorder.step = step.progress.step
                    metrics = step_metrics(step) | self._held_out.score_step(recorder.step)
                    recorder.log_grpo(step, metrics)
                    self._end_step(stage, step, metrics)
        except NothingToLearn as error:
            if not recorder.step:
                raise
            recorder.warn(f"Training ended at step {recorder.step:,} of {grpo.steps:,}. {error}")

    def _keep_result(self) -> None:
        """Save the final weights. run.json is told first, so that it describes them whenever they exist."""
        if patience := self._recipe.eval.patience:
            picked = self._ranks.broadcast(early_stopping.pick(self._run, patience))
            if picked.step != picked.last_step:
                self._policy.load(self._run.checkpoints.path(picked.step))
            self._run.update(picked=picked)
        self._save_weights(self._run.final_weights)

    @contextlib.contextmanager
    def _stage(
        self, title: str, grpo: GRPO, reference: "Weights", folder: Path, checkpoint: int | None
    ) -> Iterator[_Stage]:
        """Start training, or resume from a checkpoint under `folder`. An error in the block saves the last step."""
        with contextlib.closing(self._model.learner(grpo, reference, folder)) as learner:
            saver = Saver(Checkpoints(folder / "checkpoints"), learner, self._ranks, grpo, self._run.sync)
            start, micro_batch = Progress(), self._model.plan.budget.setup.micro_batch
            if checkpoint is not None:
                start, shrunk_to = saver.restore(checkpoint)
                micro_batch = grpo.micro_batch or min(micro_batch, shrunk_to)
                self._view.say(f"Resuming from step {checkpoint}.")
            objective = Objective(grpo, [*self._recipe.rewards], self._recipe.advantage)
            updater = Updater(
                learner, self._ranks, objective, micro_batch, self._recorder.warn, grpo is not self._recipe.grpo
            )
            self._view.phase(title, grpo.steps)
            with self._stopper.between_steps(), saver.saving_on_error():
                yield _Stage(learner, updater, saver, start)

    def _end_step(self, stage: _Stage, step: Step, metrics: Record) -> None:
        """Save a checkpoint if one is due, and stop if any rank was asked to."""
        must_stop = any(self._ranks.all_gather(self._stopper.is_asked))
        stage.saver.after(step, metrics, must_save=must_stop)
        stage.learner.report(gauges(metrics))
        if must_stop:
            raise KeyboardInterrupt

    def _has_stalled(self) -> bool:
        """As rank 0 sees it, which alone knows the scores from before a resume."""
        wait = self._recipe.eval.patience
        return bool(wait) and self._ranks.broadcast(early_stopping.has_stalled(self._recorder.held_out_scores, wait))

    def _latest_checkpoint(self, checkpoints: Checkpoints) -> int | None:
        latest = checkpoints.latest(lambda message: self._view.say(f"Warning: {message}", "yellow"))
        return self._ranks.broadcast(latest)

    def _rewind(self, checkpoint: int | None) -> None:
        if checkpoint is None and self._run.metrics_file.exists():
            self._view.say("There is no whole checkpoint, so training starts again from the first step.")
        self._run.rewind(checkpoint or 0)

    def _save_weights(self, folder: Path) -> None:
        if self._ranks.rank == 0:
            folder.parent.mkdir(exist_ok=True)
            with files.replacing(folder) as partial:
                self._policy.save(partial)
