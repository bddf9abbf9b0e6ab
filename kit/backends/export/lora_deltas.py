"""What an adapter adds to each weight in the base model's files.

A file's names and layout may not be the loaded model's: transformers moves a vision model's parts, and stacks experts.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from transformers.core_model_loading import revert_weight_conversion


class _Factors(NamedTuple):
    down: torch.Tensor
    up: torch.Tensor
    experts: int | None
    """None for a linear layer."""
    has_inputs_first: bool

    def product(self, device: str) -> torch.Tensor:
        down, up = self.down.to(device), self.up.to(device)
        if self.experts:
            down, up = down.unflatten(0, (self.experts, -1)), up.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return (up @ down).mT if self.has_inputs_first else up @ down


class LoraDeltas:
    def __init__(self, model: Any, without: Container[str]) -> None:
        """`model` has the adapter inside its layers, or none. Its own weights are not needed afterwards."""
        self._model, self._factors = model, {}
        for name, layer in model.named_modules():
            if isinstance(layer, LoraLayer) and name not in without:
                weight = f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
                self._factors[weight] = _factors_of(layer)
        self._owners = {stored: weight for weight in self._factors for stored in self._as_stored(weight, "meta")}
        self._latest: dict[str, torch.Tensor] = {}
        self.names = self._owners.keys()

    def of(self, name: str) -> torch.Tensor:
        """A weight's LoRA delta. Only one layer's are kept at a time."""
        if name not in self._latest:
            self._latest = self._as_stored(self._owners[name], "cpu")
        return self._latest[name]

    def _as_stored(self, weight: str, device: str) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(self._model, {weight: self._factors[weight].product(device)})


def _factors_of(layer: Any) -> _Factors:
    down, up = (factor["default"].weight.detach().float() for factor in (layer.lora_A, layer.lora_B))
    experts = getattr(layer, "num_experts", None)
    has_inputs_first = getattr(layer.get_base_layer(), "is_transposed", False) if experts else layer.fan_in_fan_out
    return _Factors(down, up * layer.scaling["default"], experts, has_inputs_first)
