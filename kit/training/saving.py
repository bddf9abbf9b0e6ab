"""When a stretch of training is saved, and going on from where it was."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from kit.core.protocols import Learner
from kit.core.ranks import Ranks
from kit.recipe import GRPO
from kit.rewards.scoring import mean
from kit.runs.checkpoints import Checkpoints
from kit.training import progress_file
from kit.training.loop import Step
from kit.training.progress import Progress


class Saver:
    """Every rank has one, and only rank 0's touches the disk."""

    def __init__(
        self, checkpoints: Checkpoints, learner: Learner, ranks: Ranks, grpo: GRPO, sync_logs: Callable[[], None]
    ) -> None:
        self._checkpoints, self._learner, self._ranks, self._grpo = checkpoints, learner, ranks, grpo
        self._sync_logs = sync_logs
        self._unsaved: Step | None = None
        self._rewards: list[float | None] = []
        self._held_out: float | None = None
        self._saved_at = time.monotonic()

    def restore(self, step: int) -> tuple[Progress, int]:
        """The progress at that checkpoint, and its micro-batch."""
        folder = self._checkpoints.path(step)
        self._learner.restore(folder, step)
        return self._ranks.broadcast(progress_file.read(folder) if self._ranks.rank == 0 else (Progress(), 0))

    def after(self, step: Step, metrics: dict[str, Any], must_save: bool) -> None:
        """Save a checkpoint if one is due. Called with each step once it is in the logs."""
        self._unsaved = step
        if self._grpo.select == "uniform":  # chosen groups' rewards do not tell a better policy from a worse
            self._rewards.append(metrics.get("reward"))
        self._held_out = metrics.get("held_out")
        number, grpo = step.progress.step, self._grpo
        is_due = number % grpo.save_every == 0 or time.monotonic() - self._saved_at > 60 * grpo.save_minutes
        # The ranks save together, and their clocks differ.
        if self._ranks.broadcast(must_save or is_due or "held_out" in metrics):
            self._save(step)

    @contextlib.contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # Only if the weights are still those of the last step on record.
            if self._unsaved and self._unsaved.progress.step == self._learner.steps_taken:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self._save(self._unsaved)
            raise

    def _save(self, step: Step) -> None:
        gathered = self._learner.gather_state()
        if self._ranks.rank == 0:
            self._sync_logs()  # a checkpoint must never be ahead of the logs
            number, reward = step.progress.step, mean(self._rewards)
            with self._checkpoints.writing(number, reward=reward, held_out=self._held_out) as folder:
                self._learner.save(folder, gathered)
                progress_file.write(folder, step.progress, step.update.micro_batch)
            self._checkpoints.prune(self._grpo.keep_checkpoints)
        self._unsaved, self._rewards = None, []
        self._saved_at = time.monotonic()
