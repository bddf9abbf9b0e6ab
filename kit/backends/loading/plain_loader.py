"""Loading a model with transformers and PEFT alone."""

from typing import Any

import peft
import torch
import transformers

from kit.backends.backend import located
from kit.backends.loading.lora_layers import auto_class, outside_language_model
from kit.backends.loading.saved_adapter import SavedAdapterConfig, layers_for
from kit.backends.loading.unsloth_tables import never_quantised
from kit.recipe import GRPO, Model
from kit.support import hub


def load(model: Model, grpo: GRPO, device: Any, saved_config: SavedAdapterConfig | None) -> tuple[Any, Any]:
    """The network, with its adapter if it has one, and its processor or tokenizer."""
    kind = _kind(model, saved_config)
    options = {"quantization_config": _four_bits(), "device_map": "cpu"} if model.bits == 4 else {}
    # Updates at GRPO's learning rates vanish in 16-bit weights, so a GPU computes in bfloat16 by autocast.
    network = _read(kind, model, dtype=torch.float32, **options).to(device)
    for layer in network.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # that kernel repacks 4-bit weights, and spoils the gradient
            layer.support_avx512bf16_for_cpu = False

    if model.lora:
        layers = layers_for(network, model.lora.targets, saved_config)
        torch.manual_seed(grpo.seed)
        config = peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
            r=model.lora.rank,
            lora_alpha=model.lora.alpha or model.lora.rank,
            **layers.arguments(network),
        )
        network = peft.get_peft_model(network, config)
        layers.record_on(network)
    elif not (saved_config and saved_config.trained_tower):
        for name in outside_language_model(network):
            network.get_parameter(name).requires_grad_(False)

    return network, _read(processing_class(kind, model.name, model.revision), model)


def processing_class(kind: Any, name: str, revision: str | None) -> Any:
    """A multimodal model that was tuned on text is often saved with its tokenizer alone."""
    files = (hub.model_file(name, f"{prefix}processor_config.json", revision) for prefix in ("", "pre"))
    has_processor = kind is transformers.AutoModelForImageTextToText and any(files)
    return transformers.AutoProcessor if has_processor else transformers.AutoTokenizer


def is_multimodal(model: Model, saved_config: SavedAdapterConfig | None) -> bool:
    return _kind(model, saved_config) is transformers.AutoModelForImageTextToText


def _kind(model: Model, saved_config: SavedAdapterConfig | None) -> Any:
    return auto_class(_read(transformers.AutoConfig, model), text_only=bool(saved_config and saved_config.is_text_only))


def _read(kind: Any, model: Model, **options: Any) -> Any:
    source = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    return kind.from_pretrained(located(model.name), **source, **options)


def _four_bits() -> Any:
    """The 4-bit config that Unsloth uses."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
        # transformers matches a name by its start or its end, and a tower's is in the middle.
        llm_int8_skip_modules=[rf"(.*\.)?{name}(\.|$)" for name in never_quantised([])],
    )
