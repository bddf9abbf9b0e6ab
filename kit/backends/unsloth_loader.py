"""Importing Unsloth, and calling its loader."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from kit.backends.base import located
from kit.core.budget import Setup
from kit.recipe import GRPO, Model
from kit.support.errors import KitError, one_line


def import_unsloth(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    try:
        import unsloth  # noqa: F401
    except Exception as error:
        raise KitError(f"Importing Unsloth failed ({one_line(error)}). Run: kit doctor") from error


def load(model: Model, grpo: GRPO, setup: Setup, targets: Sequence[str] | None, **options: Any) -> tuple[Any, Any]:
    """The network with its adapter, and its tokenizer. `options` are more arguments for `from_pretrained`."""
    import torch
    from unsloth import FastLanguageModel

    assert model.lora
    checkpointing = "unsloth" if setup.gradient_checkpointing else False
    network, tokenizer = FastLanguageModel.from_pretrained(
        model_name=located(model.name),
        max_seq_length=grpo.context,
        dtype=getattr(torch, setup.precision),
        load_in_4bit=model.bits == 4,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
        use_gradient_checkpointing=checkpointing,
        **options,
    )
    network = FastLanguageModel.get_peft_model(
        network,
        r=model.lora.rank,
        lora_alpha=model.lora.alpha or model.lora.rank,
        lora_dropout=0.0,  # dropout would make the ratio to the sampling policy noise
        use_gradient_checkpointing=checkpointing,
        random_state=grpo.seed,
        **({"target_modules": list(targets)} if targets else {}),
    )
    # Unsloth only prints a line when it goes without.
    if model.bits == 4 and not any(type(layer).__name__ == "Linear4bit" for layer in network.modules()):
        raise KitError(f"Unsloth did not load {model.name} in 4 bits. Run `kit doctor`, or set model.bits=16.")
    return network, getattr(tokenizer, "tokenizer", tokenizer)
