"""Trained embeddings and heads, as whole weights. Several layers may have shared one, and been trained apart."""

from collections import defaultdict
from typing import Any

import torch
from peft.tuners.lora import Embedding, LoraLayer
from peft.utils import ModulesToSaveWrapper
from transformers.core_model_loading import revert_weight_conversion


class TrainedEmbeddings:
    def __init__(self, model: Any) -> None:
        """`model` has the adapter inside its layers, or none. Its other weights are not needed afterwards."""
        sharing: dict[Any, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if ".modules_to_save." not in name and ".lora_" not in name:
                sharing[parameter].append(name.replace(".original_module", "").replace(".base_layer", ""))
        self.layers: set[str] = set()
        self.weights: dict[str, torch.Tensor] = {}
        """By their names in the base model's files, which may leave out a tied one."""
        self.are_untied = False
        for names in sharing.values():
            places = [name.rpartition(".") for name in names]
            layers = [model.get_submodule(path) for path, _, _ in places]
            kinds = (ModulesToSaveWrapper, LoraLayer if len(names) > 1 else Embedding)
            if any(isinstance(layer, kinds) for layer in layers):
                values = [_trained(layer, leaf) for layer, (_, _, leaf) in zip(layers, places, strict=True)]
                self.layers |= {path for path, _, _ in places}
                self.weights |= revert_weight_conversion(model, dict(zip(names, values, strict=True)))
                self.are_untied |= not all(torch.equal(values[0], value) for value in values[1:])


@torch.no_grad()
def _trained(layer: Any, parameter: str) -> torch.Tensor:
    if isinstance(layer, ModulesToSaveWrapper):
        layer = layer.modules_to_save["default"]
    value = getattr(layer, parameter).detach()
    is_adapted = isinstance(layer, LoraLayer) and parameter == "weight"  # as an encoder-decoder model's are
    return value.float() + layer.get_delta_weight("default") if is_adapted else value
