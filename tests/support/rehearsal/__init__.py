"""The GPU path on a CPU: Unsloth's real loader and kernels, and vLLM's real engine, on a pretend GPU.

`install` replaces the driver and what is compiled for it, and nothing that the kit does. The kit still finds the
GPU, sets the environment and imports Unsloth itself. docs/gpu.md says what this covers.
"""

import functools
import importlib.util
import os
from pathlib import Path


def install(name):
    """`name` is one of `kit plan --gpu`'s. Call this before anything imports torch."""
    from kit.commands import gpu_check, plan_measure
    from kit.execution.worker import Worker
    from kit.support.gpu import named_gpu

    gpu = named_gpu(name)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")

    from tests.support.rehearsal import driver, kernels, nvml

    # These two must settle on their CPU back ends before there is a GPU.
    if importlib.util.find_spec("vllm"):
        from tests.support.rehearsal import vllm_on_cpu

        vllm_on_cpu.install()
    kernels.install_bitsandbytes()

    nvml.install([gpu])
    driver.install(gpu)
    kernels.install()
    # The GPU check's trials and the plan's measured step run in workers, which need the GPU too.
    gpu_check.Worker = plan_measure.Worker = functools.partial(Worker, prepare=functools.partial(install, name))


def install_for_serving(name):
    """`kit serve` only looks at the GPU, and then becomes vLLM's command, which installs the rest."""
    from kit.commands import serve
    from kit.support.gpu import named_gpu
    from tests.support.rehearsal import nvml

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["REHEARSED_GPU"] = name
    root = str(Path(__file__).parents[3])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    nvml.install([named_gpu(name)])
    serve.VLLM_COMMAND = "tests.support.rehearsal.vllm_command"
