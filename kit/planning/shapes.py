"""Reading a model's dimensions from its config.json alone."""

import contextlib
import re
from dataclasses import replace
from typing import Any

from kit.backends.unsloth_tables import mirror
from kit.core.shape import ATTENTION, MLP, Shape
from kit.support.errors import KitError, UsageError
from kit.support.hub import model_json

# When a dynamic 4-bit repository's own list of 16-bit layers cannot be read: a little over the largest
# share among those whose lists are published (Qwen2.5-3B, 7.3%).
_DYNAMIC_ALLOWANCE = 0.075


# The shipped recipes' models, so that they can be planned, and refused on a CPU, with no network.
KNOWN = {
    "microsoft/phi-4": Shape(5120, 17920, 40, 40, 10, 128, 100352, False),
    "qwen/qwen2.5-0.5b-instruct": Shape(896, 4864, 24, 14, 2, 64, 151936, True),
    "qwen/qwen2.5-1.5b-instruct": Shape(1536, 8960, 28, 12, 2, 128, 151936, True),
    "qwen/qwen2.5-coder-1.5b-instruct": Shape(1536, 8960, 28, 12, 2, 128, 151936, True),
    "qwen/qwen2.5-3b-instruct": Shape(2048, 11008, 36, 16, 2, 128, 151936, True),
    "qwen/qwen2.5-7b-instruct": Shape(3584, 18944, 28, 28, 4, 128, 152064, False),
    "qwen/qwen3-4b-base": Shape(2560, 9728, 36, 32, 8, 128, 151936, True),
    "meta-llama/llama-3.2-1b-instruct": Shape(2048, 8192, 16, 32, 8, 64, 128256, True),
    "huggingfacetb/smollm2-135m-instruct": Shape(576, 1536, 30, 9, 3, 64, 49152, True),
    "google/flan-t5-small": Shape(512, 1024, 8, 6, 6, 64, 32128, False, encoder_layers=8),
    "qwen/qwen3-1.7b": Shape(2048, 6144, 28, 16, 8, 128, 151936, True, model_types=("qwen3",)),
    "google/gemma-3-1b-it": Shape(1152, 6912, 26, 4, 1, 256, 262144, True, model_types=("gemma3_text",)),
    "openai/gpt-oss-20b": Shape(2880, 2880, 24, 64, 8, 64, 201088, False, experts=32, model_types=("gpt_oss",)),
    "qwen/qwen3-vl-4b-instruct": Shape(
        2560, 9728, 36, 32, 8, 128, 151936, True, model_types=("qwen3_vl", "qwen3_vl_text"), has_vision=True
    ),
    "huggingfacetb/smolvlm-256m-instruct": Shape(
        576, 1536, 30, 9, 3, 64, 49280, False, positions=8192, model_types=("idefics3", "llama"), has_vision=True
    ),
}


def known_shape(name: str) -> Shape | None:
    if name.lower() in KNOWN:
        return KNOWN[name.lower()]
    by_unquantised = {mirror(known, 16).lower(): shape for known, shape in KNOWN.items()}
    return by_unquantised.get(mirror(name, 16).lower())


def shape_of(name: str, bits: int, *, on_gpu: bool, revision: str | None = None) -> Shape:
    """On a GPU this is the shape of the repository that Unsloth loads in the name's place."""
    loaded = mirror(name, bits) if on_gpu and not revision else name
    is_dynamic = loaded.lower().endswith("unsloth-bnb-4bit")
    if is_dynamic or (loaded != name and not known_shape(name)):
        with contextlib.suppress(KitError):
            return from_config(model_json(loaded, "config.json", revision), loaded)
    shape = known_shape(name) or from_config(model_json(name, "config.json", revision), name)
    return replace(shape, kept_16_bit=_DYNAMIC_ALLOWANCE) if is_dynamic and not shape.is_prequantised else shape


def from_config(whole: dict[str, Any], name: str) -> Shape:
    if not whole:
        raise UsageError(f"{name} has no config.json. Give the model itself; an adapter goes in model.adapter.")
    config = whole | (whole.get("text_config") or {})

    def first(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if not isinstance(value, int) or value < 0:
            raise UsageError(f"The config.json of {name} has no usable {keys[0]}. Is it a transformer language model?")
        return value

    hidden = first("hidden_size", "d_model", "n_embd")
    heads = first("num_attention_heads", "num_heads", "n_head", "decoder_attention_heads")
    shape = Shape(
        hidden=hidden,
        mlp=first(
            "moe_intermediate_size", "intermediate_size", "d_ff", "decoder_ffn_dim", "ffn_dim", default=4 * hidden
        ),
        layers=first("num_decoder_layers", "decoder_layers", "num_hidden_layers", "num_layers", "n_layer"),
        heads=heads,
        kv_heads=first("num_key_value_heads", default=heads),
        head_dim=first("head_dim", "d_kv", default=hidden // heads),
        vocabulary=first("vocab_size"),
        tied=config.get(
            "tie_word_embeddings", config.get("model_type") not in ("llama", "mistral", "qwen2", "qwen3", "phi3")
        ),
        gated="intermediate_size" in config or "gated" in config.get("feed_forward_proj", ""),
        experts=first("num_experts", "num_local_experts", "n_routed_experts", default=1),
        encoder_layers=first("encoder_layers", "num_layers") if config.get("is_encoder_decoder") else 0,
        model_types=tuple(dict.fromkeys(c["model_type"] for c in (whole, config) if c.get("model_type"))),
        has_vision="vision_config" in whole,
        positions=None
        if config.get("model_type") == "t5"
        else config.get("max_position_embeddings") or config.get("n_positions"),
    )
    quantisation = whole.get("quantization_config") or {}
    skipped = sum(_weights_under(shape, module) for module in set(quantisation.get("llm_int8_skip_modules") or []))
    return replace(shape, kept_16_bit=min(skipped / shape.linear_weights, 1), is_prequantised=bool(quantisation))


def _weights_under(shape: Shape, module: str) -> int:
    """How many projection weights a name such as model.layers.2.mlp covers."""
    last = module.rpartition(".")[2]
    parts = {"mlp": MLP, "self_attn": ATTENTION}.get(last, ATTENTION + MLP if last.isdigit() else (last,))
    layers = 1 if re.search(r"\.\d+(\.|$)", module) else shape.layers
    return layers * sum(a * b for name, (a, b) in shape.projections.items() if name in parts)
