"""The NVIDIA GPU, found without importing torch."""

import os
from dataclasses import dataclass
from pathlib import Path

import pynvml

from kit.support.env_vars import local_rank
from kit.support.errors import KitError, UsageError

USE_CPU = "To train without it, add: --set model.device=cpu"
_DRIVER_SHARE = 0.029  # the driver keeps some memory: a T4's 15.0 GiB is 14.56 to torch


@dataclass(frozen=True)
class GPU:
    name: str
    memory_gib: float
    capability: float = 8.0
    driver: str | None = None
    """None for a GPU that is only planned for."""

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 8

    @property
    def is_supported(self) -> bool:
        return self.capability >= 7.5  # the CUDA 13 wheels hold no code for older GPUs

    @property
    def is_here(self) -> bool:
        return self.driver is not None


GPUS = {
    "t4": GPU("T4", 14.56, 7.5),
    "l4": GPU("L4", 22.03, 8.9),
    "3090": GPU("RTX 3090", 23.56, 8.6),
    "4090": GPU("RTX 4090", 23.52, 8.9),
    "5090": GPU("RTX 5090", 31.34, 12.0),
    "a100-40": GPU("A100 40 GB", 39.49, 8.0),
    "a100-80": GPU("A100 80 GB", 79.15, 8.0),
    "h100": GPU("H100", 79.1, 9.0),
}


def named_gpu(name: str) -> GPU:
    if name.lower() not in GPUS:
        raise UsageError(f"There is no GPU {name!r}. Choose from {', '.join(GPUS)}, or give --vram.")
    return GPUS[name.lower()]


def find_gpu() -> GPU | None:
    """The GPU that this process would train on. One that is there but does not answer is an error."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return None
    try:
        pynvml.nvmlInit()
        try:
            return _ask_the_driver(visible)
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        if _is_on_the_bus():
            raise KitError(f"There is an NVIDIA GPU but no driver. Install the driver and reboot. {USE_CPU}") from None
        return None
    except pynvml.NVMLError as error:
        raise KitError(
            f"The NVIDIA GPU cannot be used: its driver says {str(error)!r}. A reboot often fixes that. {USE_CPU}"
        ) from None


def _ask_the_driver(visible: str | None) -> GPU | None:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    if not handles:
        return None
    names = [name.strip() for name in visible.split(",")] if visible else [str(i) for i in range(len(handles))]
    name = names[local_rank()] if local_rank() < len(names) else None
    if name is None or (name.isdigit() and int(name) >= len(handles)):
        raise KitError(
            f"Process {local_rank()} has no GPU: this machine has {len(handles)}, and CUDA_VISIBLE_DEVICES is "
            f"{visible or 'not set'}. Start one process for each visible GPU. {USE_CPU}"
        )
    if name.isdigit():
        handle = handles[int(name)]
    else:  # the start of a UUID. A MIG slice has one of its own, and is taken for its whole GPU.
        handle = next((each for each in handles if pynvml.nvmlDeviceGetUUID(each).startswith(name)), handles[0])
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return GPU(
        name=pynvml.nvmlDeviceGetName(handle),
        memory_gib=pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30 * (1 - _DRIVER_SHARE),
        capability=float(f"{major}.{minor}"),
        driver=pynvml.nvmlSystemGetDriverVersion(),
    )


def _is_on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
