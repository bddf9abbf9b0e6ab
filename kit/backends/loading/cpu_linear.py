"""Frozen float32 layers through oneDNN, with their adapters added in place.

torch sends them to MKL, which leaves half of an AMD processor unused, and repacks the weight at every call.
oneDNN ships inside torch. Where it is missing, layers stay as they are.
"""

import functools
import platform
from typing import Any

import torch
from peft.tuners import lora


def suits(weight: torch.Tensor) -> bool:
    return (
        _is_available() and weight.device.type == "cpu" and weight.dtype == torch.float32 and not weight.requires_grad
    )


def speed_up(model: torch.nn.Module) -> None:
    for layer in model.modules():
        base = layer.base_layer if type(layer) is lora.Linear else layer
        if type(base) is torch.nn.Linear and suits(base.weight):
            layer.forward = functools.partial(_through, layer)


class FixedLinear(torch.nn.Module):
    """A layer for sampling alone, whose weight is packed once for so many rows."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, rows: int) -> None:
        super().__init__()
        self.weight = weight.new_empty(0)  # T5 asks its layers for their weight's type
        self._bias = bias
        self._is_packed = suits(weight)
        self._matrix = torch.ops.mkldnn._reorder_linear_weight(weight, rows) if self._is_packed else weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (_multiply if self._is_packed else torch.nn.functional.linear)(inputs, self._matrix, self._bias)


class _FrozenLinear(torch.autograd.Function):
    """x W' + b, plus scale * x A' B' where there is an adapter. PEFT's version makes three more tensors of
    the output's size, which costs a fifth of an update and leaves the heap in pieces."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, base: Any, down: Any, up: Any, scale: float) -> torch.Tensor:
        context.weight, context.scale = base.weight, scale
        outputs = _multiply(inputs, base.weight, base.bias)
        if down is not None:
            flat = inputs.reshape(-1, inputs.shape[-1])
            narrow = flat @ down.T
            context.save_for_backward(flat, narrow, down, up)
            outputs.view(len(flat), -1).addmm_(narrow, up.T, alpha=scale)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        to_inputs = _multiply(gradient, context.weight.T) if context.needs_input_grad[0] else None
        if not (saved := context.saved_tensors):
            return to_inputs, None, None, None, None
        flat, narrow, down, up = saved
        gradient = gradient.reshape(len(flat), -1)
        to_narrow = gradient @ up * context.scale
        if to_inputs is not None:
            to_inputs.view(len(flat), -1).addmm_(to_narrow, down)
        return to_inputs, None, to_narrow.T @ flat, gradient.T @ narrow * context.scale, None


def _through(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, lora.Linear) and not layer.disable_adapters:
        adapter = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
        return _FrozenLinear.apply(inputs, layer.base_layer, *adapter)
    return _FrozenLinear.apply(inputs, getattr(layer, "base_layer", layer), None, None, 0.0)


def _multiply(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


@functools.cache
def _is_available() -> bool:
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    return platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available() and has_operators
