"""vLLM's real engine, from the official CUDA wheel, on a CPU.

The wheel holds the Python side of vLLM's own CPU platform, but not its compiled kernels. `install()` selects that
platform and supplies the kernels in plain PyTorch. Call it before anything imports vLLM or Triton.
"""

import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine core stays in this process, as under Unsloth
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
KV_CACHE_BYTES = 64 * 2**20


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [block, head, place in the block, width]."""
    block, place = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[block, :, place], value_cache[block, :, place] = key[: len(slots)], value[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    """Causal attention over the paged cache, one request at a time."""
    assert options["causal"] and not options["softcap"] and options["alibi_slopes"] is options["s_aux"] is None
    size, window, starts = key_cache.shape[2], options["sliding_window"], query_start_loc.tolist()
    for first, last, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        past = torch.arange(length)
        keys, values = (cache[blocks[past // size].long(), :, past % size] for cache in (key_cache, value_cache))
        distance = past[length - (last - first) :, None] - past
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        heads = (part.transpose(0, 1).float() for part in (query[first:last], keys, values))
        result = torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        output[first:last] = result.transpose(0, 1)


def install():
    os.environ.update(ENVIRONMENT)
    extension = "vllm._C_stable_libtorch"  # it needs the driver, and without it Unsloth blocks all of vLLM
    sys.modules[extension] = types.ModuleType(extension)
    sys.modules[extension].__spec__ = importlib.machinery.ModuleSpec(extension, None)
    sys.modules["vllm.cumem_allocator"] = None  # as if not installed
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # vLLM keeps Triton without a driver only if no GPU is visible. With Triton it takes the V2 model runner,
    # as on a GPU, and that runner's sampling kernels run in the interpreter.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        import vllm.triton_utils  # noqa: F401

    from vllm import _custom_ops
    from vllm.config import CompilationMode
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import utils
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.cpu_worker import CPUWorker

    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = write_cache
    _custom_ops.cpu_attention_with_kv_cache = attend
    CustomOp.enabled = classmethod(lambda cls: False)  # RMSNorm, RoPE and SiLU take their `forward_native`
    utils.check_cpu_sgl_kernel = lambda *_: False  # on a processor with AMX, it would ask for a compiled matmul

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel, and vLLM has one in PyTorch

    configure = CpuPlatform.check_and_update_config

    def small_and_eager(cls, config):
        config.compilation_config.mode = CompilationMode.NONE
        config.cache_config.kv_cache_memory_bytes = KV_CACHE_BYTES
        config.cache_config.block_size, config.cache_config.user_specified_block_size = 32, True
        preload = os.environ.get("LD_PRELOAD", "")
        configure(config)
        os.environ["LD_PRELOAD"] = preload  # or every child process would inherit vLLM's

    CpuPlatform.check_and_update_config = classmethod(small_and_eager)

    def sleep(worker, level=1):
        """As with Unsloth's standby, the weights stay and the KV cache is lost: a stale read gives NaN."""
        for cache in worker.model_runner.kv_caches:
            cache.fill_(torch.nan)

    CpuPlatform.is_sleep_mode_available = lambda self: True
    CPUWorker.sleep, CPUWorker.wake_up = sleep, lambda worker, tags=None: None
