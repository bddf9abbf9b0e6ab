"""A small Llama with random weights, for trying a machine without downloading anything."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kit.core.shape import Shape

_SPECIAL_TOKENS = ["<|pad|>", "<|end|>"]
_HEAD_WIDTH = 64  # a width that every attention kernel takes
_VOCABULARY = 320  # the bytes and the special tokens, rounded up as kernels like
_LAYERS = 3  # Unsloth offloads the activations of all but the last


def build(folder: Path, width: int) -> Path:
    """Write the toy model to a new folder. `width` is the hidden size: a multiple of 128."""
    folder.mkdir(parents=True)
    write_tokenizer(folder, _VOCABULARY)

    heads = width // _HEAD_WIDTH
    shape = Shape(width, 2 * width, _LAYERS, heads, heads // 2, _HEAD_WIDTH, _VOCABULARY, tied=False)
    save_file(_weights(shape), folder / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float16",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path, size: int) -> None:
    """Write a tokenizer with one token for each byte, and made-up words for the rest."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())][:size]
    tokens += [f"word{i}" for i in range(size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    pad, end = _SPECIAL_TOKENS
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _weights(shape: Shape) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return generator.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float16)

    ones = np.ones(shape.hidden, np.float16)
    weights = {
        "model.embed_tokens.weight": generator.normal(0, 1, (shape.vocabulary, shape.hidden)).astype(np.float16),
        "model.norm.weight": ones,
        "lm_head.weight": matrix(shape.vocabulary, shape.hidden),
    }
    for layer in range(shape.layers):
        prefix = f"model.layers.{layer}"
        for name, (hidden, other) in shape.projections.items():
            block = "mlp" if name in ("gate_proj", "up_proj", "down_proj") else "self_attn"
            size = (hidden, other) if name in ("o_proj", "down_proj") else (other, hidden)
            weights[f"{prefix}.{block}.{name}.weight"] = matrix(*size)
        weights[f"{prefix}.input_layernorm.weight"] = ones
        weights[f"{prefix}.post_attention_layernorm.weight"] = ones
    return weights
