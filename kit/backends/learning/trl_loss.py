"""TRL's loss, on log-probabilities from the kit's own forward pass."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from kit.backends.learning.learner import Seen, TrainerLearner
from kit.backends.learning.prefix_tree import LogProbs, Pair
from kit.backends.policy import Policy, Weights
from kit.core.budget import Setup
from kit.core.episodes import Episode, Top
from kit.recipe import GRPO

_KL_CAP = 10.0  # Unsloth caps each token's KL here, and a recipe means the same on every backend


class TrlLoss(TrainerLearner):
    """The loss runs on the host. It is a few sums over one number a token, and on a GPU each metric that it logs
    would wait for the device."""

    _has_loss_on_host = True
    has_top_k = True

    @abstractmethod
    def _forward(self, episodes: Sequence[Episode], others: torch.Tensor | None = None, top_k: int = 0) -> torch.Tensor:
        """A column for each completion token, row after row, as `LogProbs` gives them."""

    def _grades(self, episodes: Sequence[Episode], top_k: int) -> list[list[tuple[float, Top]]]:
        own, _, values, ids = self._forward(episodes, top_k=top_k).cpu().T.split([1, 1, top_k, top_k], dim=1)
        places = zip(own[:, 0].tolist(), ids.long().tolist(), values.tolist(), strict=True)
        graded = ((value, list(zip(*top, strict=True))) for value, *top in places)
        return [list(itertools.islice(graded, len(episode.completion_ids))) for episode in episodes]

    def _log_probs(self, episodes: Sequence[Episode]) -> list[list[float]]:
        log_probs, _ = self._forward(episodes).cpu()
        return [row.tolist() for row in log_probs.split([len(episode.completion_ids) for episode in episodes])]

    def _loss(self, episodes: Sequence[Episode]) -> tuple[torch.Tensor, Seen]:
        inputs = self._inputs(episodes, pad=0, starts=[0] * len(episodes))
        real = inputs["completion_mask"].bool()
        top = _teachers_top(episodes)
        computed = self._forward(episodes, top and top.ids).cpu()
        log_probs, entropies = (flat.new_zeros(real.shape).masked_scatter(real, flat) for flat in computed[:2])
        if (reference := inputs.get("ref_per_token_logps")) is not None:
            # As with Unsloth's cap, a token past it pulls on nothing.
            gap = reference - log_probs.detach()
            inputs["ref_per_token_logps"] = torch.where(gap.expm1() - gap > _KL_CAP, log_probs.detach(), reference)

        own = inputs.get("tool_mask", real)
        inputs["advantages"], inputs["old_per_token_logps"], seen = self._corrected(inputs, log_probs, own)

        # The loss asks for these by calling the model, and gets ours in their place.
        ours = log_probs, entropies, log_probs.new_zeros(())
        self._trainer._get_per_token_logps_and_entropies = lambda *_, **__: ours
        try:
            loss = self._trainer._compute_loss(self._trainer.model, inputs)
        finally:
            del self._trainer._get_per_token_logps_and_entropies
        if top:
            by_token = real.new_zeros(real.shape, dtype=loss.dtype).masked_scatter(real, top.kl_to(computed[2:].T))
            loss = loss + self._averaged(by_token, own)
        return loss, seen

    def _averaged(self, by_token: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        """A term for each token, normalised as TRL's loss is."""
        trainer = self._trainer
        tokens = {"grpo": own.sum(1), "dr_grpo": trainer.max_completion_length}.get(
            trainer.loss_type, own.sum() / len(own)
        )
        return (by_token.sum(1) / tokens).mean() / trainer.current_gradient_accumulation_steps


class _TeachersTop(NamedTuple):
    """Each is (tokens, top_k). The weight is 0 where the teacher has no say."""

    ids: torch.Tensor
    log_probs: torch.Tensor
    weights: torch.Tensor

    def kl_to(self, student: torch.Tensor) -> torch.Tensor:
        """The forward KL over these tokens alone. Adding p - q keeps it at 0 and flat where the two agree."""
        q = self.log_probs.exp()
        return (self.weights * (q * (self.log_probs - student) - q + student.exp())).sum(1)


def _teachers_top(episodes: Sequence[Episode]) -> _TeachersTop | None:
    tops = [(e.teacher_weight, top) for e in episodes for top in e.teacher_top or [[]] * len(e.completion_ids)]
    if not (width := max(len(top) for _, top in tops)):
        return None
    rows = [[(*each, weight) for each in top] + [(0, 0.0, 0.0)] * (width - len(top)) for weight, top in tops]
    ids, log_probs, weights = torch.tensor(rows).unbind(2)
    return _TeachersTop(ids.long(), log_probs, weights)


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

    def _forward(self, episodes: Sequence[Episode], others: torch.Tensor | None = None, top_k: int = 0) -> torch.Tensor:
        pairs = [Pair(episode.prompt_ids, episode.completion_ids, episode.images) for episode in episodes]
        with self._trainer.accelerator.autocast():
            return self._tree(pairs, self._trainer.temperature, self._needs_entropy, others, top_k)
