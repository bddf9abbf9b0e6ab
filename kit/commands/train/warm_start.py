"""The warm start: a saved adapter, supervised steps, or both, before GRPO."""

from collections.abc import Callable

from kit.commands.preflight import Prepared
from kit.commands.train.stage import StageRunner
from kit.commands.train.step_records import update_metrics
from kit.data.splits import Prompts
from kit.recipe import GRPO, WarmStart
from kit.runs import files
from kit.runs.checkpoints import Checkpoints
from kit.training.loop import supervised_steps

_SHARED_WITH_GRPO = {"seed", "optim", "max_grad_norm", "micro_batch", "save_every", "save_minutes", "max_new_tokens"}


class WarmStartStage:
    """`must_end` is asked between the steps of an automatic warm start, on every rank, and all must agree."""

    def __init__(self, prepared: Prepared, runner: StageRunner, must_end: Callable[[], bool] = lambda: False) -> None:
        self._prepared, self._runner, self._must_end = prepared, runner, must_end
        self._recipe, self._policy, self._run = prepared.recipe, runner.model.policy, runner.run

    def run(self) -> str | None:
        """Leave the policy at the weights that GRPO starts from. Returns words for them, or None if nothing changed."""
        folder, settings, examples = self._run.warm_start, self._recipe.warm_start, self._prepared.examples
        if not (examples or self._prepared.adapter):
            return None
        if self._policy.ranks.broadcast((folder / "weights").exists()):
            self._policy.load(folder / "weights")
        else:
            if self._prepared.adapter:
                self._policy.load(self._prepared.adapter)
            if settings and examples:
                self._supervise(settings, examples)
            self._runner.save_weights(folder / "weights")
            files.remove(folder / "checkpoints")
        return "After the warm start" if examples else "With the adapter"

    def _supervise(self, settings: WarmStart, examples: Prompts) -> None:
        grpo = GRPO(
            steps=settings.steps,
            learning_rate=settings.learning_rate,
            warmup_steps=settings.steps // 10,
            loss_type="cispo",  # see supervised_steps
            **self._recipe.grpo.model_dump(include=_SHARED_WITH_GRPO),
        )
        runner, folder, chat = self._runner, self._run.warm_start, self._policy.chat
        checkpoint = runner.latest_checkpoint(Checkpoints(folder / "checkpoints"))
        files.drop_steps_after(self._run.examples_file, checkpoint or 0)
        with runner.stage("Warm start", grpo, self._policy.initial, folder, checkpoint) as stage:
            for step in supervised_steps(examples, chat, stage.updater, grpo.steps, settings.batch_size, stage.start):
                metrics = update_metrics(step)
                runner.recorder.log_warm_start(step, metrics)
                runner.end_step(stage, step, metrics)
