"""Running out of memory, and measuring it."""

import contextlib
import gc
from collections.abc import Iterator

import psutil
import torch

from kit.support.errors import OutOfMemory, causes

_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "Cannot allocate memory",
    "std::bad_alloc",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "No available memory",
    "Free memory on device",
)
_ONEDNN = "could not create a primitive"  # for its scratch space. An operation that it lacks has a longer message


def _is_exhausted(error: BaseException) -> bool:
    for cause in causes(error):
        if isinstance(cause, torch.OutOfMemoryError | MemoryError) or str(cause) == _ONEDNN:
            return True
        if any(sign in str(cause) for sign in _SIGNS):
            return True
    return False


@contextlib.contextmanager
def guarded(activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_exhausted(error) and not isinstance(error, OutOfMemory):
            raise OutOfMemory(f"Ran out of memory while {activity}.") from error
        raise


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class PeakMeter:
    """The most memory in use, as near as can be told from the moments at which it is noted."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peak = 0.0

    def note(self) -> None:
        if self._device.type == "cuda":
            # The driver's figure, since torch's counts the KV cache even while vLLM sleeps.
            free, total = torch.cuda.mem_get_info(self._device)
            since_freed = torch.cuda.max_memory_reserved(self._device) - torch.cuda.memory_reserved(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            used = min(total - free + since_freed, total)
        else:
            used = psutil.Process().memory_info().rss
        self._peak = max(self._peak, used / 2**30)

    def take_gib(self) -> float:
        """The peak since the last call."""
        self.note()
        peak, self._peak = self._peak, 0.0
        return peak
