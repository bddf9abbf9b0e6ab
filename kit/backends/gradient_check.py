"""The learner's gradient against the plain formula's."""

import os
from collections.abc import Sequence
from unittest import mock

import torch

from kit.backends.policy import Policy
from kit.core.episodes import Episode
from kit.core.protocols import Learner

_SHARE = 2**-8  # of the gradient, which float16's scaler would otherwise overflow
_SCALE = 2**8  # so that float16 rounds as little of the formula's away


def gradient_error(episodes: Sequence[Episode], policy: Policy, learner: Learner, precision: str) -> float:
    """The distance between the two gradients, over the formula's norm; not finite if either is not.

    The formula is the mean over tokens of -advantage * log-probability, with one unpadded episode in each forward pass.
    The learner must have the dapo loss, no KL term, temperature 1 and no correction for the sampler.
    """
    learner.backward(learner.in_order(episodes), _SHARE)
    norm = learner.reduce_gradient().norm  # without the scaler's factor, which the gradients still hold
    ours = _taken(policy)
    ours *= (float("nan") if norm is None else norm) / _SHARE / ours.norm()

    device, tokens = policy.ranks.device, sum(episode.length for episode in episodes)
    for episode in episodes:
        ids, length = torch.tensor([episode.token_ids], device=device), len(episode.completion_ids)
        with (
            mock.patch.dict(os.environ, UNSLOTH_RETURN_HIDDEN_STATES="0", UNSLOTH_RETURN_LOGITS="1"),
            torch.autocast(device.type, getattr(torch, precision)),
        ):
            logits = policy.model(input_ids=ids, use_cache=False).logits[0, -length - 1 : -1]
        log_probs = logits.float().log_softmax(-1).gather(1, ids[0, -length:, None])[:, 0]
        (-_SCALE * (torch.tensor(episode.advantages, device=device) * log_probs).sum() / tokens).backward()
    plain = _taken(policy) / _SCALE
    return float((ours - plain).norm() / plain.norm())


def _taken(policy: Policy) -> torch.Tensor:
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in policy.parameters]
    gradient = torch.cat([part.flatten().cpu() for part in parts]).double()
    policy.model.zero_grad()
    return gradient
