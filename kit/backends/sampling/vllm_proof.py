"""What a server must say of a few fixed texts, if it holds the trainer's model and applies its adapter."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence

import torch

from kit.backends import memory
from kit.backends.policy import Policy
from kit.core.budget import Precision
from kit.support.environment import restoring

_TEXTS = (
    "The ferry left at dawn, and by noon the passengers had run out of things to say about the weather, so they "
    "began on each other.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n\n"
    "print(median([7, 3, 9]))",
    "Question: A crate holds 24 pears. How many are in 7 crates?\nAnswer: 24 * 7 = 168, so there are 168 pears.",
)
_MOST_TOKENS = 40  # of each
# The first two are in standard deviations of the texts' log-probabilities. docs/several-gpus.md has the figures.
_ALLOWED_GAP = 0.07
_WANTED_EFFECT = 0.2
_ALLOWED_SHARE_OF_EFFECT = 0.25
_NOISES = [0.001 * 2**doublings for doublings in range(12)]
_HIDDEN_STATES = "UNSLOTH_RETURN_HIDDEN_STATES"  # its loss may leave this set, and `logits` are then no logits


class Proof:
    """Made while the adapter is still new, and changes nothing."""

    def __init__(self, policy: Policy, precision: Precision, context: int) -> None:
        self._policy, self._precision = policy, precision
        self.rows: list[list[int]] = [
            policy.tokenizer.encode(text)[: min(_MOST_TOKENS, context - 1)] for text in _TEXTS
        ]
        self.base = self._log_probs()
        self._spread = float(torch.tensor(self.base).std())
        self.allowed_gap = _ALLOWED_GAP * self._spread

    @contextlib.contextmanager
    def perturbed(self) -> Iterator[tuple[list[float], float]]:
        """A new adapter is zero, so the policy gets a random one for a while, just strong enough to stand out from
        rounding. Yields the log-probabilities under it, and how far from them a server may be."""
        policy = self._policy
        with policy.using(policy.initial):
            for noise in _NOISES:
                policy.set_weights(policy.initial)
                policy.perturb(noise)
                adapted = self._log_probs()
                if (effect := gap(adapted, self.base)) >= _WANTED_EFFECT * self._spread:
                    break
            yield adapted, _ALLOWED_SHARE_OF_EFFECT * effect

    @torch.no_grad()
    def _log_probs(self) -> list[float]:
        """Of each row's tokens after its first."""
        network, device, values = self._policy.network, self._policy.ranks.device, []
        autocast = torch.autocast(device.type, getattr(torch, self._precision), self._precision != "float32")
        generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with memory.guarded("checking the server"), restoring([_HIDDEN_STATES]), generators, autocast:
            os.environ[_HIDDEN_STATES] = "0"
            for row in self.rows:
                ids = torch.tensor([row], device=device)
                logits = network(input_ids=ids, use_cache=False).logits[0, :-1].float()
                values += logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
        return values


def gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return math.fsum(abs(one - other) for one, other in zip(ours, theirs, strict=True)) / len(ours)
