"""TRL's loss, on log-probabilities from the kit's own forward pass."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch

from kit.backends.learning.learner import Seen, TrainerLearner
from kit.backends.learning.prefix_tree import LogProbs, Pair
from kit.backends.policy import Policy, Weights
from kit.core.budget import Setup
from kit.core.episodes import Episode
from kit.recipe import GRPO

_KL_CAP = 10.0  # Unsloth caps each token's KL here, and a recipe means the same on every backend


class TrlLoss(TrainerLearner):
    """The loss runs on the host. It is a few sums over one number a token, and on a GPU each metric that it logs
    would wait for the device."""

    _has_loss_on_host = True

    @abstractmethod
    def _forward(self, episodes: Sequence[Episode]) -> torch.Tensor:
        """Shape (2, tokens): each completion token's log-probability and entropy, row after row."""

    def _log_probs(self, episodes: Sequence[Episode]) -> list[list[float]]:
        log_probs, _ = self._forward(episodes).cpu()
        return [row.tolist() for row in log_probs.split([len(episode.completion_ids) for episode in episodes])]

    def _loss(self, episodes: Sequence[Episode]) -> tuple[torch.Tensor, Seen]:
        inputs = self._inputs(episodes, pad=0, starts=[0] * len(episodes))
        real = inputs["completion_mask"].bool()
        log_probs, entropies = (
            flat.new_zeros(real.shape).masked_scatter(real, flat) for flat in self._forward(episodes).cpu()
        )
        if (reference := inputs.get("ref_per_token_logps")) is not None:
            # As with Unsloth's cap, a token past it pulls on nothing.
            gap = reference - log_probs.detach()
            inputs["ref_per_token_logps"] = torch.where(gap.expm1() - gap > _KL_CAP, log_probs.detach(), reference)

        own = inputs.get("tool_mask", real)
        inputs["advantages"], inputs["old_per_token_logps"], seen = self._corrected(inputs, log_probs, own)

        # The loss asks for these by calling the model, and gets ours in their place.
        computed = log_probs, entropies, log_probs.new_zeros(())
        self._trainer._get_per_token_logps_and_entropies = lambda *_, **__: computed
        try:
            return self._trainer._compute_loss(self._trainer.model, inputs), seen
        finally:
            del self._trainer._get_per_token_logps_and_entropies


class TrlLearner(TrlLoss):
    """On the prefix tree, for transformers' own model classes."""

    def __init__(self, policy: Policy, grpo: GRPO, setup: Setup, reference: Weights, folder: Path) -> None:
        policy.model.eval()  # so that its self-check sees no noise that the trainer's settings may add
        self._tree = LogProbs(policy.model, policy.images)
        super().__init__(policy, grpo, setup, reference, folder)
        policy.model.train()

    def in_order(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Sort episodes by their beginnings, which the tree then computes once."""
        return sorted(episodes, key=lambda episode: (episode.images, episode.prompt_ids, episode.completion_ids))

    def size_of(self, episodes: Sequence[Episode]) -> float:
        """By rows: attention over a tree is quadratic, so a fuller one is no faster."""
        return len(episodes)

    def _forward(self, episodes: Sequence[Episode]) -> torch.Tensor:
        pairs = [Pair(episode.prompt_ids, episode.completion_ids, episode.images) for episode in episodes]
        with self._trainer.accelerator.autocast():
            return self._tree(pairs, self._trainer.temperature, self._needs_entropy)
