"""What the Learners on TRL's loss and on Unsloth's share: the inputs, the optimiser step, and the state."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import trl
from safetensors.torch import load_file, save_file

from kit.backends import memory
from kit.backends.learning.grpo_config import config_arguments
from kit.backends.learning.trainer import Trainer
from kit.backends.policy import Policy, Weights
from kit.backends.tensors import padded
from kit.core.budget import Setup
from kit.core.episodes import Episode, Top
from kit.core.protocols import Gradient, Losses
from kit.recipe import GRPO
from kit.support.errors import UsageError, one_line

Inputs = dict[str, torch.Tensor]


class Seen(NamedTuple):
    """What the loss's forward pass shows."""

    log_probs: torch.Tensor
    """Of the model's own tokens, row after row."""
    sampler_gap: torch.Tensor
    """Summed over those of them that are fresh."""


class TrainerLearner(ABC):
    _has_loss_on_host = False
    has_top_k = False

    def __init__(self, policy: Policy, grpo: GRPO, setup: Setup, reference: Weights, folder: Path) -> None:
        self._policy, self._reference = policy, reference
        self._saves_reference = bool(grpo.refresh_reference_every)
        try:
            args = trl.GRPOConfig(**config_arguments(grpo, setup, str(folder), policy.ranks.device.type == "cuda"))
            self._trainer = Trainer(policy, args)
        except (ValueError, TypeError, RuntimeError, ImportError) as error:
            raise UsageError(f"TRL refused the recipe's grpo settings. {one_line(error)}") from error
        self._device = args.device
        self._loss_device = torch.device("cpu") if self._has_loss_on_host else args.device
        self._needs_entropy = bool(args.entropy_coef) or args.top_entropy_quantile < 1
        self.steps_taken: int | None = 0
        self.has_other_terms = bool(grpo.beta or self._needs_entropy or args.router_aux_loss_coef)
        self.corrects_for_sampler: bool = grpo.passed_through.get("vllm_importance_sampling_correction", True)
        # The libraries' own correction needs one more forward pass, and stops Unsloth from sharing a group's prompt.
        self._trainer.vllm_importance_sampling_correction = False
        self._is_gspo = args.importance_sampling_level == "sequence" and args.loss_type != "cispo"
        if self._is_gspo:
            self._trainer.importance_sampling_level = "token"  # see _corrected

    @abstractmethod
    def in_order(self, episodes: Sequence[Episode]) -> list[Episode]: ...

    @abstractmethod
    def size_of(self, episodes: Sequence[Episode]) -> float: ...

    def start_checkpointing(self) -> bool:
        return False

    @abstractmethod
    def _log_probs(self, episodes: Sequence[Episode]) -> list[list[float]]: ...

    @abstractmethod
    def _loss(self, episodes: Sequence[Episode]) -> tuple[torch.Tensor, Seen]:
        """The library's loss, over `trainer.current_gradient_accumulation_steps`; and what `_corrected` saw."""

    def set_seed(self, seed: int) -> None:
        transformers.set_seed(seed)

    def refresh_reference(self) -> None:
        self._reference = self._policy.copy_weights()

    @torch.no_grad()
    def log_probs(self, micro_batches: Sequence[Sequence[Episode]], of_reference: bool) -> list[list[float]]:
        weights = self._policy.as_reference(self._reference) if of_reference else contextlib.nullcontext()
        with memory.guarded("updating"), weights, self._trainer.alone():
            return [row for episodes in micro_batches for row in self._log_probs(episodes)]

    @torch.no_grad()
    def grades(self, micro_batches: Sequence[Sequence[Episode]], top_k: int) -> list[list[tuple[float, Top]]]:
        with memory.guarded("grading"), self._trainer.alone():
            return [row for episodes in micro_batches for row in self._grades(episodes, top_k)]

    def _grades(self, episodes: Sequence[Episode], top_k: int) -> list[list[tuple[float, Top]]]:
        return [[(value, []) for value in row] for row in self._log_probs(episodes)]

    def backward(self, episodes: Sequence[Episode], share: float) -> Losses:
        trainer = self._trainer
        # Unsloth's backward ignores whatever its loss is multiplied by, so the share goes in as a divisor
        # that both losses apply themselves. As a tensor, a new value does not make torch.compile start again.
        trainer.current_gradient_accumulation_steps = torch.full((), 1 / share, device=self._loss_device)
        with memory.guarded("updating"):
            with trainer.alone(), trainer.compute_loss_context_manager():
                loss, seen = self._loss(episodes)
            # Read before the backward pass, which then runs on while the next micro-batch is laid out.
            value, seen = loss.item(), Seen(*(tensor.cpu() for tensor in seen))
            trainer.accelerator.backward(loss.to(self._device))
        logged = trainer.take_metrics()
        clipped = logged["cispo_clip_ratio" if trainer.loss_type == "cispo" else "clip_ratio/region_mean"]
        rows = [row.tolist() for row in seen.log_probs.split([episode.length for episode in episodes])]
        return Losses(value, share * clipped, share * logged.get("kl", 0.0), seen.sampler_gap.item(), rows)

    def discard_gradient(self) -> None:
        self._policy.model.zero_grad()
        memory.release()

    def reduce_gradient(self) -> Gradient:
        policy, scaler = self._policy, self._trainer.accelerator.scaler
        # Adam must see the zeros that skipped episodes would have given, or it would not move on its momentum.
        for parameter in policy.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in policy.parameters]
        policy.ranks.all_reduce(gradients)
        norm = torch.nn.utils.get_total_norm(gradients)
        if scaler:  # it skips a step that overflows, but must have scaled something, even if every group was tied
            scaler.scale(torch.zeros((), device=self._device))
        elif not norm.isfinite():
            policy.model.zero_grad()  # the optimiser passes over parameters that have no gradient
        scale = scaler.get_scale() if scaler else 1.0
        return Gradient(
            norm=float(norm) / scale if norm.isfinite() else None,
            may_overflow=scale > 1,
            memory_gib=policy.memory.take_gib(),
        )

    def step(self, learning_rate: float) -> None:
        trainer, taken = self._trainer, self.steps_taken
        assert taken is not None
        self.steps_taken = None
        for group in trainer.optimizer.param_groups:
            group["lr"] = learning_rate
        with memory.guarded("stepping the optimiser"):
            if trainer.args.max_grad_norm > 0:
                trainer.accelerator.clip_grad_norm_(self._policy.parameters, trainer.args.max_grad_norm)
            trainer.optimizer.step()
        self._policy.model.zero_grad()
        self.steps_taken = taken + 1

    def copy_weights(self) -> Weights:
        return self._policy.copy_weights()

    @torch.no_grad()
    def resize_step(self, start: Weights, factor: float) -> None:
        for parameter, was in zip(self._policy.parameters, start, strict=True):
            parameter.lerp_(was.to(parameter.device), 1 - factor)

    def report(self, metrics: dict[str, float]) -> None:
        assert self.steps_taken is not None
        self._trainer.report(self.steps_taken, metrics)

    def gather_state(self) -> object:
        return self._trainer.gather_optimizer()

    def save(self, folder: Path, gathered: object) -> None:
        scaler = self._trainer.accelerator.scaler
        self._policy.save(folder)
        state = {"optimizer": gathered, "scaler": scaler.state_dict() if scaler else None}
        with (folder / "optimizer.pt").open("wb") as file:  # so that a full disk is an OSError
            torch.save(state, file)
        if self._saves_reference:
            save_file({str(i): value for i, value in enumerate(self._reference)}, folder / "reference.safetensors")

    def restore(self, folder: Path, step: int) -> None:
        trainer, ranks = self._trainer, self._policy.ranks
        self._policy.load(folder)
        saved = _read_state(folder) if ranks.rank == 0 else {}
        optimizer = saved.pop("optimizer", None)
        saved = ranks.broadcast(saved)
        self._reference = saved.get("reference") or self._reference
        trainer.restore_optimizer(optimizer, ranks)
        if trainer.accelerator.scaler and saved["scaler"]:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
        self.steps_taken = step

    def close(self) -> None:
        self._trainer.finish()

    def _inputs(self, episodes: Sequence[Episode], pad: int, starts: Sequence[int]) -> Inputs:
        """The inputs of `compute_loss`. `starts` is the column at which it looks for each row's log-probabilities."""
        device = self._loss_device
        prompt_ids, prompt_mask = padded([e.prompt_ids for e in episodes], device, left=True, value=pad)
        completion_ids, completion_mask = padded([e.completion_ids for e in episodes], device, value=pad)
        loss_mask, _ = padded([e.loss_mask for e in episodes], device)
        inputs = {
            "prompt_ids": prompt_ids,
            "prompt_mask": prompt_mask,
            "completion_ids": completion_ids,
            "completion_mask": completion_mask,
            "num_items_in_batch": loss_mask.sum(),
        }
        if not all(all(episode.loss_mask) for episode in episodes):
            inputs["tool_mask"] = loss_mask

        def add(name: str, rows: Sequence[list[float] | None], starts: Sequence[int]) -> None:
            if None not in rows:
                table = torch.zeros(len(rows), completion_ids.shape[1] + max(starts))
                for target, row, start in zip(table, rows, starts, strict=True):
                    values = torch.tensor(row)
                    target[start : start + len(values)] = values
                inputs[name] = table.to(device, non_blocking=True)

        add("advantages", [e.advantages for e in episodes], starts)
        add("ages", [[*map(float, e.ages)] for e in episodes], starts)
        add("old_per_token_logps", [e.old_log_probs for e in episodes], starts)
        add("ref_per_token_logps", [e.reference_log_probs for e in episodes], starts)
        if any(episode.teacher_weight and not episode.teacher_top for episode in episodes):
            add("teacher_weights", [[e.teacher_weight * own for own in e.loss_mask] for e in episodes], starts)
            add("teacher_log_probs", [e.teacher_log_probs or [] for e in episodes], starts)
        # For off_policy_mask_threshold. The loss moves these into place itself.
        add("sampling_per_token_logps", [e.sampler_log_probs for e in episodes], [0] * len(episodes))
        return inputs

    @torch.no_grad()
    def _corrected(
        self, inputs: Inputs, current: torch.Tensor, own: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, Seen]:
        """The advantages and old log-probabilities for the library's loss.

        Truncated importance sampling multiplies each token's advantage by its old probability over the sampler's.
        `current` is the loss's own log-probabilities, and `own` marks the model's tokens in that table.
        """
        old, own, args = inputs.get("old_per_token_logps", current).float(), own.bool(), self._trainer.args
        advantages = inputs["advantages"]
        if (teacher := inputs.get("teacher_log_probs")) is not None:
            advantages = advantages + torch.where(own, inputs["teacher_weights"] * (teacher - old), 0.0)
        given = inputs["sampling_per_token_logps"][inputs.get("tool_mask", inputs["completion_mask"]).bool()]
        sampled = torch.zeros_like(old).masked_scatter(own, given)
        was_sampled = sampled.any(1, keepdim=True)  # a warm start's examples were not, and hold zeros
        gaps = torch.where(own & was_sampled, old - sampled, 0.0)
        is_stale = inputs["ages"] > 0
        logs = gaps if self.corrects_for_sampler else gaps.where(is_stale, 0.0)
        level, action = args.vllm_importance_sampling_mode.split("_")
        ratios = (logs if level == "token" else logs.sum(1, keepdim=True)).exp()
        bounded = ratios.clamp(args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max)
        weights = (bounded if action == "truncate" else bounded.where(bounded == ratios, 0.0)).expand_as(old)
        if self._is_gspo:
            # GSPO-token: each token gets its episode's ratio and weight, but keeps a gradient of its own.
            # The libraries' sequence ratio would spread an episode's advantages evenly over its tokens.
            weights, drift = (x.where(own, 0.0).sum(1, True) / own.sum(1, True) for x in (weights, current - old))
            old = current - drift
        seen = Seen(current.detach()[own].float(), gaps.abs().where(~is_stale, 0.0).sum())
        return advantages * weights, old.detach(), seen


def _read_state(folder: Path) -> dict[str, Any]:
    saved = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
    if (folder / "reference.safetensors").exists():
        reference = load_file(folder / "reference.safetensors")
        saved["reference"] = [reference[str(i)].clone() for i in range(len(reference))]
    return saved
