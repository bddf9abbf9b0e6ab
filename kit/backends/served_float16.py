"""A worker extension for `vllm serve`: 4-bit layers compute in the model's own type.

vLLM's bitsandbytes plugin casts to bfloat16, for which a T4 has no kernels. Each worker imports this before it loads
the model.
"""

from typing import Any

import torch
from vllm_bnb_plugin.quantization import linear


class Extension:
    """What `--worker-extension-cls` names. The import does the work."""


def _apply_4bit_weight(_: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    rows, weight = x.reshape(-1, x.size(-1)), layer.weight
    out = rows.new_empty(rows.shape[0], sum(state.shape[0] for state in weight.bnb_quant_state.values()))
    linear.apply_bnb_4bit(rows, weight, weight.bnb_shard_offsets, out)
    out = out.view(*x.shape[:-1], out.size(-1))
    return out if bias is None else out + bias


linear.BitsAndBytesLinearMethod._apply_4bit_weight = _apply_4bit_weight
