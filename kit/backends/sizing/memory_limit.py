"""Holding this process to less memory than its device has. There is no undoing it, so it is for a worker."""

import resource
import threading
import time

import psutil
import torch

from kit.core.budget import GIB
from kit.support.errors import OutOfMemory

_POLL_SECONDS = 0.005


class GpuLimit:
    """Takes the surplus itself. torch's own limit would not bind vLLM, which sizes itself by what is free."""

    def __init__(self, limit: float) -> None:
        free, total = torch.cuda.mem_get_info()
        self._ballast = torch.empty(max(int(total - limit), 0), dtype=torch.uint8, device="cuda")
        self._taken = free - torch.cuda.mem_get_info()[0]

    def after_loading(self) -> None:
        """A GPU's limit has held from the start."""

    def peak_gib(self, noted_gib: float) -> float:
        """`noted_gib` is what a PeakMeter saw."""
        return noted_gib - self._taken / GIB


class CpuLimit:
    """Has the kernel refuse allocations past the limit, and watches for the peak between a PeakMeter's moments."""

    def __init__(self, limit: float) -> None:
        self._process, self._limit = psutil.Process(), limit
        self._peak = self._process.memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()

    def after_loading(self) -> None:
        """Set the limit only now: libraries reserve far more than they use as they start, and that counts."""
        now = self._process.memory_info()
        if (peak := max(self._peak, now.rss)) >= self._limit:
            raise OutOfMemory(f"The libraries and the model alone take {peak / GIB:.1f} GiB.")
        allowed, hard = int(now.data + self._limit - now.rss), resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (allowed if hard < 0 else min(allowed, hard), hard))

    def peak_gib(self, noted_gib: float) -> float:
        return max(noted_gib, self._peak / GIB)

    def _watch(self) -> None:
        while True:
            self._peak = max(self._peak, self._process.memory_info().rss)
            time.sleep(_POLL_SECONDS)
