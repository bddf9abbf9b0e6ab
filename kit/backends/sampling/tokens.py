"""Choosing the next token of each sequence, for the samplers that see the logits."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from kit.backends.policy import Policy
from kit.backends.sampling.batching import Pending
from kit.core.protocols import Sample, SamplingParams
from kit.rendering.stop_strings import StopStrings

_BLOCK = 256  # tokens


class Sequences:
    """A batch's sequences as they grow. They share their sampling params, apart from the limit on tokens."""

    def __init__(self, batch: Sequence[Pending], policy: Policy) -> None:
        self._batch, self._params = batch, batch[0].request.params
        self._stop_ids, self._banned_ids = policy.stop_ids, policy.banned_ids
        self._strings = StopStrings(self._params.stop, policy.chat) if self._params.stop else None
        self._generators = [np.random.default_rng(pending.request.seed) for pending in batch]
        self._ids: list[list[int]] = [[] for _ in batch]
        self._log_probs: list[list[float]] = [[] for _ in batch]
        self.live = list(range(len(batch)))

    def extend(self, logits: torch.Tensor) -> torch.Tensor:
        """Given a row of logits for each live sequence, add a token to each. One that ends is handed over at once."""
        history = []
        if self._params.repetition_penalty != 1:
            history = [self._batch[row].request.token_ids + self._ids[row] for row in self.live]
        generators = [self._generators[row] for row in self.live]
        tokens, log_probs = _choose(logits.float(), self._params, history, self._banned_ids, generators)
        for row, token, log_prob in zip(self.live, tokens.tolist(), log_probs.tolist(), strict=True):
            (request, sample), ids = self._batch[row], self._ids[row]
            ids.append(token)
            self._log_probs[row].append(log_prob)
            is_finished = token in self._stop_ids or bool(self._strings and self._strings.completed_by(ids))
            if is_finished or len(ids) == request.max_tokens:
                sample.set_result(Sample(ids, self._log_probs[row], is_finished))
        self.live = [row for row in self.live if not self._batch[row].sample.done()]
        return tokens

    def pause(self) -> None:
        for row in self.live:
            self._batch[row].sample.set_result(Sample(self._ids[row], self._log_probs[row], False, is_paused=True))


def _choose(
    logits: torch.Tensor,
    params: SamplingParams,
    history: list[list[int]],
    banned: list[int],
    generators: list[np.random.Generator],
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each row, and its log-probability as the update computes it: before any filter."""
    log_probs = scores = (logits / (params.temperature or 1.0)).log_softmax(-1)
    if history:
        penalise = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
        rows = [
            penalise(row.new_tensor([ids], dtype=torch.long), row[None])
            for row, ids in zip(logits, history, strict=True)
        ]
        scores = (torch.cat(rows) / (params.temperature or 1.0)).log_softmax(-1)
    if banned:
        scores = scores.index_fill(1, torch.tensor(banned, device=scores.device), -torch.inf)
    if params.temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)
    else:
        if params.top_k:
            scores = transformers.TopKLogitsWarper(params.top_k)(None, scores)
        if params.top_p < 1:
            scores = transformers.TopPLogitsWarper(params.top_p)(None, scores)
        if params.min_p:
            scores = transformers.MinPLogitsWarper(params.min_p)(None, scores)
        tokens = draw(scores.exp(), generators)[:, None]
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


def draw(weights: torch.Tensor, generators: Sequence[np.random.Generator]) -> torch.Tensor:
    """Draw a token from each row's weights, with that row's generator: first a block of tokens, then one in it.

    Each stage is the Gumbel-max trick, as a race of exponentials. Rounding, which differs with the batch, then changes
    a draw only at a near-tie, where it would shift every boundary of a cumulative sum. Two stages need few numbers.
    """
    blocks = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    waits = np.stack([generator.standard_exponential(blocks.shape[1] + _BLOCK) for generator in generators])
    of_blocks, of_tokens = weights.new_tensor(waits).clamp(min=1e-30).split([blocks.shape[1], _BLOCK], 1)
    block = (blocks.sum(2) / of_blocks).argmax(1)
    return block * _BLOCK + (blocks[range(len(blocks)), block] / of_tokens).argmax(1)
