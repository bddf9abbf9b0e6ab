"""An update to a new adapter that is too small to survive a merge into 16-bit weights, and yet plain in the output."""

from collections.abc import Sequence

import torch
from peft.tuners.lora import LoraLayer

from kit.backends.policy import Policy
from kit.core.budget import Precision
from kit.core.episodes import Episode
from kit.core.protocols import Learner

_SHARE = 2**-12  # of the gradient, which float16's scaler would otherwise overflow


@torch.no_grad()
def push_towards(
    episodes: Sequence[Episode], policy: Policy, learner: Learner, precision: Precision, size: float
) -> None:
    """Set the adapter so that it moves each weight by `size` of a typical weight's rounding step.

    Noise of that size would drown in the activations' own rounding. The gradient's signs add up instead.
    """
    policy.set_weights(policy.initial)
    step = size * torch.finfo(getattr(torch, precision)).eps
    layers = []
    for layer in policy.model.modules():
        if isinstance(layer, LoraLayer) and "default" in layer.lora_A:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            rank, width = down.shape
            entry = (step * width**-0.5 / (rank * layer.scaling["default"])) ** 0.5
            down.copy_(entry * down.sign())
            layers.append((entry, up, down))
    for side in range(2):  # B first: while it is zero, A has no gradient
        with torch.enable_grad():
            learner.backward(episodes, _SHARE)
        for entry, *matrices in layers:
            if (gradient := matrices[side].grad) is not None:
                matrices[side].copy_(-entry * gradient.sign())
        learner.discard_gradient()
