"""A model as its own class builds it, on the meta device, where it takes no memory; and what can be counted there.

The plan calls it in a worker, so that its own process imports no torch.
"""

import dataclasses
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from kit.backends.loading import lora_layers
from kit.backends.sizing import quantised_layers
from kit.core.shape import Cache, Counts
from kit.support.errors import KitError, one_line

_TRACED_TOKENS = 2
_VISION_WORDS = ("vision", "visual", "image", "projector", "connector")


def describe(config: dict[str, Any], targets: Sequence[str] | None, code: dict[str, Any] | None) -> dict[str, Any]:
    """A model's shape, as JSON. `code` locates its own code, if that may be run. `why_rough` explains any gap."""
    found: dict[str, Any] = {}
    try:
        model = build(config, code)
    except Exception as error:
        found["why_rough"] = _why_not_built(config, code, error)
        found["is_final"] = not isinstance(error, ImportError | OSError)
        try:  # a tower that needs a missing package still leaves the language model
            model = build(config["text_config"], None)
        except Exception:
            return found

    found["settings"] = _settings(model)
    found["counts"] = dataclasses.asdict(_counts(model, config.get("quantization_config"), targets))
    try:
        found["cache"] = dataclasses.asdict(_traced_cache(model))
    except Exception as error:
        found.setdefault("why_rough", f"its cache could not be traced ({one_line(error)})")
    return found


def build(config: dict[str, Any], code: dict[str, Any] | None) -> Any:
    """Unquantised, in bfloat16. `code` holds `from_pretrained`'s arguments for a model whose code is trusted."""
    if code:
        settings = transformers.AutoConfig.from_pretrained(**code, trust_remote_code=True)
        options = {"trust_remote_code": True, "code_revision": code["revision"]}
    else:
        with tempfile.TemporaryDirectory() as folder:  # the loaders' own way, with its fixes for old configs
            Path(folder, "config.json").write_text(json.dumps(config))
            settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        options = {"trust_remote_code": False}
    with torch.device("meta"):
        model = lora_layers.auto_class(settings).from_config(
            settings, dtype=torch.bfloat16, attn_implementation="eager", **options
        )
    if settings.is_encoder_decoder and config.get("tie_word_embeddings") is False:
        head = model.get_output_embeddings()  # T5 is built tied, and untied only as its checkpoint loads
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    return model


def _why_not_built(config: dict[str, Any], code: dict[str, Any] | None, error: Exception) -> str:
    kind = config.get("model_type")
    if code or (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
        return f"transformers could not build it ({one_line(error)})"
    unknown = f"transformers {transformers.__version__} does not know the model type {kind!r}"
    return f"{unknown}, and its own code needs model.trust_remote_code" if config.get("auto_map") else unknown


def _settings(model: Any) -> dict[str, Any]:
    """The language model's, with the defaults that config.json leaves out, and under their usual names too."""
    config = model.config
    text = getattr(config, "decoder", config) if config.is_encoder_decoder else config.get_text_config()
    settings = json.loads(text.to_json_string(use_diff=False))
    settings |= {usual: settings[own] for usual, own in text.attribute_map.items() if own in settings}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    settings["tie_word_embeddings"] = head is not None and head.weight is embedding.weight
    settings["is_encoder_decoder"] = config.is_encoder_decoder
    return {key: value for key, value in sorted(settings.items()) if _is_a_size(key, value)}


def _is_a_size(key: str, value: Any) -> bool:
    is_listed = isinstance(value, list) and bool(value) and all(isinstance(each, int) for each in value)
    is_number = isinstance(value, int) and not isinstance(value, bool) and not key.endswith("_id")
    return is_listed or is_number or key in ("model_type", "tie_word_embeddings", "is_encoder_decoder")


def _counts(model: Any, stored_as: dict[str, Any] | None, targets: Sequence[str] | None) -> Counts:
    weights = dict(model.named_parameters(remove_duplicate=False))
    matrices = {name: weights[name if name in weights else f"{name}.weight"] for name in lora_layers.matrices(model)}
    adapted = [matrices[name] for name in lora_layers.adapted_layers(model, targets)]
    quantised = [weights[name] for name in quantised_layers.in_4_bits(model, stored_as)]
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    whole = [layer for name, layer in (("embed_tokens", embedding), ("lm_head", head)) if name in (targets or ())]
    has_split_experts = model.config.model_type == quantised_layers.SPLITS_EXPERTS
    return Counts(
        parameters=_total(model.parameters()),
        vision=_vision_weights(model),
        offloadable=0 if is_tied else embedding.weight.numel(),
        linear=_total(matrices.values()),
        adapted=_total(adapted),
        adapter_per_rank=sum(map(_adapter_per_rank, adapted)),
        full_adapter_per_rank=sum(map(_adapter_per_rank, matrices.values())),
        trained_whole=_total(layer.weight for layer in whole),
        quantised_layers=_total(weight for weight in quantised if weight.ndim == 2),
        quantised_experts=_total(weight for weight in quantised if weight.ndim == 3),
        largest_matrix=max(
            (weight.shape[-2:].numel() if has_split_experts else weight.numel() for weight in matrices.values()),
            default=0,
        ),
    )


def _total(weights: Any) -> int:
    return sum(weight.numel() for weight in weights)


def _adapter_per_rank(weight: Any) -> int:
    """A layer's LoRA weights for each rank. Each expert of a stack gets a pair of its own."""
    return weight.shape[:-2].numel() * sum(weight.shape[-2:])


def _vision_weights(model: Any) -> int:
    if not lora_layers.has_vision(model.config):
        return 0
    return _total(weight for name, weight in model.named_parameters() if any(word in name for word in _VISION_WORDS))


class _NoValues(TorchDispatchMode):
    """Meta tensors hold no values, so code that branches on one reads 0, and a search finds nothing."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if function is torch.ops.aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty((0, args[0].ndim), dtype=torch.long)
        return function(*args, **(kwargs or {}))


def _traced_cache(model: Any) -> Cache:
    """The KV cache that a forward pass leaves. No config key gives it for latent, shared or recurrent layers."""
    ids = torch.zeros((1, _TRACED_TOKENS), dtype=torch.long, device="meta")
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    torch.distributions.Distribution.set_default_validate_args(False)  # there are no values to validate
    with torch.no_grad(), torch.device("meta"), _NoValues():
        output = model.eval()(input_ids=ids, use_cache=True, **inputs)
    cache = output.get("past_key_values", output.get("cache_params"))
    if cache is None:
        raise KitError("it returns none")

    full = sliding = window = 0
    state = sum(value.nbytes for value in getattr(cache, "linear_cache", ()) if torch.is_tensor(value))  # MiniMax's
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        for name, held in vars(layer).items():
            if name in ("conv_states", "recurrent_states"):
                state += sum(value.nbytes for value in held.values() if torch.is_tensor(value))
            elif isinstance(held, dict) and any(map(torch.is_tensor, held.values())):
                raise KitError(f"how its {name} grows is not known")
            elif torch.is_tensor(held) and held.ndim >= 3 and getattr(layer, "is_sliding", False):
                sliding += held.nbytes // _TRACED_TOKENS
                window = max(window, layer.sliding_window)
            elif torch.is_tensor(held) and held.ndim >= 3:
                full += held.nbytes // _TRACED_TOKENS
    if not (full or sliding or state):
        raise KitError("it stays empty")
    return Cache(full, sliding, window, state)
