"""Choosing the next token of each sequence, for the samplers that see the logits."""

from collections.abc import Sequence

import torch
import transformers

from kit.backends.policy import Policy
from kit.core.protocols import Decoding, Request, Sample
from kit.rendering.stop_strings import StopStrings


class Sequences:
    """The copies of some requests, as they grow."""

    def __init__(
        self, requests: Sequence[Request], decoding: Decoding, policy: Policy, generator: torch.Generator
    ) -> None:
        self._requests = [request for request in requests for _ in range(request.copies)]
        self._decoding, self._stop_ids, self._generator = decoding, policy.stop_ids, generator
        self._strings = StopStrings(decoding.stop, policy.chat) if decoding.stop else None
        self._banned_ids = policy.banned_ids
        self._is_finished = [False] * len(self._requests)
        self._ids: list[list[int]] = [[] for _ in self._requests]
        self._log_probs: list[list[float]] = [[] for _ in self._requests]
        self.live = list(range(len(self._requests)))

    def extend(self, logits: torch.Tensor) -> torch.Tensor:
        """Given a row of logits for each live sequence, add a token to each. Those that end leave `live`."""
        history = []
        if self._decoding.repetition_penalty != 1:
            history = [self._requests[row].token_ids + self._ids[row] for row in self.live]
        tokens, log_probs = _choose(logits.float(), self._decoding, history, self._banned_ids, self._generator)
        for row, token, log_prob in zip(self.live, tokens.tolist(), log_probs.tolist(), strict=True):
            self._ids[row].append(token)
            self._log_probs[row].append(log_prob)
            self._is_finished[row] = token in self._stop_ids or bool(
                self._strings and self._strings.completed_by(self._ids[row])
            )
        self.live = [row for row in self.live if not self._has_ended(row)]
        return tokens

    def samples(self, after: Sequence[Sample]) -> list[Sample]:
        """`after` holds the samples of the call's earlier waves."""
        iterations = max(map(len, self._ids)) + max((sample.iterations or 0 for sample in after), default=0)
        return [Sample(*each, iterations) for each in zip(self._ids, self._log_probs, self._is_finished, strict=True)]

    def _has_ended(self, row: int) -> bool:
        return self._is_finished[row] or len(self._ids[row]) == self._requests[row].max_tokens


def _choose(
    logits: torch.Tensor, decoding: Decoding, history: list[list[int]], banned: list[int], generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each row, and its log-probability as the update computes it: before any filter."""
    log_probs = scores = (logits / (decoding.temperature or 1.0)).log_softmax(-1)
    if history:
        penalise = transformers.RepetitionPenaltyLogitsProcessor(float(decoding.repetition_penalty))
        rows = [
            penalise(row.new_tensor([ids], dtype=torch.long), row[None])
            for row, ids in zip(logits, history, strict=True)
        ]
        scores = (torch.cat(rows) / (decoding.temperature or 1.0)).log_softmax(-1)
    if banned:
        scores = scores.index_fill(1, torch.tensor(banned, device=scores.device), -torch.inf)
    if decoding.temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)
    else:
        if decoding.top_k:
            scores = transformers.TopKLogitsWarper(decoding.top_k)(None, scores)
        if decoding.top_p < 1:
            scores = transformers.TopPLogitsWarper(decoding.top_p)(None, scores)
        if decoding.min_p:
            scores = transformers.MinPLogitsWarper(decoding.min_p)(None, scores)
        # One random number a row; multinomial draws one for every token of the vocabulary.
        cumulative = scores.exp().cumsum(-1)
        draws = 1 - torch.rand(len(scores), 1, generator=generator, device=scores.device)
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=scores.shape[1] - 1)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]
