"""A run from its loaded model on: score, warm start, GRPO, score again. Each part is skipped if it is on disk.

Every rank of a launch runs this in step. Rank 0 has the real run folder and tells the others what is in it;
theirs is a scratch folder, and gets no weights.
"""

from typing import TYPE_CHECKING

from kit.commands.loaded_model import LoadedModel
from kit.commands.loaded_teacher import LoadedTeacher
from kit.commands.preflight import Prepared
from kit.commands.train import early_stopping
from kit.commands.train.forgetting import Forgetting
from kit.commands.train.held_out import HeldOut
from kit.commands.train.recorder import Recorder
from kit.commands.train.stage import StageRunner
from kit.commands.train.step_records import step_metrics
from kit.commands.train.stop_signals import Stopper
from kit.commands.train.time_budget import Clock, TimeBudget
from kit.commands.train.warm_start import WarmStartStage
from kit.evaluation import teacher_gap
from kit.report.live import View
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import KitError, NothingToLearn, UsageError
from kit.training.loop import grpo_steps

if TYPE_CHECKING:
    from kit.backends.policy import Weights


class Pipeline:
    def __init__(
        self, prepared: Prepared, model: LoadedModel, run: RunFolder, view: View, stopper: Stopper, clock: Clock
    ) -> None:
        self._prepared, self._model, self._run, self._view = prepared, model, run, view
        self._recipe, self._policy, self._ranks = prepared.recipe, model.policy, model.policy.ranks
        self._recorder = Recorder(run, self._recipe, prepared.chat, view)
        self._budget = TimeBudget(prepared, clock, self._ranks, self._recorder, view)
        self._runner = StageRunner(model, run, view, self._recorder, stopper, self._budget)
        self._held_out = HeldOut(prepared.prompts.held_out, model, run, view, self._recorder, self._budget)
        self._forgetting = Forgetting(prepared.retain, model, run, view, self._recorder, self._budget)

    def run(self, notes: list[str], check: bool) -> None:
        prepared, run, policy = self._prepared, self._run, self._policy
        if len(set(self._ranks.all_gather(f"{prepared.fingerprint} {prepared.prompts.proof.dropped}"))) > 1:
            raise UsageError("The processes read different prompts. Give each the same data.")
        checkpoint = self._runner.latest_checkpoint(run.checkpoints)
        is_trained = self._ranks.broadcast(early_stopping.has_result(run, self._recipe))
        for result in (run.eval_file, run.retention_file):  # they are written again at the end
            files.remove(result)
        if not is_trained:
            self._rewind(checkpoint)
        self._recorder.begin(notes)

        reference = policy.initial  # for the KL penalty: the weights that GRPO starts from
        if run.info().parent:
            policy.load(run.parent_weights)
            reference = policy.copy_weights()
        self._held_out.score_start("before", "Before training")
        self._forgetting.begin(reference)

        if when := WarmStartStage(prepared, self._runner, self._budget.warm_start_must_end).run():
            reference = policy.copy_weights()
            self._held_out.score_start("warm_start", when)

        if is_trained:
            policy.load(run.final_weights)
        else:
            teacher = LoadedTeacher(self._model, self._recipe.teacher, reference) if self._recipe.teacher else None
            if teacher and check and checkpoint is None:
                self._measure(teacher)
            self._grpo(reference, checkpoint, teacher)
            self._keep_result()
        self._held_out.score_result()
        self._forgetting.end()

    def _measure(self, teacher: LoadedTeacher) -> None:
        """Stop before a teacher that is clearly worse than the student can do harm."""
        if not self._recipe.rewards.functions:
            return
        rows = self._prepared.prompts.first(teacher_gap.PROMPTS)
        self._view.phase(f"Scoring the teacher and the student on {len(rows)} prompts")
        if not (gap := self._ranks.broadcast(teacher.gap(rows))):
            self._recorder.warn(teacher_gap.UNSCORED)
            return
        self._run.update(teacher_gap=gap.as_json())
        if gap.verdict == "worse":
            raise KitError(f"{gap.text(self._recipe)} To train all the same, add --no-check (check=False).")
        (self._view.say if gap.verdict == "better" else self._recorder.warn)(gap.text(self._recipe))

    def _grpo(self, reference: "Weights", checkpoint: int | None, teacher: LoadedTeacher | None) -> None:
        grpo, run, recorder, prompts = self._recipe.grpo, self._run, self._recorder, self._prepared.prompts
        recorder.resume_at(checkpoint or 0)
        for outdated in (run.replies_file("after"), run.final_weights):  # they would describe an earlier end
            files.remove(outdated)
        if run.info().picked:
            run.update(picked=None)
        collector, setup, budget = self._model.collector(self._recipe), self._model.plan.budget.setup, self._budget
        try:
            with self._runner.stage("Training", grpo, reference, run.path, checkpoint) as stage:
                budget.begin_grpo(run.metrics(), stage.start)
                distillation = teacher.distillation(stage.learner, recorder.warn) if teacher else None
                held = setup.steps_per_sample
                steps = grpo_steps(
                    prompts, collector, stage.updater, grpo, held, stage.start, lambda: budget.steps, distillation
                )
                while not self._has_stalled() and (step := next(steps, None)):
                    recorder.step = step.progress.step
                    metrics = step_metrics(step) | ({"planned_steps": budget.steps} if grpo.hours else {})
                    budget.after_step(metrics, step.progress)
                    metrics |= self._held_out.score_step(recorder.step)
                    recorder.log_grpo(step, metrics)
                    self._runner.end_step(stage, step, metrics)
        except NothingToLearn as error:
            why = f"{error} {recorder.remedy(error.groups)}"
            if not recorder.step:
                raise NothingToLearn(why) from None
            planned = f"{'about ' * bool(grpo.hours)}{budget.steps:,}"
            recorder.warn(f"Training ended at step {recorder.step:,} of {planned}. {why}")

    def _keep_result(self) -> None:
        """Save the final weights. run.json is told first, so that it describes them whenever they exist."""
        if patience := self._recipe.eval.patience:
            picked = self._ranks.broadcast(early_stopping.pick(self._run, patience))
            if picked.step != picked.last_step:
                self._policy.load(self._run.checkpoints.path(picked.step))
            self._run.update(picked=picked)
        self._runner.save_weights(self._run.final_weights)

    def _has_stalled(self) -> bool:
        """Whether to stop early, as rank 0 sees it: that alone knows the scores from before a resume."""
        wait = self._recipe.eval.patience
        return bool(wait) and self._ranks.broadcast(early_stopping.has_stalled(self._recorder.held_out_scores, wait))

    def _rewind(self, checkpoint: int | None) -> None:
        if checkpoint is None and self._run.metrics_file.exists():
            self._view.say("There is no whole checkpoint, so training starts again from the first step.")
        self._run.rewind(checkpoint or 0)
