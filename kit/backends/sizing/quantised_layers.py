"""Which of a model's weights a 4-bit load quantises, by Unsloth's and transformers' rules."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from kit.backends.loading import unsloth_tables

SPLITS_EXPERTS = "gpt_oss"
"""The model type whose 4-bit repositories hold a layer for each expert, under names of Unsloth's own."""
_STACKS = ("gate_up_proj", "down_proj")  # Unsloth quantises stacked experts only if they have both


def in_4_bits(model: Any, stored_as: dict[str, Any] | None) -> list[str]:
    """The names of the weights held in 4 bits. `stored_as` is the repository's quantization_config."""
    skipped, names = _skipped(model, stored_as or {}), []
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear or isinstance(module, Conv1D):
            leaves: tuple[str, ...] = ("weight",)
        elif all(isinstance(getattr(module, leaf, None), torch.nn.Parameter) for leaf in _STACKS):
            leaves = _STACKS
        else:
            continue
        if module is not model.get_output_embeddings() and is_converted(name, skipped):
            names += [f"{name}.{leaf}" for leaf in leaves]
    return names


def is_converted(name: str, skipped: list[str]) -> bool:
    """transformers' match, which Unsloth widens to a name's inner parts and to a language model's older names."""
    aliases = [name]
    if name.startswith("model.language_model."):
        rest = name.removeprefix("model.language_model.")
        aliases += [f"language_model.model.{rest}", f"language_model.{rest}"]
    is_inside = any(f".{key}." in f".{name}." for key in skipped)
    return not is_inside and all(should_convert_module(alias, skipped) for alias in aliases)


def _skipped(model: Any, stored_as: dict[str, Any]) -> list[str]:
    if stored_as.get("quant_method") == "bitsandbytes":  # what is stored is what loads
        skipped = stored_as.get("llm_int8_skip_modules") or get_keys_to_not_convert(model)
    else:
        types = [model.config.model_type, model.config.get_text_config().model_type]
        skipped = unsloth_tables.never_quantised(types)
    return [*skipped, *(model._keep_in_fp32_modules or ())]
