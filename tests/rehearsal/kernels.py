"""Unsloth's Triton kernels, in Triton's interpreter."""

import importlib.abc
import importlib.machinery
import os
import sys
import types

import torch

ENVIRONMENT = {
    "TRITON_LIBCUDA_PATH": "none",  # if Triton finds no driver, Unsloth runs `ldconfig` when it is root
    "UNSLOTH_TRITON_FAST_LAUNCH": "0",
    "UNSLOTH_RMSNORM_MULTIROW": "0",  # its self-check is slow in the interpreter, and fails there
    "UNSLOTH_COMPILE_DISABLE": "1",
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
    teach_triton_bfloat16()
    if not os.environ.get("REHEARSE_ALL_KERNELS"):  # which takes up to a minute a step
        sys.meta_path.insert(0, AfterImport("unsloth", skip_row_kernels))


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


def skip_row_kernels():
    """RMSNorm and RoPE in plain PyTorch. Their kernels run a program for each token, which the interpreter crawls."""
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
