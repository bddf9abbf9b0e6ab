"""A model's shape: counted on its own class where transformers can build it, and otherwise guessed from its config."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kit.backends.backend import located
from kit.backends.loading.unsloth_tables import mirror
from kit.core.shape import ATTENTION, MLP, Cache, Counts, Shape
from kit.planning import known
from kit.planning.descriptions import Description, describe
from kit.runs.outputs import require_no_run
from kit.support.errors import KitError, UsageError
from kit.support.hub import model_json

# When a dynamic 4-bit repository's own list of 16-bit layers cannot be read: a little over the largest
# share among those whose lists are published (Qwen2.5-3B, 7.3%).
_DYNAMIC_ALLOWANCE = 0.075
_MOST_LAYERS = 1000
_LAYER_KEYS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "num_layers", "n_layer", "n_layers")


class Source(NamedTuple):
    """The config that a plan rests on."""

    config: dict[str, Any]
    name: str
    """The repository that it is from, or its key in `known.CONFIGS`."""
    loaded: str
    """The repository that a run loads. On a GPU that is Unsloth's mirror."""
    is_known: bool = False

    def code(self, revision: str | None, trust_remote_code: bool) -> dict[str, Any] | None:
        """The location of the model's remote code, if it has any and that may be run."""
        if trust_remote_code and self.config.get("auto_map"):
            return {"pretrained_model_name_or_path": located(self.name), "revision": revision}
        return None


def source_of(name: str, bits: int, *, on_gpu: bool, revision: str | None = None) -> Source:
    loaded = mirror(name, bits) if on_gpu and not revision else name
    key = _known_as(loaded) or _known_as(name)
    if _is_dynamic(loaded) or (loaded != name and not key):
        with contextlib.suppress(KitError):
            return Source(_config_of(loaded, revision), loaded, loaded)
    if key:
        return Source(known.CONFIGS[key], key, loaded, is_known=True)
    return Source(_config_of(name, revision), name, loaded)


def shape_of(
    name: str,
    bits: int,
    *,
    on_gpu: bool,
    revision: str | None = None,
    targets: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> Shape:
    """A model's shape. On a GPU it is that of the repository that Unsloth loads in the name's place."""
    source = source_of(name, bits, on_gpu=on_gpu, revision=revision)
    if source.is_known and not targets:
        shape = KNOWN[source.name]
    else:
        found = describe(source.config, targets or None, source.code(revision, trust_remote_code))
        shape = _described(source.config, found, source.name)
    if shape.is_prequantised and not shape.is_stored_in_4_bits and not shape.why_rough:
        shape = replace(shape, why_rough=_why_size_is_unknown(source.config["quantization_config"], bits))
    lacks_its_list = _is_dynamic(source.loaded) and source.name != source.loaded
    return replace(shape, kept_16_bit=_DYNAMIC_ALLOWANCE) if lacks_its_list else shape


def known_shape(name: str) -> Shape | None:
    return KNOWN.get(_known_as(name) or "")


def is_named_as_quantised(name: str) -> bool:
    """For repositories whose shape in 16 bits is that of their unquantised original, and so does not tell."""
    is_a_copy = "bnb-4bit" in name.lower() and not Path(name).exists()
    return is_a_copy or _known_as(name) in known.PUBLISHED_QUANTISED


def positions_of(name: str, revision: str | None) -> int | None:
    """The model's context length, from config.json alone."""
    return from_config(source_of(name, 16, on_gpu=False, revision=revision).config, name, {}).positions


def _why_size_is_unknown(stored_as: dict[str, Any], bits: int) -> str | None:
    method = stored_as.get("quant_method")
    if bits == 4 and method == "fp8" and stored_as.get("weight_block_size"):  # Unsloth quantises these afresh
        return None
    return f"it is stored as {method}, and is counted as if it loaded in {bits} bits"


def _is_dynamic(name: str) -> bool:
    return name.lower().endswith("unsloth-bnb-4bit")


def _known_as(name: str) -> str | None:
    if name.lower() in known.CONFIGS:
        return name.lower()
    by_unquantised = {mirror(key, 16).lower(): key for key in known.CONFIGS}
    return by_unquantised.get(mirror(name, 16).lower())


def _config_of(name: str, revision: str | None) -> dict[str, Any]:
    require_no_run(name)
    config = model_json(name, "config.json", revision)
    if not config:
        raise UsageError(f"{name} has no config.json. Give the model itself; an adapter goes in model.adapter.")
    parts = ("text_config", "quantization_config")
    if not isinstance(config, dict) or not all(isinstance(config.get(part) or {}, dict) for part in parts):
        raise UsageError(f"The config.json of {name} is not a model's config. Fix it or download it again.")
    for key, layers in (config | (config.get("text_config") or {})).items():
        if key in _LAYER_KEYS and isinstance(layers, int) and layers > _MOST_LAYERS:
            raise UsageError(f"The config.json of {name} has {layers:,} layers; the plan takes {_MOST_LAYERS:,}.")
    return config


def _described(config: dict[str, Any], found: Description, name: str) -> Shape:
    if "counts" not in found:
        return replace(_with_skipped(from_config(config, name), config), why_rough=found["why_rough"])
    return replace(
        from_config(config, name, found["settings"]),
        counts=Counts(**found["counts"]),
        traced_cache=Cache(**found["cache"]) if "cache" in found else None,
        why_rough=found.get("why_rough"),
    )


def from_config(whole: dict[str, Any], name: str, settings: dict[str, Any] | None = None) -> Shape:
    """Read a shape from config.json. Given the language model's own `settings`, a missing size is no error."""
    config = whole | (whole.get("text_config") or {}) | (settings or {})

    def first(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if isinstance(value, list) and all(isinstance(each, int) for each in value):  # one for each layer
            value = max(value)
        if isinstance(value, int) and value >= 0:
            return value
        if settings is not None:
            return default or 0
        raise UsageError(f"The config.json of {name} has no usable {keys[0]}. Is it a transformer language model?")

    hidden = first("hidden_size", "d_model", "n_embd")
    heads = first("num_attention_heads", "num_heads", "n_head", "n_heads", "decoder_attention_heads")
    experts = first("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", default=1)
    widths = ("intermediate_size", "d_ff", "decoder_ffn_dim", "ffn_dim")
    stored_as = whole.get("quantization_config") or {}
    return Shape(
        hidden=hidden,
        mlp=first(*(("moe_intermediate_size", *widths) if experts > 1 else widths), default=4 * hidden),
        layers=first(*_LAYER_KEYS),
        heads=heads,
        kv_heads=first("num_key_value_heads", default=heads),
        head_dim=first("head_dim", "d_kv", default=hidden // max(heads, 1)),
        vocabulary=first("vocab_size"),
        tied=config.get("tie_word_embeddings", True),
        gated="intermediate_size" in config or "gated" in config.get("feed_forward_proj", ""),
        experts=experts,
        experts_per_token=first("num_experts_per_tok", "top_k_experts", "moe_k", default=1) if experts > 1 else 1,
        encoder_layers=first("encoder_layers", "num_layers", *_LAYER_KEYS) if config.get("is_encoder_decoder") else 0,
        model_types=tuple(dict.fromkeys(c["model_type"] for c in (whole, config) if c.get("model_type"))),
        has_vision=whole.get("vision_config") is not None,
        positions=None
        if config.get("model_type") == "t5"
        else config.get("max_position_embeddings") or config.get("n_positions"),
        is_prequantised=bool(stored_as),
        is_stored_in_4_bits=stored_as.get("quant_method") == "bitsandbytes" and not stored_as.get("load_in_8bit"),
    )


def _with_skipped(shape: Shape, config: dict[str, Any]) -> Shape:
    modules = set((config.get("quantization_config") or {}).get("llm_int8_skip_modules") or [])
    skipped = sum(_weights_under(shape, module) for module in modules)
    return replace(shape, kept_16_bit=min(skipped / shape.linear_weights, 1))


def _weights_under(shape: Shape, module: str) -> int:
    """How many projection weights a name such as model.layers.2.mlp covers."""
    last = module.rpartition(".")[2]
    parts = {"mlp": MLP, "self_attn": ATTENTION}.get(last, ATTENTION + MLP if last.isdigit() else (last,))
    layers = 1 if re.search(r"\.\d+(\.|$)", module) else shape.layers
    return layers * sum(a * b for name, (a, b) in shape.projections.items() if name in parts)


_COUNTED = json.loads(known.COUNTED.read_bytes())
KNOWN = {name: _described(known.CONFIGS[name], found, name) for name, found in _COUNTED.items()}
