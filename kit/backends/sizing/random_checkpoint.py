"""A model's checkpoint with random weights, in its repository's own layout, for the real loaders to load."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from kit.backends.sizing import meta_model, quantised_layers

Tensors = dict[str, torch.Tensor]

_SHARD_BYTES = 2**30
_SPREAD = 0.02  # as transformers starts most weights


def write(folder: Path, config: dict[str, Any], code: dict[str, Any] | None) -> None:
    """A shard at a time, so that the model need not fit in RAM. A config that says 4 bits gets 4-bit layers."""
    torch.manual_seed(0)
    model = meta_model.build(config, code)
    stored_as = config.get("quantization_config")
    weights = model.state_dict(keep_vars=True)
    tied = {name for name, source in model.all_tied_weights_keys.items() if weights[name] is weights[source]}
    weights = {name: value.detach() for name, value in weights.items() if name not in tied}
    packed = {name: weights.pop(name) for name in quantised_layers.in_4_bits(model, stored_as)} if stored_as else {}
    weights, packed = (revert_weight_conversion(model, part) for part in (weights, packed))
    if stored_as and model.config.model_type == quantised_layers.SPLITS_EXPERTS:
        weights, packed = _split_experts(weights), _split_experts(packed)
    if any(value.ndim != 2 for value in packed.values()):  # no stored form; the loader quantises these
        weights, packed = weights | packed, {}
        config = {key: value for key, value in config.items() if key != "quantization_config"}

    _write_shards(folder, weights, packed)
    described = {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(described | config))
    if code:
        for part in (model, model.config):
            if not type(part).__module__.startswith(f"{transformers.__name__}."):
                custom_object_save(part, folder)


def _split_experts(weights: Tensors) -> Tensors:
    """Split experts as Unsloth's 4-bit gpt-oss does: a linear layer for each expert, and one for the router."""
    split = {}
    for name, value in weights.items():
        if ".experts." not in name:
            split[name.replace(".router.", ".router.linear.")] = value
        elif name.endswith("_bias"):
            split |= {f"{name.removesuffix('_bias')}s.{i}.bias": each for i, each in enumerate(value)}
        else:
            split |= {f"{name}s.{i}.weight": each.T for i, each in enumerate(value)}
    return split


def _write_shards(folder: Path, weights: Tensors, packed: Tensors) -> None:
    shard: Tensors = {}
    homes: dict[str, str] = {}
    total, everything = 0, weights | packed
    for position, (name, like) in enumerate(everything.items(), 1):
        if name in packed:
            shard |= {name + suffix: value.clone() for suffix, value in _random_4_bits(like.shape).items()}
        else:
            shard[name] = _random(name, like)
        size = sum(value.nbytes for value in shard.values())
        if size >= _SHARD_BYTES or position == len(everything):
            filename = f"model-{position:05}.safetensors"
            save_file(shard, folder / filename, {"format": "pt"})
            homes |= dict.fromkeys(shard, filename)
            shard, total = {}, total + size
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random(name: str, like: torch.Tensor) -> torch.Tensor:
    if not like.is_floating_point() or name.endswith("bias"):
        return torch.zeros(like.shape, dtype=like.dtype)
    if like.ndim < 2:  # the scales of norms
        return torch.ones(like.shape, dtype=like.dtype)
    return _noise(like.numel()).view(like.shape).to(like.dtype)


def _noise(count: int) -> torch.Tensor:
    """A block repeated, since drawing billions of numbers takes minutes."""
    block = _block().roll(int(torch.randint(len(_block()), ())))  # transformers would tie two equal embeddings
    return block.repeat(-(-count // len(block)))[:count] if count > len(block) else block[:count].clone()


@functools.cache
def _block() -> torch.Tensor:
    # Its length is a prime, so that no two rows of a matrix are equal.
    return (_SPREAD * torch.randn(1_000_003)).bfloat16()


@functools.cache
def _random_4_bits(shape: torch.Size) -> Tensors:
    """A layer's tensors, by what follows the weight's name."""
    from bitsandbytes.functional import quantize_4bit

    values, state = quantize_4bit(_noise(shape.numel()).view(shape), compress_statistics=True, quant_type="nf4")
    return {"": values} | {f".{key}": value for key, value in state.as_dict(packed=True).items()}
