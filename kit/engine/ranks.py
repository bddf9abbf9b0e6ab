"""Several processes, under accelerate or torchrun. With one, each function here does nothing."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_device = torch.device("cpu")


def join(*, on_cpu: bool) -> None:
    global _device
    if not on_cpu and torch.cuda.is_available():
        _device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from accelerate import PartialState

        PartialState(cpu=on_cpu)


def device() -> torch.device:
    return _device


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def share(items: Sequence[T]) -> list[T]:
    return list(items[index() :: count()])


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def unshare(mine: list[T]) -> list[T]:
    """The results of everyone's `share`, in the original order."""
    shares = gather(mine)
    return [shares[i % len(shares)][i // len(shares)] for i in range(sum(map(len, shares)))]


def from_first(value: T) -> T:
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def copy_from_first(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors if count() > 1 else []:
        dist.broadcast(tensor.data, 0)


def add_up(tensors: Sequence[torch.Tensor]) -> None:
    if count() > 1:
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            pending.wait()
