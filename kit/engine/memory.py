"""Running out of memory, and measuring it."""

import contextlib
import gc
from collections.abc import Iterator

import psutil
import torch

from kit.support.errors import OutOfMemory
from kit.support.hub import causes

_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "No available memory",
    "Free memory on device",
)


def is_exhausted(error: BaseException) -> bool:
    return any(
        isinstance(cause, torch.OutOfMemoryError | MemoryError) or any(sign in str(cause) for sign in _SIGNS)
        for cause in causes(error)
    )


@contextlib.contextmanager
def guarded(activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_exhausted(error) and not isinstance(error, OutOfMemory):
            raise OutOfMemory(f"Ran out of memory while {activity}.") from error
        raise


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def peak_gib(device: torch.device) -> float:
    """The most in use since the last call, as near as can be told.

    On a card this starts from the driver's figure, since torch's counts the KV cache even while vLLM sleeps.
    """
    if device.type != "cuda":
        return psutil.Process().memory_info().rss / 2**30
    free, total = torch.cuda.mem_get_info(device)
    since_freed = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    return min(total - free + since_freed, total) / 2**30
