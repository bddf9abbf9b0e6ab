"""What the samplers that compute in this process share."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from kit.backends import memory
from kit.backends.policy import Policy
from kit.backends.sampling.batching import BatchingSampler


class DeviceSampler(BatchingSampler):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        device, self._opener = self._policy.ranks.device, threading.current_thread()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        with super().session():
            yield

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        if self._stream is not None and threading.current_thread() is not self._opener:
            torch.cuda.set_stream(self._stream)  # each thread has its own device and stream
        with memory.guarded("sampling"):
            yield
