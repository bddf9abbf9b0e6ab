"""One batch's gradient, in micro-batches that shrink when memory runs out."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

from kit.engine import memory, ranks
from kit.engine.policy import Policy, Weights
from kit.engine.rollouts import Rollout
from kit.recipe import GRPO
from kit.support.errors import KitError, OutOfMemory

T = TypeVar("T")
_MOST_BAD_STEPS = 5  # in a row


class Backend(Protocol):
    """The trainer, as far as an update needs it."""

    has_other_terms: bool
    """Whether the loss holds anything, such as KL or entropy, that does not vanish with the advantage."""
    corrects_for_vllm: bool

    def backward(self, rollouts: Sequence[Rollout], share: float) -> dict[str, float]: ...

    def log_probs_of(self, rollouts: Sequence[Rollout]) -> list[list[float]]: ...

    def loss_scale(self) -> float | None: ...


class Updater:
    def __init__(self, backend: Backend, policy: Policy, grpo: GRPO, warn: Callable[[str], None]) -> None:
        self.micro_batch = policy.setup.micro_batch
        self._backend, self._policy, self._grpo, self._warn = backend, policy, grpo, warn
        self._bad_steps = 0

    def annotate(self, fresh: Sequence[Rollout], off_policy: Sequence[Rollout], reference: Weights) -> None:
        """Before any update on them, record what later updates compare with."""
        old = self._contributing(fresh if self._backend.corrects_for_vllm else off_policy)
        # The in-process sampler is the trainer's own model; vLLM's kernels give slightly other numbers.
        values = self._log_probs(old) if self._policy.setup.uses_vllm else [rollout.sampled for rollout in old]
        for rollout, log_probs in zip(old, values, strict=True):
            rollout.old = log_probs
        if self._grpo.beta:
            rollouts = self._contributing(fresh)
            with self._policy.as_reference(reference):
                for rollout, log_probs in zip(rollouts, self._log_probs(rollouts), strict=True):
                    rollout.reference = log_probs

    def __call__(self, batch: Sequence[Rollout]) -> dict[str, float | None]:
        """Leave the batch's gradient on the parameters, and return its metrics."""
        by_tokens = self._grpo.loss_type == "dapo"
        whole = sum(len(r.ids) for r in batch if not self._is_masked(r)) if by_tokens else len(batch)
        contributing = self._contributing(batch)

        def accumulate(micro_batches: list[list[Rollout]]) -> Counter[str]:
            self._policy.network.zero_grad()  # a retry must not keep the partial gradient
            sums: Counter[str] = Counter()
            for rollouts in micro_batches:
                size = sum(len(rollout.ids) for rollout in rollouts) if by_tokens else len(rollouts)
                sums.update(self._backend.backward(rollouts, size / whole))
            return sums

        sums = Counter(dict.fromkeys(["loss", "clipped", *["kl"] * bool(self._grpo.beta)], 0))
        for theirs in ranks.gather(self._shrinking(accumulate, self._mine(contributing))):
            sums.update(theirs)
        used = max(memory.peak_gib(ranks.device()), self._policy.sampling_peak_gib)
        # Adam must see the zeros that skipped rows would have given, or it would not move on its momentum.
        for parameter in self._policy.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        # DDP's own reduction would need every process to run equally many micro-batches.
        ranks.add_up([parameter.grad for parameter in self._policy.parameters])
        return {
            **sums,
            "grad_norm": self._checked_norm(),
            "trained": len(contributing) / len(batch),
            "micro_batch": self.micro_batch,
            "memory_gib": used,
        }

    def _is_masked(self, rollout: Rollout) -> bool:
        return rollout.cut_off and self._grpo.mask_truncated_completions

    def _contributing(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """The rollouts that can change the gradient, ordered so that neighbours share or pad the least."""
        skips = self._grpo.skip_zero_advantage and not self._backend.has_other_terms
        kept = [r for r in rollouts if not self._is_masked(r) and (r.advantage or not skips)]
        if self._policy.setup.uses_vllm:  # longest first, so that memory runs out at once if it will
            return sorted(kept, key=lambda r: -len(r.prompt_ids) - len(r.ids))
        return sorted(kept, key=lambda r: (r.prompt_ids, r.ids))

    def _mine(self, rollouts: list[Rollout]) -> list[Rollout]:
        size = -(-len(rollouts) // ranks.count())
        return rollouts[ranks.index() * size : (ranks.index() + 1) * size]

    def _log_probs(self, rollouts: list[Rollout]) -> Sequence[list[float] | None]:
        def compute(micro_batches: list[list[Rollout]]) -> list[list[float]]:
            return [row for rollouts in micro_batches for row in self._backend.log_probs_of(rollouts)]

        return [row for rows in ranks.gather(self._shrinking(compute, self._mine(rollouts))) for row in rows]

    def _shrinking(self, work: Callable[[list[list[Rollout]]], T], rollouts: list[Rollout]) -> T:
        while True:
            size = min(self.micro_batch, max(len(rollouts), 1))
            try:
                return work([rollouts[i : i + size] for i in range(0, len(rollouts), size)])
            except Exception as error:
                if not memory.is_exhausted(error):
                    raise
            # Out here the exception, and every tensor that its frames held, is gone.
            self._policy.network.zero_grad()
            memory.release()
            if size == 1:
                raise OutOfMemory("Ran out of memory in the update, with one completion at a time.")
            self.micro_batch = size // 2
            self._warn(f"Ran out of memory, so the micro-batch is now {self.micro_batch}. The gradient is the same.")

    def _checked_norm(self) -> float | None:
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in self._policy.parameters])
        scale = self._backend.loss_scale()
        if norm.isfinite():
            self._bad_steps = 0
            return float(norm) / (scale or 1)
        if scale is None:
            self._policy.network.zero_grad()  # the optimiser passes over parameters that have no gradient
        if scale is None or scale <= 1:  # above 1, this is float16's scaler finding its level; it skips the step
            self._bad_steps += 1
            self._warn("A gradient was not finite, so its step left the weights alone.")
        if self._bad_steps >= _MOST_BAD_STEPS:
            raise KitError(f"The gradient was not finite {_MOST_BAD_STEPS} steps in a row. Lower grpo.learning_rate.")
        return None
