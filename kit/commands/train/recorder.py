"""A training run's logs and warnings, on disk and on the screen."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from kit.checks.watch import Watch
from kit.commands.train.early_stopping import held_out_scores
from kit.commands.train.step_records import rollout_lines
from kit.core.episodes import ENVIRONMENT, Group
from kit.data.conversations import REPLY, TURNS
from kit.evaluation.remedies import remedy_for
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.report.live import View
from kit.rewards.measure import watched_metric
from kit.runs import files, images
from kit.runs.folder import Record, RunFolder
from kit.support.text import redact
from kit.training.loop import Step

_GROUPS_FOR_A_REMEDY = 32


class Recorder:
    def __init__(self, run: RunFolder, recipe: Recipe, chat: ChatFormat, view: View) -> None:
        self._run, self._recipe, self._chat, self._view = run, recipe, chat, view
        self.step = 0
        """The GRPO step that events are logged under."""
        self.held_out_scores: list[float] = []
        self._warned: set[str] = set()
        self._watch = Watch(watched_metric(recipe), lambda: self.remedy(self._groups))
        self._groups: deque[Group] = deque(maxlen=_GROUPS_FOR_A_REMEDY)

    def begin(self, notes: list[str]) -> None:
        """Give the set-up's warnings. A resumed run repeats none that its log holds."""
        self._warned = {event.get("topic") or event["message"] for event in self._run.events("warning")}
        for note in notes:
            self.warn(note)

    def resume_at(self, step: int) -> None:
        """Read back the steps that metrics.jsonl holds."""
        earlier = self._run.metrics()
        self.step, self.held_out_scores = step, held_out_scores(earlier)
        for metrics in earlier:
            self._watch(metrics)
            self._view.remember(metrics)

    def log_warm_start(self, step: Step, metrics: Record) -> None:
        rows = [{name: value for name, value in g.row.items() if name not in (REPLY, TURNS)} for g in step.groups]
        self._run.warm_start.mkdir(exist_ok=True)
        files.append_lines(self._run.examples_file, [{"step": step.progress.step, "rows": rows}])
        self._view.step(metrics)

    def log_grpo(self, step: Step, metrics: Record) -> None:
        if step.is_first_use:
            self._groups += step.groups
            images.keep_thumbnails(self._run.path, [group.row for group in step.groups])
            files.append_lines(self._run.rollouts_file, rollout_lines(step.progress.step, step.groups))
            for group in [*step.groups, *(step.collected.discarded if step.collected else [])]:
                for episode in group.episodes:
                    self.log_failures(episode.failures, group.row["prompt"], episode.text)
        files.append_lines(self._run.metrics_file, [metrics])
        self.held_out_scores += held_out_scores([metrics])
        self._view.step(metrics, step.groups[-1].episodes[-1].text)
        for topic, message in self._watch(metrics).items():
            self.warn(message, topic)

    def log_failures(self, failures: dict[str, str], prompt: Any, text: str) -> None:
        see = "events.jsonl has each one."
        if reason := failures.get(ENVIRONMENT):
            self._run.add_event("environment_failure", self.step, reason=reason, prompt=prompt, text=text)
            player = "agent" if self._recipe.agent else "environment"
            self.warn(f"The {player} failed in an episode: {reason.rstrip('.')}. {see}", "failed:environment")
            return
        for name, reason in failures.items():
            self._run.add_event("reward_failure", self.step, reward=name, reason=reason, prompt=prompt, text=text)
            self.warn(f"The reward {name} failed on a sample ({reason}). {see}", f"failed:{name}")

    def remedy(self, groups: Sequence[Group]) -> str:
        """What to do about these groups' ties. Steps that are read back after a resume have none."""
        return remedy_for(list(groups), self._recipe, self._chat, is_training=True).text if groups else ""

    def warn(self, message: str, topic: str | None = None) -> None:
        """Warn once for each topic, or for each message that has none."""
        message = redact(message)
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self._view.say(f"Warning: {message}", "yellow")
            self._run.add_event("warning", self.step, message=message, topic=topic)
