"""Unsloth's loss, on its own kernels, for the models and settings that cannot share a prompt."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from unsloth.utils import prefix_grouper

from kit.backends.learning.learner import Inputs, Seen, TrainerLearner
from kit.backends.policy import Policy, Weights
from kit.backends.tensors import only_attends
from kit.core.budget import Setup
from kit.core.episodes import Episode
from kit.recipe import GRPO


class UnslothLearner(TrainerLearner):
    def __init__(self, policy: Policy, grpo: GRPO, setup: Setup, reference: Weights, folder: Path) -> None:
        super().__init__(policy, grpo, setup, reference, folder)
        # Unsloth tries two ways of joining a micro-batch into one row, and keeps one if no log-probability moves by
        # 0.7. That lets a leak between completions pass, so packing is left on only where it is exact.
        model = policy.model
        if not only_attends(model.config):
            model._unsloth_seq_packing_grad_ok = model._unsloth_seq_packing_nograd_ok = False
        prefix_grouper._ENABLED = False
        self._context = setup.context

    def in_order(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Longest first: micro-batches then hold little padding, and memory runs out at once if it will."""
        return sorted(episodes, key=lambda episode: -len(episode.token_ids))

    def size_of(self, episodes: Sequence[Episode]) -> float:
        """With padding, which Unsloth may fall back on. An image takes room that its tokens do not show."""
        if any(episode.images for episode in episodes):
            return len(episodes)
        width = max(len(e.prompt_ids) for e in episodes) + max(len(e.completion_ids) for e in episodes)
        return len(episodes) * min(width / self._context, 1)

    def _log_probs(self, episodes: Sequence[Episode]) -> list[list[float]]:
        trainer = self._trainer
        with self._training_on(episodes) as inputs:
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            width = inputs["completion_ids"].shape[1]
            seen = self._images(episodes, inputs)
            table = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, width, **seen)[0]
        rows = zip(table.float().tolist(), _starts(episodes), episodes, strict=True)
        return [row[start : start + len(episode.completion_ids)] for row, start, episode in rows]

    def _loss(self, episodes: Sequence[Episode]) -> tuple[torch.Tensor, Seen]:
        """The advantages are corrected between Unsloth's forward pass and its loss, the one place where its
        log-probabilities can be had without a second pass."""
        trainer = self._trainer
        passes: list[Seen] = []
        generated = trainer.compute_loss.__globals__  # the module that Unsloth wrote for its trainer
        loss = generated["UnslothEfficientGRPO"]

        def apply(new: Any, old: Any, ref: Any, sampled: Any, head: Any, ids: Any, own: Any, _: Any, *rest: Any) -> Any:
            advantages, old, seen = self._corrected(inputs, new, own)
            passes.append(seen)
            return loss.apply(new, old, ref, sampled, head, ids, own, advantages, *rest)

        generated["UnslothEfficientGRPO"] = SimpleNamespace(apply=apply)
        try:
            with self._training_on(episodes) as inputs:
                return trainer.compute_loss(trainer.model, inputs | self._images(episodes, inputs)), passes.pop()
        finally:
            generated["UnslothEfficientGRPO"] = loss

    def _images(self, episodes: Sequence[Episode], inputs: Inputs) -> dict[str, Any]:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        seen = self._policy.images.of([episode.images for episode in episodes], ids)
        return seen and {**seen, "num_images": [len(episode.images) for episode in episodes]}

    @contextlib.contextmanager
    def _training_on(self, episodes: Sequence[Episode]) -> Iterator[Inputs]:
        """Unsloth drops every token that equals the tokenizer's pad, wherever it stands. A template, a prompt or
        the model itself may use that token, so for these episodes the pad is one that none of them holds."""
        model, tokenizer = self._policy.model, self._policy.tokenizer
        if not model.training:  # sampling, or a new trainer, left it set up for inference
            model.for_training(use_gradient_checkpointing=model._unsloth_gradient_checkpointing)
        used = {token for episode in episodes for token in episode.token_ids}
        usual = tokenizer.pad_token_id
        pad = next(token for token in itertools.chain([usual], itertools.count()) if token not in used)
        tokenizer.pad_token_id = pad
        try:
            yield self._inputs(episodes, pad, _starts(episodes))
        finally:
            tokenizer.pad_token_id = usual


def _starts(episodes: Sequence[Episode]) -> list[int]:
    """Unsloth moves each row to the left, and its log-probabilities start where the shortest prompt ends.

    With images, it leaves the rows where they are.
    """
    if any(episode.images for episode in episodes):
        return [0] * len(episodes)
    shortest = min(len(episode.prompt_ids) for episode in episodes)
    return [len(episode.prompt_ids) - shortest for episode in episodes]
