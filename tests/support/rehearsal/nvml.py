"""The driver's management library, which is how the kit finds a GPU. It needs no torch."""

from types import SimpleNamespace

import pynvml

_KEPT_BY_THE_DRIVER = 0.029


def install(gpus, driver="580.82", assign=setattr):
    """`assign` may be pytest's `monkeypatch.setattr`. A GPU's UUID is "GPU-" and its index."""

    def memory(index):
        return SimpleNamespace(total=gpus[index].memory_gib / (1 - _KEPT_BY_THE_DRIVER) * 2**30)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}",
        "nvmlDeviceGetName": lambda index: gpus[index].name,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetCudaComputeCapability": lambda index: capability_of(gpus[index]),
    }
    for name, answer in answers.items():
        assign(pynvml, name, answer)


def capability_of(gpu):
    major, minor = str(gpu.capability).split(".")
    return int(major), int(minor)
