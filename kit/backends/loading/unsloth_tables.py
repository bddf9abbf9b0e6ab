"""What Unsloth would do with a model, without importing it. `make lock` copies its tables to unsloth_tables.json."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SHARE_PROMPTS = frozenset({"llama", "mistral", "qwen2", "qwen3"})
"""Model types whose attention Unsloth replaces with its own, and whose scores and logits are not capped or scaled."""


def mirror(name: str, bits: int) -> str:
    """The repository that a GPU loads for `name`. With 16 bits, a 4-bit repository's is its unquantised one."""
    if Path(name).exists():
        return name
    if bits == 16 or not name.lower().endswith("-bnb-4bit"):
        name = _tables()["in_16_bits" if bits == 16 else "in_4_bits"].get(name.lower(), name)
    return _tables()["corrections"].get(name.lower(), name)


def never_quantised(model_types: list[str]) -> list[str]:
    """The layers that it leaves in 16 bits when it quantises a model as it loads."""
    own = [layer for name in model_types for layer in _tables()["never_quantised_by_type"].get(name, [])]
    return [*_tables()["never_quantised"], *own]


def without_vllm() -> set[str]:
    """The model types that it never runs under vLLM."""
    return set(_tables()["without_vllm"])


def vision_in_vllm() -> set[str]:
    """The model types with a vision tower that it does run under vLLM."""
    return set(_tables()["vision_in_vllm"])


def needs_bfloat16(model_types: Iterable[str]) -> bool:
    """Whether Unsloth knows the model to overflow in float16. Without vLLM, it then computes in float32."""
    joined = "".join(f"{name},{name.replace('_', '')}," for name in model_types)
    return any(entry in joined for entry in _tables()["needs_bfloat16"])


@functools.cache
def _tables() -> dict[str, Any]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def canonical(name: str) -> str:
    """A model's canonical name: Unsloth's copies of a model are that model."""
    return str(Path(name).resolve()) if Path(name).exists() else mirror(name, 16).lower()
