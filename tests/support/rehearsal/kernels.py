"""Unsloth's Triton kernels, in Triton's interpreter."""

import dataclasses
import importlib.abc
import importlib.machinery
import inspect
import os
import sys
import types

import torch
from torch.nn.attention import flex_attention

ENVIRONMENT = {
    "TRITON_LIBCUDA_PATH": "none",  # if Triton finds no driver, Unsloth runs `ldconfig` when it is root
    "UNSLOTH_TRITON_FAST_LAUNCH": "0",
    "UNSLOTH_RMSNORM_MULTIROW": "0",  # its self-check is slow in the interpreter, and fails there
    "UNSLOTH_COMPILE_DISABLE": "1",
    "UNSLOTH_DISABLE_VENDORED_FLA": "1",  # its linear-attention kernels tune themselves on a real driver
    "UNSLOTH_DECODE_CUDA_GRAPHS": "0",
}
_NATIVE_NAMES = [f"cdequantize_blockwise_{kind}" for kind in ("fp32", "fp32_nf4", "fp16_nf4", "bf16_nf4")]
_NATIVE_NAMES += ["cgemm_4bit_inference_naive_fp16", "cgemm_4bit_inference_naive_bf16"]


def install_bitsandbytes():
    import bitsandbytes

    # Unsloth refuses 4 bits unless these look native. They raise if called: it dequantises with Triton.
    for name in _NATIVE_NAMES:
        getattr(bitsandbytes.functional.lib, name).restype = None


def install():
    os.environ.update(ENVIRONMENT)
    sys.modules["xformers"] = None  # as if not installed
    flex_attention._validate_device = lambda *_: None  # uncompiled, its backward pass runs anywhere
    teach_triton_bfloat16()
    hurry_the_interpreter()
    if not os.environ.get("REHEARSE_ALL_KERNELS"):  # which takes minutes a step
        sys.meta_path.insert(0, AfterImport("unsloth", skip_slow_kernels))


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function once a module has been imported, whoever imports it."""

    def __init__(self, name, function):
        self.name, self.function = name, function

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_call(module):
            execute(module)
            self.function()

        spec.loader.exec_module = execute_and_call
        return spec


def hurry_the_interpreter():
    """It checks each integer sum for overflow, and searches its modules again at each call of a device function."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builtins = {}

    def patch_builtin(package, builder, scope):
        if package not in builtins:
            builtins[package] = [name for name, member in inspect.getmembers(package) if tl.core.is_builtin(member)]
        for name in builtins[package]:
            if tl.core.is_builtin(member := getattr(package, name)):
                interpreter._patch_attr(package, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtin


def teach_triton_bfloat16():
    """The interpreter keeps bfloat16 as integers, and would add and multiply them as such."""
    import ml_dtypes
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle(value.data.view(ml_dtypes.bfloat16).astype("float32"), tl.float32)

    def cast_impl(self, value, kind):
        if kind.scalar == tl.bfloat16:
            return TensorHandle(widened(value).data.astype(ml_dtypes.bfloat16).view("uint16"), tl.bfloat16)
        return cast(self, widened(value), kind)

    def binary_op(self, left, right, operation):
        result = binary(self, widened(left), widened(right), operation)
        narrows = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return cast_impl(self, result, tl.bfloat16) if narrows else result

    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast_impl, binary_op


def skip_slow_kernels():
    """Plain PyTorch for the kernels that run a program for each token or block, which the interpreter crawls."""
    skip_row_kernels()
    skip_swiglu_kernels()
    skip_4_bit_kernels()


def skip_swiglu_kernels():
    from unsloth.kernels import fast_lora

    def forward(gate, up):
        return torch.nn.functional.silu(gate.float()).to(up.dtype) * up

    def backward(gradient, gate, up):
        wide, sigmoid = gate.float(), gate.float().sigmoid()
        activated = (wide * sigmoid).to(up.dtype)
        to_gate = (gradient * up).float() * sigmoid * (1 + wide * (1 - sigmoid))
        return activated * up, gradient * activated, to_gate.to(up.dtype)

    fast_lora.swiglu_fg_kernel, fast_lora.swiglu_DWf_DW_dfg_kernel = forward, backward


def skip_4_bit_kernels():
    from unsloth.kernels import nf4, utils

    def dequantise(_, packed, scales, scale_code, scale_scales, offset, code, block, scale_block, out, **options):
        if scale_code is not None:
            scales = scale_code[scales.long()] * scale_scales.repeat_interleave(scale_block)[: len(scales)] + offset
        packed = packed.reshape(-1).view(torch.uint8).long()
        values = code[torch.stack([packed >> 4, packed & 15], 1)].view(-1, block) * scales[:, None]
        out.copy_(values.view(out.shape))
        return None if options.get("plan") else out

    def times_one_row(inputs, packed, state, out=None):
        return torch.matmul(inputs, utils.fast_dequantize(packed, state, dtype=inputs.dtype).t(), out=out)

    nf4._launch, utils._fast_gemv_bnb, utils._GEMV_MAX_ROWS = dequantise, times_one_row, 1


def skip_row_kernels():
    from unsloth.kernels import rms_layernorm, rope_embedding

    def norm(x, weight, eps, gemma, *_):
        assert not gemma
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight

    def rope(queries, keys, cos, sin, positions=None):
        batch, _, length, width = queries.shape
        at = torch.arange(length)[None, None] if positions is None else positions.reshape(batch, 1, length).long()
        cos, sin = (table.squeeze()[at][..., : width // 2] for table in (cos, sin))
        halves = (x.chunk(2, -1) for x in (queries, keys))
        return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(queries.dtype) for a, b in halves]

    rms_layernorm.Fast_RMS_Layernorm = types.SimpleNamespace(apply=norm)
    rope_embedding._fast_rope_embedding_eager = rope
