"""Which class a model loads as, and which of its layers LoRA adapts. The plan and the loaders both ask here.

It needs no weights, so a model on the meta device will do.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from kit.recipe.model import EMBEDDINGS, PROJECTIONS
from kit.support.errors import UsageError, did_you_mean

# Unsloth's rule: every linear layer inside one of these blocks. A test compares the two.
_BLOCKS = re.compile("attn|attention|mixer|mlp|feed_forward|ffn|dense")
# Their fused kernels read out_proj's weight directly, so an adapter there would never run.
_MAMBAS = frozenset({"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h", "nemotron_h_puzzle"})
# A matrix that stands for several of the seven projections, as Phi-3's and experts' do.
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def auto_class(config: Any, text_only: bool = False) -> Any:
    """The Auto class that loads the whole model, or with `text_only` the one for language models."""
    names_its_own = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or {})
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    sees = has_vision(config) and (names_its_own or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    if sees and not text_only:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def matrices(model: Any) -> list[str]:
    """All that LoRA could adapt: the language model's linear layers, and its experts' stacked weights.

    A layer is named as `get_submodule` takes it. A stack is a parameter of three dimensions, with the experts
    first, and is named as `get_parameter` takes it.
    """
    head, names = model.get_output_embeddings(), []
    for name, module in _language_modules(model):
        if isinstance(module, (torch.nn.Linear, Conv1D)) and module is not head:
            names.append(name)
        elif name.endswith(".experts"):
            names += [f"{name}.{leaf}" for leaf, weight in module.named_parameters(recurse=False) if _is_stack(weight)]
    return names


def adapted_layers(model: Any, targets: Sequence[str] | None) -> list[str]:
    """The layers to adapt: those that `model.lora.targets` names, or by default those that Unsloth would choose.

    On a model shaped like Llama, these are the seven projections. A vision tower is never among them.
    """
    names = matrices(model)
    if targets:
        return _named(model, names, targets)
    if model.config.is_encoder_decoder:
        return names
    return [name for name in names if _is_default(model, name)] or names


def bare_modules(model: Any) -> dict[str, Any]:
    """The model's modules by name, as they were before any adapter wrapped them."""
    named = model.named_modules()
    return {name.replace(".base_layer", ""): module for name, module in named if ".lora_" not in name}


def outside_language_model(model: Any) -> list[str]:
    """The parameters of the vision and audio towers, and of what joins them to the language model."""
    parts = (model.get_decoder(), model.get_output_embeddings()) if has_vision(model.config) else (model,)
    inside = {parameter for part in parts for parameter in part.parameters()}
    return [name for name, parameter in model.named_parameters() if parameter not in inside]


def _language_modules(model: Any) -> list[tuple[str, Any]]:
    inside = set((model.get_decoder() if has_vision(model.config) else model).modules())
    return [(name, module) for name, module in bare_modules(model).items() if module in inside]


def _is_stack(weight: Any) -> bool:
    """Whether a weight stacks experts. In 4 bits it is one column of bytes, and Unsloth notes its shape."""
    return len(getattr(weight, "_original_shape", weight.shape)) == 3


def _is_default(model: Any, name: str) -> bool:
    parent, _, leaf = name.rpartition(".")
    if "router" in name.split(".") or (leaf == "gate" and hasattr(model.get_submodule(parent), "experts")):
        return False  # a trained router can overflow
    if leaf == "out_proj" and model.config.get_text_config().model_type in _MAMBAS:
        return False
    return bool(_BLOCKS.search(parent)) or any(_is_called(name, projection) for projection in PROJECTIONS)


def _named(model: Any, names: list[str], targets: Sequence[str]) -> list[str]:
    for target in targets:
        if target not in EMBEDDINGS and not any(_is_called(name, target) for name in names):
            raise UsageError(
                f"model.lora.targets has {target!r}, but this {model.config.model_type} language model has no such "
                f"layer. {did_you_mean(target, set(map(_leaf, names)))} With None, the kit chooses the layers."
            )
    chosen = [name for name in names if any(_is_called(name, target) for target in targets)]
    if not (chosen or model.config.is_encoder_decoder):
        raise UsageError("model.lora.targets names only embeddings, which LoRA does not adapt. Add a linear layer.")
    return chosen


def _is_called(name: str, target: str) -> bool:
    """Whether a target matches a layer: by the end of its name, as PEFT matches, or by a projection that it holds."""
    if f".{name}".endswith(f".{target}"):
        return True
    return target in (_leaf(name), *_FUSED.get(_leaf(name), ()))


def _leaf(name: str) -> str:
    """gpt-oss in 4 bits has a layer for each expert, as in experts.down_projs.7."""
    return re.sub(r"s\.\d+$", "", name).rpartition(".")[2]
