"""This process's device, and its ranks under accelerate or torchrun."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kit.core.ranks import Ranks
from kit.support.env_vars import local_rank, world_size

T = TypeVar("T")


class TorchRanks(Ranks):
    """Ranks on torch.distributed. With one process, each collective does nothing."""

    def __init__(self, device: torch.device, rank: int, world_size: int) -> None:
        self.device, self.rank, self.world_size = device, rank, world_size

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.data, 0)

    def all_reduce(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.world_size > 1:
            for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()


def join(*, on_gpu: bool) -> TorchRanks:
    device = torch.device("cuda", local_rank()) if on_gpu else torch.device("cpu")
    if world_size() == 1:
        return TorchRanks(device, 0, 1)
    from accelerate import PartialState

    PartialState(cpu=not on_gpu)  # it starts the process group
    return TorchRanks(device, dist.get_rank(), dist.get_world_size())
