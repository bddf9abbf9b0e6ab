"""The shipped recipes' models, so that they are planned at once, and with no network.

CONFIGS holds what decides each one's size. `python -m kit.planning.known` counts them into known.json.
"""

import json
from pathlib import Path
from typing import Any

from kit.planning import descriptions

COUNTED = Path(__file__).with_suffix(".json")
_KEYS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "vocab_size", "tie_word_embeddings", "max_position_embeddings",
)  # fmt: skip


def _decoder(kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return {"model_type": kind, **dict(zip(_KEYS, sizes, strict=True)), **more}


CONFIGS = {
    "microsoft/phi-4": _decoder("phi3", 5120, 17920, 40, 40, 10, 128, 100352, False, 16384),
    "qwen/qwen2.5-0.5b-instruct": _decoder("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True, 32768),
    "qwen/qwen2.5-1.5b-instruct": _decoder("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True, 32768),
    "qwen/qwen2.5-coder-1.5b-instruct": _decoder("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True, 32768),
    "qwen/qwen2.5-3b-instruct": _decoder("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, True, 32768),
    "qwen/qwen2.5-7b-instruct": _decoder("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False, 32768),
    "qwen/qwen3-1.7b": _decoder("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True, 40960),
    "qwen/qwen3-4b-base": _decoder("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True, 32768),
    "meta-llama/llama-3.2-1b-instruct": _decoder("llama", 2048, 8192, 16, 32, 8, 64, 128256, True, 131072),
    "huggingfacetb/smollm2-135m-instruct": _decoder("llama", 576, 1536, 30, 9, 3, 64, 49152, True, 8192),
    "huggingfacetb/smollm2-360m-instruct": _decoder("llama", 960, 2560, 32, 15, 5, 64, 49152, True, 8192),
    "google/gemma-3-1b-it": _decoder("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, True, 32768, sliding_window=512),
    "openai/gpt-oss-20b": _decoder(
        "gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, False, 131072,
        num_local_experts=32, num_experts_per_tok=4, sliding_window=128,
    ),
    "google/flan-t5-small": {
        "model_type": "t5", "is_encoder_decoder": True, "d_model": 512, "d_ff": 1024, "d_kv": 64, "num_heads": 6,
        "num_layers": 8, "vocab_size": 32128, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False,
        "decoder_start_token_id": 0,
    },
    "qwen/qwen3-vl-4b-instruct": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": _decoder("qwen3_vl_text", 2560, 9728, 36, 32, 8, 128, 151936, True, 262144),
        "vision_config": {
            "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560,
            "deepstack_visual_indexes": [5, 11, 17],
        },
    },
    "huggingfacetb/smolvlm-256m-instruct": {
        "model_type": "idefics3",
        "tie_word_embeddings": False,
        "scale_factor": 4,
        "text_config": _decoder("llama", 576, 1536, 30, 9, 3, 64, 49280, False, 8192, pad_token_id=2),
        "vision_config": {
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
            "image_size": 512, "patch_size": 16,
        },
    },
}  # fmt: skip
# Unsloth's copy of Phi-4, which a GPU loads, has Llama's separate projections in place of the fused ones.
CONFIGS["unsloth/phi-4"] = CONFIGS["microsoft/phi-4"] | {"model_type": "llama"}
PUBLISHED_QUANTISED = {"openai/gpt-oss-20b"}
"""Their configs here describe the unquantised model."""


def count() -> dict[str, descriptions.Description]:
    return {name: descriptions.ask(config, None) for name, config in CONFIGS.items()}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in count().items()]
    COUNTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
