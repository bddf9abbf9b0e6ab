"""A stretch of training, from any checkpoint to the last step: sample, reward, loss, step."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from safetensors.torch import load_file, save_file

from kit.engine import ranks
from kit.engine.feeds import Feed
from kit.engine.policy import Policy
from kit.engine.rollouts import Group, rollouts_of, seed_for
from kit.engine.settings import config_arguments
from kit.engine.trainer import KitTrainer
from kit.engine.update import Updater
from kit.recipe import GRPO
from kit.runs import files
from kit.support.errors import UsageError, one_line

AfterStep = Callable[[list[Group], dict[str, Any]], None]


class Stage(transformers.TrainerCallback):
    def __init__(self, policy: Policy, grpo: GRPO, feed: Feed, output_dir: Path, warn: Callable[[str], None]) -> None:
        self.step = 0
        self.can_save = False
        """False until training has begun, and while the optimiser is changing the weights."""
        self._policy, self._grpo, self._feed = policy, grpo, feed
        self._saved: dict[str, Any] | None = None
        try:
            args = trl.GRPOConfig(**config_arguments(grpo, policy.setup, str(output_dir)))
            self.trainer = KitTrainer(policy, args, self._compute_gradient, self)
        except (ValueError, TypeError, RuntimeError, ImportError) as error:
            raise UsageError(f"TRL refused the recipe's grpo settings. {one_line(error)}") from error
        self.updater = Updater(self.trainer, policy, grpo, warn)

    def run(self, after_step: AfterStep) -> None:
        """`after_step` gets each step's groups and metrics. It may add to the metrics, save, or raise."""
        self._after_step = after_step
        if self.step < self._grpo.steps:
            self.trainer.train()

    def save(self, folder: Path) -> None:
        """Needs no other process, so it works when one has died."""
        self._policy.save(folder)
        scaler = self.trainer.accelerator.scaler
        state = {
            "optimizer": self.trainer.optimizer.state_dict(),
            "schedule": self.trainer.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
        }
        with (folder / "optimizer.pt").open("wb") as file:  # so that a full disk is an OSError
            torch.save(state, file)
        if self._grpo.refresh_reference_every:
            save_file({str(i): value for i, value in enumerate(self._feed.reference)}, folder / "reference.safetensors")
        progress = {"step": self.step, "micro_batch": self.updater.micro_batch, "feed": self._feed.state()}
        files.write_text(folder / "progress.json", files.to_json(progress))

    def restore(self, folder: Path | None) -> None:
        """Every process calls this, and the first reads the folder."""
        self._policy.load(folder)
        self._saved = saved = ranks.from_first(_read(folder) if folder and ranks.index() == 0 else {})
        self.step = saved["step"]
        self._feed.restore(saved["feed"])
        self._feed.reference = saved.get("reference") or self._feed.reference
        if not self._grpo.micro_batch:
            self.updater.micro_batch = min(self.updater.micro_batch, saved["micro_batch"])

    def _compute_gradient(self) -> float:
        self._started = time.perf_counter()
        transformers.set_seed(seed_for(self._grpo.seed, self.step))  # for rewards that draw random numbers
        self._groups = self._feed.batch(self.step, self.updater)
        self._metrics = self.updater(rollouts_of(self._groups))
        self._metrics["learning_rate"] = self.trainer.optimizer.param_groups[0]["lr"]
        self.can_save = False
        return self._metrics["loss"] or 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if saved := self._saved:
            trainer, self._saved = self.trainer, None
            trainer.optimizer.load_state_dict(saved["optimizer"])
            if trainer.accelerator.scaler and saved["scaler"]:
                trainer.accelerator.scaler.load_state_dict(saved["scaler"])
            # Worked out afresh, since more steps stretch the schedule.
            schedule = trainer.lr_scheduler
            schedule.load_state_dict(saved["schedule"])
            for group, peak, factor in zip(
                trainer.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
            ):
                group["lr"] = peak * factor(schedule.last_epoch)
            trainer.skip_to(self.step)
        self.can_save = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step += 1
        self._feed.advance()
        self.can_save = True
        metrics: dict[str, Any] = {"step": self.step, **self._metrics, "seconds": time.perf_counter() - self._started}
        self._after_step(self._groups, metrics)
        flat = metrics | {f"rewards/{name}": value for name, value in metrics.get("rewards", {}).items()}
        self.trainer.report({name: value for name, value in flat.items() if isinstance(value, float)})


def _read(folder: Path) -> dict[str, Any]:
    saved = files.read_json(folder / "progress.json")
    saved |= torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
    if (folder / "reference.safetensors").exists():
        reference = load_file(folder / "reference.safetensors")
        saved["reference"] = [reference[str(i)].clone() for i in range(len(reference))]
    return saved
