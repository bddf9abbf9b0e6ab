"""What torch sees of a pretend GPU, whose memory is the CPU's."""

import functools
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.overrides import TorchFunctionMode

from kit.execution import scheduler
from tests.support.rehearsal.nvml import capability_of

OFFLOADING = "unsloth_zoo.gradient_checkpointing"


def install(gpu):
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the mode below holds for this thread only
    pretend_driver(gpu)
    pretend_streams()
    redirect_autocast()
    GpuIsCpu().__enter__()
    scheduler.ThreadPoolExecutor = functools.partial(ThreadPoolExecutor, initializer=GpuIsCpu().__enter__)
    torch.autograd._engine_run_backward = _in_mode(torch.autograd._engine_run_backward)


def on_cpu(device):
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "cpu" if is_gpu else device


class GpuIsCpu(TorchFunctionMode):
    """Whatever is made on the GPU, or sent to it, lands on the CPU."""

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device and args and type(args[0]) is int:
            return torch.device("cuda", args[0])
        if function == torch.Tensor.device.__get__ and sys._getframe(1).f_globals["__name__"] == OFFLOADING:
            return torch.device("cpu", 0)  # it keeps buffers by the device's index
        if function is torch.Tensor.to:
            args = (args[0], *map(on_cpu, args[1:2]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


def pretend_driver(gpu):
    """What torch.cuda says of the GPU."""
    total, capability = int(gpu.memory_gib * 2**30), capability_of(gpu)
    properties = types.SimpleNamespace(
        name=gpu.name, total_memory=total, major=capability[0], minor=capability[1], multi_processor_count=40
    )
    zero = "current_device memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    nothing = "_lazy_init init synchronize empty_cache set_device reset_peak_memory_stats manual_seed manual_seed_all"
    answers = dict.fromkeys(zero.split(), 0) | dict.fromkeys(nothing.split())
    answers |= {
        "is_available": True,
        "device_count": 1,
        "is_current_stream_capturing": False,
        "is_bf16_supported": gpu.has_bfloat16,
        "get_device_name": gpu.name,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "mem_get_info": (total - 400 * 2**20, total),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer)
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.cuda._get_device_index = lambda *_, **__: 0
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: 0


class _Instant:
    """A stream or an event. Work on a CPU is done as soon as it is asked for."""

    cuda_stream = 0
    device = torch.device("cpu")

    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def query(self, *_, **__):
        return True

    record = wait = synchronize = wait_stream = wait_event = record_event = query


def pretend_streams():
    torch.cuda.Event = torch.cuda.Stream = _Instant
    torch.cuda.current_stream = torch.cuda.default_stream = torch.cuda.stream = torch.cuda.set_stream = _Instant


def redirect_autocast():
    """The GPU's autocast becomes the CPU's."""

    def redirected(function, position):
        @functools.wraps(function)
        def call(*args, **kwargs):
            if len(args) > position:
                return function(*args[:position], on_cpu(args[position]), *args[position + 1 :], **kwargs)
            return function(*args, on_cpu(kwargs.pop("device_type", "cuda")), **kwargs)

        return call

    torch.autocast.__init__ = redirected(torch.autocast.__init__, 1)
    torch.is_autocast_enabled = redirected(torch.is_autocast_enabled, 0)
    torch.get_autocast_dtype = redirected(torch.get_autocast_dtype, 0)


def _in_mode(function):
    """torch lifts a mode while it handles `backward()`, but Unsloth's backward functions name the GPU too."""

    def call(*args, **kwargs):
        with GpuIsCpu():
            return function(*args, **kwargs)

    return call
