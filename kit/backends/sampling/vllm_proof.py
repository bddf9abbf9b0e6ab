"""What a server must predict after a few fixed texts, if it holds the trainer's model and applies its adapter."""

import contextlib
import math
import os
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kit.backends import memory
from kit.backends.policy import Policy
from kit.core.budget import Precision
from kit.support.env_vars import restoring

LIKELIEST = 20
"""How many next tokens are compared. vLLM gives no more unless it is told to."""

_TEXTS = (
    "The ferry left at dawn, and by noon the passengers had run out of things to say about the weather, so they "
    "began on each other.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n\n"
    "print(median([7, 3, 9]))",
    "Question: A crate holds 24 pears. How many are in 7 crates?\nAnswer: 24 * 7 = 168, so there are 168 pears.",
)
_MOST_TOKENS = 40  # of each
_PROMPTS_PER_TEXT = 4
# The first two are in standard deviations of a prompt's log-probabilities. On a CPU, SmolLM2-135M-Instruct's gap from
# float32 is 0.002 in float16, 0.022 in bfloat16 and 0.30 in 4 bits; its base model is 0.51 away.
_ALLOWED_GAP = 0.1
_WANTED_EFFECT = 0.4
_ALLOWED_SHARE_OF_EFFECT = 0.25
_NOISES = [0.001 * 2**doublings for doublings in range(12)]
_HIDDEN_STATES = "UNSLOTH_RETURN_HIDDEN_STATES"  # its loss may leave this set, and `logits` are then no logits

Likeliest = list[dict[int, float]]
"""After each prompt, the likeliest tokens and their log-probabilities."""


class Expected(NamedTuple):
    log_probs: torch.Tensor
    """Of every token, after each prompt."""
    allowed_gap: float

    def gap(self, theirs: Likeliest) -> float:
        """The mean difference. A token that this model lacks is infinitely far."""
        return statistics.fmean(
            abs(float(ours[token]) - value) if token < len(ours) else math.inf
            for ours, likeliest in zip(self.log_probs, theirs, strict=True)
            for token, value in likeliest.items()
        )


class Proof:
    """Made while the adapter is still new, and changes nothing."""

    def __init__(self, policy: Policy, precision: Precision, context: int) -> None:
        self._policy, self._precision = policy, precision
        self._rows = [policy.tokenizer.encode(text)[: min(_MOST_TOKENS, context - 1)] for text in _TEXTS]
        self.prompts: list[list[int]] = [row[:end] for row in self._rows for end in _ends(row)]
        log_probs = self._log_probs()
        self._spread = float(log_probs.std(-1).mean())
        self.base = Expected(log_probs, _ALLOWED_GAP * self._spread)

    @contextlib.contextmanager
    def perturbed(self) -> Iterator[Expected]:
        """A new adapter is zero, so the policy gets a random one for a while, just strong enough to stand out from
        rounding."""
        policy, base = self._policy, self.base.log_probs
        likeliest = base.topk(min(LIKELIEST, base.shape[1])).indices
        with policy.using(policy.initial):
            for noise in _NOISES:
                policy.set_weights(policy.initial)
                policy.perturb(noise)
                adapted = self._log_probs()
                effect = float((adapted - base).gather(1, likeliest).abs().mean())
                if effect >= _WANTED_EFFECT * self._spread:
                    break
            yield Expected(adapted, _ALLOWED_SHARE_OF_EFFECT * effect)

    @torch.no_grad()
    def _log_probs(self) -> torch.Tensor:
        model, device, logits = self._policy.model, self._policy.model.device, []
        autocast = torch.autocast(device.type, getattr(torch, self._precision), self._precision != "float32")
        generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with memory.guarded("checking the server"), restoring([_HIDDEN_STATES]), generators, autocast:
            os.environ[_HIDDEN_STATES] = "0"
            for row in self._rows:
                output = model(input_ids=torch.tensor([row], device=device), use_cache=False)
                logits.append(output.logits[0, [end - 1 for end in _ends(row)]].float().cpu())
        return torch.cat(logits).log_softmax(-1)


def _ends(row: list[int]) -> list[int]:
    return [math.ceil(len(row) * part / _PROMPTS_PER_TEXT) for part in range(1, _PROMPTS_PER_TEXT + 1)]
