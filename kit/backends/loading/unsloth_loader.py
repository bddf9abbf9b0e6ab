"""Importing Unsloth, and calling its loader."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kit.backends.backend import is_patched_for_gpu, located
from kit.core.budget import Setup
from kit.recipe import GRPO, Model
from kit.support.errors import KitError, one_line

if TYPE_CHECKING:
    from kit.backends.loading.saved_adapter import SavedAdapterConfig


def import_unsloth(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    try:
        import unsloth  # noqa: F401
    except Exception as error:
        raise KitError(f"Importing Unsloth failed ({one_line(error)}). Run: kit doctor") from error


def load(
    model: Model,
    grpo: GRPO,
    setup: Setup,
    saved_config: "SavedAdapterConfig | None",
    has_vision: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """The network with its adapter, and its processor or tokenizer. `options` go to `from_pretrained`."""
    import torch
    import unsloth

    from kit.backends.loading.adapters import modules_adapted_in
    from kit.backends.loading.saved_adapter import layers_for

    assert model.lora
    loader = unsloth.FastVisionModel if has_vision else unsloth.FastLanguageModel
    checkpointing = "unsloth" if setup.gradient_checkpointing else False
    core, processing = loader.from_pretrained(
        model_name=located(model.name),
        max_seq_length=grpo.context,
        dtype=getattr(torch, setup.precision),
        load_in_4bit=model.settled_bits == 4,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
        use_gradient_checkpointing=checkpointing,
        **options,
    )
    layers = layers_for(core, model.lora.targets, saved_config)
    network = loader.get_peft_model(
        core,
        r=model.lora.rank,
        lora_alpha=model.lora.alpha or model.lora.rank,
        lora_dropout=0.0,  # dropout would make the ratio to the sampling policy noise
        use_gradient_checkpointing=checkpointing,
        random_state=grpo.seed,
        **layers.arguments(core, on_unsloth_gpu=is_patched_for_gpu()),
        **({"finetune_vision_layers": False} if has_vision else {}),
    )
    layers.record_on(network)

    # Unsloth only prints a line when it goes without either of these.
    if model.bits == 4 and not _is_quantised(core):
        raise KitError(f"Unsloth did not load {model.name} in 4 bits. Run `kit doctor`, or set model.bits=16.")
    if others := layers.modules ^ modules_adapted_in(core):
        raise KitError(
            f"Unsloth did not adapt the layers that were chosen: it differs on {min(others)}. Set model.lora.targets."
        )
    return network, processing


def _is_quantised(core: Any) -> bool:
    """Whether a model is quantised: by bitsandbytes, or in its own format, such as FP8, which Unsloth keeps."""
    stored = core.config.to_dict().get("quantization_config") or {}
    has_own_format = stored.get("quant_method", "bitsandbytes") != "bitsandbytes"
    return has_own_format or any(type(layer).__name__ == "Linear4bit" for layer in core.modules())
