"""A run from its loaded model on: evaluate, warm up, train, evaluate. Each part is skipped if it is on disk.

Every rank of a launch runs this in step. Rank 0 has the real run folder and tells the others what is in it;
theirs is a scratch folder, and gets no weights.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.checks.watch import Watch
from kit.commands import run_prompts
from kit.commands.loaded_model import LoadedModel
from kit.commands.preflight import Prepared
from kit.commands.train import early_stopping
from kit.commands.train.run_setup import fingerprint_of
from kit.commands.train.step_records import gauges, rollout_lines, step_metrics, update_metrics
from kit.commands.train.stop_signals import Stopper
from kit.core.episodes import ENVIRONMENT, Group, Row
from kit.evaluation.baseline import headline_text
from kit.evaluation.halves import PICKING_SIZE, half_of, picked_on
from kit.evaluation.pairs import Reply, Stages, picking_score
from kit.evaluation.replies import reply_to, side_by_side
from kit.evaluation.results import about_the_run, compare_replies
from kit.recipe import GRPO
from kit.report.live import View
from kit.rewards.measure import metric_of, watched_metric
from kit.rewards.scoring import mean
from kit.runs import files, images
from kit.runs.checkpoints import Checkpoints
from kit.runs.folder import RunFolder
from kit.support.errors import KitError, NothingToLearn, UsageError
from kit.support.text import redact
from kit.training.loop import Step, grpo_steps, supervised_steps
from kit.training.progress import Progress
from kit.training.saving import Saver
from kit.training.update import Updater

if TYPE_CHECKING:
    from kit.backends.policy import Weights

Metrics = dict[str, Any]
_SHARED_WITH_WARM_START = {
    "seed", "optim", "max_grad_norm", "micro_batch", "save_every", "save_minutes", "max_new_tokens",
}  # fmt: skip


class Pipeline:
    def __init__(self, prepared: Prepared, model: LoadedModel, run: RunFolder, view: View, stopper: Stopper) -> None:
        self._prepared, self._recipe, self._model = prepared, prepared.recipe, model
        self._policy, self._ranks = model.policy, model.policy.ranks
        self._run, self._view, self._stopper = run, view, stopper
        self._held_out = prepared.prompts.held_out
        self._weights = {name: weight for name, _, weight in self._recipe.rewards}
        self._before: list[Reply] = []
        self._watch = Watch(watched_metric(self._recipe))
        self._step = 0
        self._warned: set[str] = set()
        self._scores: list[float] = []

    def run(self, notes: list[str]) -> None:
        if len(set(self._ranks.all_gather(fingerprint_of(self._prepared)))) > 1:
            raise UsageError("The processes read different prompts. Give each the same data, and data.edition.")
        start = self._latest(self._run.checkpoints)
        is_trained = self._ranks.broadcast(
            early_stopping.has_result(self._run, self._recipe)
        )  # so it needs no checkpoint
        files.remove(self._run.eval_file)  # it is written again at the end
        if not is_trained:
            if start is None and self._run.metrics_file.exists():
                self._view.say("There is no whole checkpoint, so training starts again from the first step.")
            self._run.rewind(start or 0)
        self._warned = {event.get("topic") or event["message"] for event in self._run.events("warning")}
        for note in notes:
            self._warn(note)

        reference = self._policy.initial
        if self._run.info().get("parent"):
            self._policy.load(self._run.parent_weights)
            reference = self._policy.copy_weights()
        self._before = self._replies("before")
        stages = {"before": self._before}
        self._say_score("Before training", stages["before"])
        if self._prepared.examples or self._prepared.adapter:
            self._warm_start()
            reference = self._policy.copy_weights()
            stages["warm_start"] = self._replies("warm_start")
            self._say_score(
                "After the warm start" if self._prepared.examples else "With the adapter", stages["warm_start"]
            )
        if is_trained:
            self._policy.load(self._run.final_weights)
        else:
            self._train(reference, start)
            self._keep_result()
        if self._held_out:
            stages["after"] = self._replies("after", reuse=False)
            self._write_evaluation(self._side_by_side(stages, self._held_out))

    def _side_by_side(self, stages: Stages, rows: list[Row]) -> Stages:
        """On rank 0 alone, since a judge may cost money."""
        judged = side_by_side(stages, self._recipe, rows) if self._ranks.rank == 0 else None
        return self._ranks.broadcast(judged) or stages

    def _write_evaluation(self, stages: Stages) -> None:
        for stage, replies in stages.items():
            files.write_lines(self._run.replies_file(stage), replies)
        decoding = self._recipe.eval.model_dump(include={"temperature", "pass_at"})
        record = compare_replies(stages, metric_of(self._recipe), self._weights, picked_on(self._run))
        files.write_json(self._run.eval_file, record | decoding | about_the_run(self._run.info()))

    def _say_score(self, when: str, replies: list[Reply]) -> None:
        if replies and (score := headline_text(replies, metric_of(self._recipe))):
            self._view.say(f"{when}, {score}.")

    def _keep_result(self) -> None:
        """run.json is told first, so that it describes the final weights whenever they exist."""
        if self._recipe.eval.patience:
            picked = self._ranks.broadcast(early_stopping.pick(self._run)) | {"stalled": self._has_stalled()}
            if picked["step"] != picked["last_step"]:
                self._policy.load(self._run.checkpoints.path(picked["step"]))
            self._run.update(picked=picked)
        self._save_weights(self._run.final_weights)

    def _warm_start(self) -> None:
        """Leaves the policy at the warm-started weights."""
        folder, settings, examples = self._run.warm_start, self._recipe.warm_start, self._prepared.examples
        if self._ranks.broadcast((folder / "weights").exists()):
            self._policy.load(folder / "weights")
            return
        if self._prepared.adapter:
            self._policy.load(self._prepared.adapter)
        if settings and examples:
            grpo = GRPO(
                steps=settings.steps,
                learning_rate=settings.learning_rate,
                warmup_steps=settings.steps // 10,
                loss_type="cispo",  # see supervised_steps
                **self._recipe.grpo.model_dump(include=_SHARED_WITH_WARM_START),
            )

            def steps(updater: Updater, progress: Progress) -> Iterator[Step]:
                return supervised_steps(examples, self._policy.chat, updater, grpo.steps, settings.batch_size, progress)

            def record(step: Step) -> Metrics:
                run_prompts.record_examples(self._run, step.progress.step, [group.row for group in step.groups])
                self._view.step(metrics := update_metrics(step))
                return metrics

            start = self._latest(Checkpoints(folder / "checkpoints"))
            files.drop_steps_after(self._run.examples_file, start or 0)
            self._take_steps("Warm start", grpo, self._policy.initial, folder, start, steps, record)
        self._save_weights(folder / "weights")
        files.remove(folder / "checkpoints")

    def _train(self, reference: "Weights", start: int | None) -> None:
        grpo, run, prompts = self._recipe.grpo, self._run, self._prepared.prompts
        for metrics in (earlier := run.metrics()):
            self._watch(metrics)
            self._view.remember(metrics)
        self._scores = early_stopping.held_out_scores(earlier)
        self._step = start or 0
        for outdated in (run.replies_file("after"), run.final_weights):  # they would describe an earlier end
            files.remove(outdated)
        if run.info().get("picked"):
            run.update(picked=None)

        def steps(updater: Updater, progress: Progress) -> Iterator[Step]:
            collector, setup = self._model.collector(self._recipe), self._model.plan.budget.setup
            remaining = grpo_steps(prompts, collector, updater, grpo, setup.steps_per_sample, progress)
            while not self._has_stalled() and (step := next(remaining, None)):
                yield step

        try:
            self._take_steps("Training", grpo, reference, run.path, start, steps, self._record)
        except NothingToLearn as error:
            if not self._step:
                raise
            self._warn(f"Training ended at step {self._step:,} of {grpo.steps:,}. {error}")

    def _has_stalled(self) -> bool:
        """As rank 0 sees it, which alone knows the scores from before a resume."""
        wait = self._recipe.eval.patience
        return bool(wait) and self._ranks.broadcast(early_stopping.has_stalled(self._scores, wait))

    def _take_steps(
        self,
        title: str,
        grpo: GRPO,
        reference: "Weights",
        folder: Path,
        start: int | None,
        steps: Callable[[Updater, Progress], Iterator[Step]],
        record: Callable[[Step], Metrics],
    ) -> None:
        """From the checkpoint `start` under `folder`, or from the beginning, to the last step."""
        with contextlib.closing(self._model.learner(grpo, reference, folder)) as learner:
            saver = Saver(Checkpoints(folder / "checkpoints"), learner, self._ranks, grpo, self._run.sync)
            progress, micro_batch = Progress(), self._model.plan.budget.setup.micro_batch
            if start is not None:
                progress, shrunk_to = saver.restore(start)
                micro_batch = grpo.micro_batch or min(micro_batch, shrunk_to)
                self._view.say(f"Resuming from step {start}.")
            updater = Updater(learner, self._ranks, grpo, micro_batch, self._warn)

            self._view.phase(title, grpo.steps)
            with self._stopper.between_steps(), saver.saving_on_error():
                for step in steps(updater, progress):
                    metrics = record(step)
                    must_stop = any(self._ranks.all_gather(self._stopper.is_asked))
                    saver.after(step, metrics, must_save=must_stop)
                    learner.report(gauges(metrics))
                    if must_stop:
                        raise KeyboardInterrupt

    def _record(self, step: Step) -> Metrics:
        self._step = step.progress.step
        metrics, every = step_metrics(step), self._recipe.eval.every
        may_be_picked = self._recipe.eval.patience and self._step == self._recipe.grpo.steps
        if every and (self._step % every == 0 or may_be_picked) and self._held_out:
            metrics |= self._held_out_metrics()
            self._scores += early_stopping.held_out_scores([metrics])
        if step.is_first_use:
            images.keep_thumbnails(self._run.path, [group.row for group in step.groups])
            files.append_lines(self._run.rollouts_file, rollout_lines(self._step, step.groups))
            self._log_group_failures([*step.groups, *(step.collected.discarded if step.collected else [])])
        files.append_lines(self._run.metrics_file, [metrics])
        self._view.step(metrics, step.groups[-1].episodes[-1].text)
        for topic, message in self._watch(metrics).items():
            self._warn(message, topic)
        return metrics

    def _save_weights(self, folder: Path) -> None:
        if self._ranks.rank == 0:
            folder.parent.mkdir(exist_ok=True)
            with files.replacing(folder) as partial:
                self._policy.save(partial)

    def _replies(self, stage: str, reuse: bool = True) -> list[Reply]:
        if not self._held_out:
            return []
        if reuse and self._ranks.broadcast(self._run.has_replies(stage, self._held_out)):
            return self._ranks.broadcast(self._run.replies(stage))
        self._view.phase(f"Scoring {len(self._held_out)} held-out prompts ({stage.replace('_', ' ')})")
        replies = reply_to(self._model.collector(self._recipe), self._recipe, self._held_out)
        for reply in replies:
            self._log_failures(reply["failures"], reply["prompt"], reply["text"])
        files.write_lines(self._run.replies_file(stage), replies)
        return replies

    def _held_out_metrics(self) -> Metrics:
        """On the picking half alone, with or without eval.patience, since any of these scores may come to pick."""
        if not (rows := half_of(self._held_out, picking=True)):
            self._warn("eval.every scores half of the held-out prompts, and none is in that half. Raise data.held_out.")
            return {}
        try:
            replies = reply_to(self._model.collector(self._recipe), self._recipe, rows)
        except KitError as error:  # the step is done, and must not be lost to a look at its result
            self._warn(f"An evaluation during training was skipped. {error}")
            return {}
        stages = self._side_by_side({"before": half_of(self._before, picking=True), "now": replies}, rows)
        latest = stages["now"]
        names = {name: None for reply in latest for name in reply["rewards"]}
        by_reward = {name: mean(reply["rewards"].get(name) for reply in latest) for name in names}
        score = picking_score(stages["before"], latest, metric_of(self._recipe), self._weights)
        return {"held_out": score, "held_out_rewards": by_reward, PICKING_SIZE: len(rows)}

    def _latest(self, checkpoints: Checkpoints) -> int | None:
        latest = checkpoints.latest(lambda message: self._view.say(f"Warning: {message}", "yellow"))
        return self._ranks.broadcast(latest)

    def _log_group_failures(self, groups: list[Group]) -> None:
        for group in groups:
            for episode in group.episodes:
                self._log_failures(episode.failures, group.row["prompt"], episode.text)

    def _log_failures(self, failures: dict[str, str], prompt: Any, text: str) -> None:
        if reason := failures.get(ENVIRONMENT):
            self._run.add_event("environment_failure", self._step, reason=reason, prompt=prompt, text=text)
            self._warn(
                f"The environment failed in an episode: {reason}. events.jsonl has each one.", "failed:environment"
            )
            return
        for name, reason in failures.items():
            self._run.add_event("reward_failure", self._step, reward=name, reason=reason, prompt=prompt, text=text)
            self._warn(
                f"The reward {name} failed on a sample ({reason}). events.jsonl has each one.",
                f"failed:{name}",
            )

    def _warn(self, message: str, topic: str | None = None) -> None:
        message = redact(message)
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self._view.say(f"Warning: {message}", "yellow")
            self._run.add_event("warning", self._step, message=message, topic=topic)
