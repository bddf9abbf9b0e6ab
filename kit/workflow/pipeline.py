"""A run from its loaded model on: evaluate, warm up, train, evaluate. Each part is skipped if it is on disk.

Every process of a launch runs this in step. The first has the real run folder and tells the others what is
in it; theirs is a scratch folder, and gets no weights.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from kit.checks.watch import Watch
from kit.engine import ranks
from kit.engine.feeds import ExampleFeed, RolloutFeed
from kit.engine.policy import Policy, Weights
from kit.engine.rollouts import Group
from kit.engine.stage import Stage
from kit.evaluation.replies import reply_to
from kit.evaluation.results import Reply, compare_replies, headline_of
from kit.recipe import GRPO
from kit.report.live import View
from kit.rewards.scoring import Scorer, mean
from kit.runs import files
from kit.runs.checkpoints import Checkpoints
from kit.runs.folder import RunFolder
from kit.support.errors import KitError
from kit.workflow.preparing import Prepared
from kit.workflow.records import rollout_lines, step_metrics
from kit.workflow.stopping import Stopper

Record = Callable[[list[Group], dict[str, Any]], None]


class Pipeline:
    def __init__(self, prepared: Prepared, policy: Policy, run: RunFolder, view: View, stopper: Stopper) -> None:
        self._prepared, self._recipe, self._policy = prepared, prepared.recipe, policy
        self._run, self._view, self._stopper = run, view, stopper
        self._writes = ranks.index() == 0
        self._held_out = prepared.prompts.held_out
        self._step = 0
        self._warned: set[str] = set()

    def run(self, notes: list[str]) -> None:
        start = self._latest(self._run.checkpoints)
        if start is None and self._run.metrics_file.exists():
            self._view.say("There is no whole checkpoint, so training starts again from the first step.")
        self._run.rewind(start or 0)
        self._warned = {event.get("topic") or event["message"] for event in self._run.events("warning")}
        for note in notes:
            self._warn(note)
        stages = {"before": self._replies("before")}
        reference = self._policy.initial
        if self._prepared.examples or self._prepared.adapter:
            reference = self._warm_start()
            stages["warm_start"] = self._replies("warm_start")
        self._train(reference, start)
        if self._writes:
            with files.replacing(self._run.final_weights) as folder:
                self._policy.save(folder)
        if self._held_out:
            stages["after"] = self._replies("after", reuse=False)
            decoding = self._recipe.eval.model_dump(include={"temperature", "pass_at"})
            files.write_json(self._run.eval_file, compare_replies(stages) | decoding)

    def _warm_start(self) -> Weights:
        """Leaves the policy at the warm-started weights, which become the KL reference."""
        folder, settings, examples = self._run.warm_start, self._recipe.warm_start, self._prepared.examples
        if ranks.from_first((folder / "weights").exists()):
            self._policy.load(folder / "weights")
            return self._policy.copy_weights()
        if self._prepared.adapter:
            self._policy.load(self._prepared.adapter)
        if settings and examples:
            shared = {"seed", "optim", "max_grad_norm", "micro_batch", "save_every", "save_minutes", "max_new_tokens"}
            grpo = GRPO(
                steps=settings.steps,
                learning_rate=settings.learning_rate,
                warmup_steps=settings.steps // 10,
                **self._recipe.grpo.model_dump(include=shared),
            )
            stage = Stage(
                self._policy, grpo, ExampleFeed(self._policy, examples, settings.batch_size), folder, self._warn
            )
            checkpoints = Checkpoints(folder / "checkpoints")
            self._steps(
                "Warm start",
                stage,
                grpo,
                checkpoints,
                self._latest(checkpoints),
                lambda _, metrics: self._view.step(metrics),
            )
        if self._writes:
            folder.mkdir(exist_ok=True)
            with files.replacing(folder / "weights") as partial:
                self._policy.save(partial)
            files.remove(folder / "checkpoints")
        return self._policy.copy_weights()

    def _train(self, reference: Weights, start: int | None) -> None:
        recipe, run = self._recipe, self._run
        feed = RolloutFeed(
            self._policy,
            self._prepared.prompts,
            Scorer(recipe.rewards, recipe.grpo.reward_timeout),
            recipe.grpo,
            reference,
        )
        watch = Watch()
        for metrics in files.read_lines(run.metrics_file):
            watch(metrics)
            self._view.remember(metrics)

        def record(groups: list[Group], metrics: dict[str, Any]) -> None:
            self._step = step = metrics["step"]
            metrics |= step_metrics(groups, feed, metrics["seconds"])
            if recipe.eval.every and step % recipe.eval.every == 0 and self._held_out:
                metrics |= self._progress()
            if feed.is_first_use:
                files.append_lines(run.rollouts_file, rollout_lines(step, groups))
                for group in [*groups, *feed.discarded]:
                    for rollout in group.rollouts:
                        self._log_failures(rollout.failures, group.row["prompt"], rollout.text)
            files.append_lines(run.metrics_file, [metrics])
            self._view.step(metrics, groups[-1].rollouts[-1].text)
            for topic, message in watch(metrics).items():
                self._warn(message, topic)

        stage = Stage(self._policy, recipe.grpo, feed, run.path, self._warn)
        self._step = start or 0
        if self._step < recipe.grpo.steps:  # with more steps, these would describe an earlier end
            for outdated in (run.eval_file, run.replies_file("after"), run.final_weights):
                files.remove(outdated)
        self._steps("Training", stage, recipe.grpo, run.checkpoints, start, record)

    def _steps(
        self, name: str, stage: Stage, grpo: GRPO, checkpoints: Checkpoints, start: int | None, record: Record
    ) -> None:
        if start is not None:
            stage.restore(checkpoints.path(start))
            self._view.say(f"Resuming from step {start}.")
        unsaved: list[dict[str, Any]] = []
        saved_at = time.monotonic()

        def save() -> None:
            nonlocal saved_at
            if self._writes:
                self._run.sync()  # a checkpoint must never be ahead of the logs
                scores = {"reward": mean(m.get("reward") for m in unsaved), "held_out": unsaved[-1].get("held_out")}
                with checkpoints.writing(stage.step, **scores) as folder:
                    stage.save(folder)
                checkpoints.prune(grpo.keep_checkpoints)
            unsaved.clear()
            saved_at = time.monotonic()

        def after_step(groups: list[Group], metrics: dict[str, Any]) -> None:
            record(groups, metrics)
            unsaved.append(metrics)
            must_stop = any(ranks.gather(self._stopper.is_asked))
            is_due = stage.step % grpo.save_every == 0 or time.monotonic() - saved_at > 60 * grpo.save_minutes
            if must_stop or is_due or stage.step == grpo.steps or "held_out" in metrics:
                save()
            if must_stop:
                raise KeyboardInterrupt

        self._view.phase(name, grpo.steps)
        self._stopper.can_wait = True
        try:
            stage.run(after_step)
        except Exception:
            if stage.can_save and unsaved and unsaved[-1]["step"] == stage.step:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    save()
            raise
        finally:
            self._stopper.can_wait = False

    def _replies(self, stage: str, reuse: bool = True) -> list[Reply]:
        if not self._held_out:
            return []
        if reuse and (replies := ranks.from_first(self._run.replies(stage))):
            return replies
        self._view.phase(f"Scoring {len(self._held_out)} held-out prompts ({stage.replace('_', ' ')})")
        replies = reply_to(self._policy, self._recipe, self._held_out)
        for reply in replies:
            self._log_failures(reply["failures"], reply["prompt"], reply["text"])
        files.write_lines(self._run.replies_file(stage), replies)
        return replies

    def _progress(self) -> dict[str, Any]:
        try:
            replies = reply_to(self._policy, self._recipe, self._held_out)
        except KitError as error:  # the step is done, and must not be lost to a look at its result
            self._warn(f"An evaluation during training was skipped. {error}")
            return {}
        by_reward = {name: mean(reply["rewards"][name] for reply in replies) for name in replies[0]["rewards"]}
        return {"held_out": mean(reply[headline_of(reply)] for reply in replies), "held_out_rewards": by_reward}

    def _latest(self, checkpoints: Checkpoints) -> int | None:
        return ranks.from_first(checkpoints.latest(lambda message: self._view.say(f"Warning: {message}", "yellow")))

    def _log_failures(self, failures: dict[str, str], prompt: Any, text: str) -> None:
        for name, reason in failures.items():
            self._run.add_event("reward_failure", self._step, reward=name, reason=reason, prompt=prompt, text=text)
            self._warn(
                f"The reward {name} failed on a sample and abstained ({reason}). events.jsonl has each one.",
                f"failed:{name}",
            )

    def _warn(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self._view.say(f"Warning: {message}", "yellow")
            self._run.add_event("warning", self._step, message=message, topic=topic)
