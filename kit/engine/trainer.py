"""The one trainer subclass, on Unsloth's GRPOTrainer where there is a card and on TRL's otherwise.

The library keeps the loss, the optimiser, the schedule, mixed precision and `report_to`. The kit takes over
`training_step`, so that it decides what a step's batch is. Every private name of TRL, Unsloth or
transformers that the kit uses is in this file; tests/test_private_names.py fails when one moves.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import datasets
import torch
import transformers
import trl

from kit.engine.logprobs import padded
from kit.engine.policy import Policy
from kit.engine.rollouts import Rollout

_KL_CAP = 10.0  # Unsloth caps each token's KL here


class _Alone:
    """An accelerator whose collectives stay in this process. The losses gather their metrics in every
    micro-batch, which would hang as soon as one process had fewer micro-batches than another."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            return lambda tensor, *_, **__: tensor
        return getattr(self._accelerator, name)


class KitTrainer(trl.GRPOTrainer):
    accelerator: Any

    def __init__(self, policy: Policy, args: Any, step: Callable[[], float], callback: Any) -> None:
        """`step` leaves a gradient on the parameters and returns the loss."""
        self._policy, self._do_step = policy, step
        self._reference: torch.Tensor | None = None
        weights = [parameter.data for parameter in policy.parameters]
        args._n_gpu = min(args.n_gpu, 1)  # a process trains on one card, however many it sees
        beta, args.beta = args.beta, 0.0  # or TRL adds a reference model of its own
        super().__init__(
            model=policy.network,
            processing_class=policy.tokenizer,
            args=args,
            reward_funcs=[_scored_by_the_kit],
            train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"]}),
            callbacks=[callback],
        )
        self.beta = self.args.beta = beta
        for parameter, data in zip(policy.parameters, weights, strict=True):
            parameter.data = data  # TRL rounds the adapter of a 4-bit model to bfloat16; Unsloth does not
        self.remove_callback(transformers.PrinterCallback)
        self._needs_entropy = bool(args.entropy_coef) or args.top_entropy_quantile < 1
        self.has_other_terms = bool(beta or self._needs_entropy or args.router_aux_loss_coef)
        self.corrects_for_vllm = policy.setup.uses_vllm and args.vllm_importance_sampling_correction

    def get_train_dataloader(self) -> Any:
        """Trainer's loop wants something to count steps by."""
        return torch.utils.data.DataLoader(range(self.args.max_steps), collate_fn=lambda _: [{}])

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self.model.train()
        # float16's scaler must have scaled something, even in a step whose groups are all tied.
        self.accelerator.backward(torch.zeros((), device=self.args.device, requires_grad=True))
        return torch.tensor(self._do_step(), dtype=torch.float32, device=self.args.device)

    def skip_to(self, step: int) -> None:
        self.state.global_step = self._globalstep_last_logged = step

    def report(self, metrics: dict[str, float]) -> None:
        """Hand a step's metrics to whatever `report_to` names."""
        self.state.log_history.clear()  # it would grow for as long as the run
        self._metrics["train"].clear()
        self._metrics["train"].update({name: [value] for name, value in metrics.items()})

    def loss_scale(self) -> float | None:
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else None

    def backward(self, rollouts: Sequence[Rollout], share: float) -> dict[str, float]:
        """Add `share` times the gradient of these rollouts' mean loss."""
        inputs = self._inputs(rollouts)
        self._reference = inputs.get("ref_per_token_logps")
        self._metrics["train"].clear()
        # Unsloth's backward ignores whatever its loss is multiplied by, so the share goes in as a divisor
        # that both losses apply themselves. As a tensor, a new value does not make torch.compile start again.
        self.current_gradient_accumulation_steps = torch.tensor(1 / share, device=self.args.device)
        try:
            with self._alone(), self.compute_loss_context_manager():
                loss = self.compute_loss(self.model, inputs)
        finally:
            self.current_gradient_accumulation_steps, self._reference = 1, None
        self.accelerator.backward(loss)
        logged = self._metrics["train"]
        metrics = {"loss": loss.item(), "clipped": share * logged["clip_ratio/region_mean"][-1]}
        return metrics | ({"kl": share * logged["kl"][-1]} if self.beta else {})

    @torch.no_grad()
    def log_probs_of(self, rollouts: Sequence[Rollout]) -> list[list[float]]:
        inputs = self._inputs(rollouts, with_log_probs=False)
        ids, mask = (torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        with self._alone():
            values = self._get_per_token_logps_and_entropies(self.model, ids, mask, inputs["completion_ids"].shape[1])[
                0
            ]
        rows = zip(values.float().tolist(), self._offsets(rollouts), rollouts, strict=True)
        return [row[offset : offset + len(rollout.ids)] for row, offset, rollout in rows]

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._policy.log_probs is None:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )
        real, split = attention_mask.bool(), -logits_to_keep
        pairs = [
            (ids[:split][keep[:split]].tolist(), ids[split:][keep[split:]].tolist())
            for ids, keep in zip(input_ids, real, strict=True)
        ]
        with self.accelerator.autocast():
            flat = self._policy.log_probs(pairs, self.temperature, self._needs_entropy)
        real = real[:, split:]
        log_probs, entropies = (values.new_zeros(real.shape).masked_scatter(real, values) for values in flat)
        if self._reference is not None:  # as with Unsloth's cap, a token past it pulls on nothing
            gap = self._reference - log_probs.detach()
            self._reference.copy_(torch.where(gap.expm1() - gap > _KL_CAP, log_probs.detach(), self._reference))
        return log_probs, entropies, log_probs.new_zeros(())

    def _inputs(self, rollouts: Sequence[Rollout], with_log_probs: bool = True) -> dict[str, Any]:
        device, pad = self.args.device, self.processing_class.pad_token_id
        prompt_ids, prompt_mask = padded([r.prompt_ids for r in rollouts], device, left=True, value=pad)
        completion_ids, completion_mask = padded([r.ids for r in rollouts], device, value=pad)
        inputs = {
            "prompt_ids": prompt_ids,
            "prompt_mask": prompt_mask,
            "completion_ids": completion_ids,
            "completion_mask": completion_mask,
            "advantages": torch.tensor([r.advantage for r in rollouts], device=device),
            "num_items_in_batch": completion_mask.sum(),
        }
        offsets, width = self._offsets(rollouts), completion_ids.shape[1]
        recorded = {
            "old_per_token_logps": ([r.old for r in rollouts], offsets),
            "ref_per_token_logps": ([r.reference for r in rollouts], offsets),
            "sampling_per_token_logps": (
                [r.sampled if self.corrects_for_vllm else None for r in rollouts],
                [0] * len(rollouts),
            ),
        }
        for name, (rows, starts) in recorded.items():
            if with_log_probs and rows[0] is not None:
                inputs[name] = torch.zeros(len(rows), width + max(starts), device=device)
                for target, row, start in zip(inputs[name], rows, starts, strict=True):
                    assert row
                    target[start : start + len(row)] = torch.tensor(row)
        return inputs

    def _offsets(self, rollouts: Sequence[Rollout]) -> list[int]:
        """Where each row's log-probabilities start. Unsloth's start where the shortest prompt ends."""
        shortest = min(len(rollout.prompt_ids) for rollout in rollouts)
        return [len(rollout.prompt_ids) - shortest if self._policy.setup.uses_vllm else 0 for rollout in rollouts]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        together = self.accelerator
        self.accelerator = _Alone(together)
        try:
            yield
        finally:
            self.accelerator = together


def _scored_by_the_kit(**_: Any) -> list[float]:
    """GRPOTrainer insists on a reward function, but its own sampling and scoring never run."""
    raise AssertionError("the kit scores completions in kit.engine.rollouts")
