"""A training run's retention: general replies as it begins, and the verdict on them as it ends."""

import contextlib
import time
from typing import TYPE_CHECKING

from kit.commands.loaded_model import LoadedModel
from kit.commands.retention import RetentionProbe
from kit.commands.train.recorder import Recorder
from kit.commands.train.time_budget import TimeBudget
from kit.core.episodes import Row
from kit.data.retain_rows import LONG_REPLY, SHORT_REPLY
from kit.report.live import View
from kit.runs import files
from kit.runs.folder import Record, RunFolder
from kit.support.errors import UsageError

if TYPE_CHECKING:
    from kit.backends.policy import Weights


class Forgetting:
    """Each method does nothing under `eval.retain=False`."""

    def __init__(
        self, rows: list[Row], model: LoadedModel, run: RunFolder, view: View, recorder: Recorder, budget: TimeBudget
    ) -> None:
        self._rows, self._run, self._view, self._budget, self._ranks = rows, run, view, budget, model.policy.ranks
        self._probe = RetentionProbe(model, rows, recorder.warn) if rows else None

    def begin(self, start: "Weights") -> None:
        """Answer with the starting weights, which the policy has now, unless their replies are on disk."""
        if not self._probe:
            return
        self._view.phase(f"Answering {len(self._rows)} general prompts (before)")
        began = time.perf_counter()
        stored: Record = {}
        with contextlib.suppress(UsageError):  # a damaged file is written again
            stored = files.read_json(self._run.retention_start_file) if self._run.retention_start_file.exists() else {}
        stored = self._ranks.broadcast(stored)
        self._start, self._before = start, self._probe.before(stored.get("replies", []))
        self._seconds = max(time.perf_counter() - began, stored.get("seconds", 0))
        if self._before != stored.get("replies", []) or not stored:
            record = {"rows": self._rows, "replies": self._before or [], "seconds": self._seconds}
            self._run.retention_start_file.parent.mkdir(exist_ok=True)
            files.write_json(self._run.retention_start_file, record)
        self._budget.reserve_for_retention(2 * self._seconds)  # the replies may grow, or need their likelihood

    def end(self) -> None:
        """Judge the final weights, once they and their own verdict are on disk."""
        if not self._probe:
            return
        self._view.phase(f"Answering {len(self._rows)} general prompts (after)")
        second_try = self._seconds * LONG_REPLY / SHORT_REPLY
        record = self._probe.compare(
            self._before, self._start, self._run, lambda: self._budget.has_time_for(second_try)
        )
        files.write_json(self._run.retention_file, record)
        if self._run.eval_file.exists():
            files.write_json(self._run.eval_file, files.read_json(self._run.eval_file) | {"retention": record})
