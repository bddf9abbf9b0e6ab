"""ZeRO stage 1: each rank keeps the optimiser's state for its share of the parameters, and steps those alone."""

import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_map_only

_WAIT_FOR_RANKS = datetime.timedelta(seconds=20)

State = dict[str, Any]
"""As an unsharded optimiser's `state_dict` gives it, so that any number of ranks can resume a checkpoint."""


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """PyTorch's, with another way in and out for the state.

    Its `consolidate_state_dict` sends whole shards through GPUs that have no room for them, and waits on a rank
    that has failed. Its `load_state_dict` keeps a shard twice, and cannot read an 8-bit optimiser's.
    """

    def __init__(self, groups: list[dict[str, Any]], optimizer_class: Any, **options: Any) -> None:
        super().__init__(groups, optimizer_class, **options)
        # Through RAM, and apart from training's collectives, in one of which a rank may be stuck.
        self._side = dist.new_group(backend="gloo")
        self._index = {parameter: i for i, parameter in enumerate(_parameters(self))}
        self._mine = [self._index[parameter] for parameter in _parameters(self.optim)]
        shards: list[Any] = [None] * self.world_size
        dist.all_gather_object(shards, self._mine, self._side)
        self._owners = sorted((i, rank) for rank, shard in enumerate(shards) for i in shard)

    def gather(self) -> State | None:
        """The whole state, on rank 0. If a rank does not come, the others raise and do not hang."""
        dist.monitored_barrier(self._side, _WAIT_FOR_RANKS)
        mine = {self._mine[position]: value for position, value in self.optim.state_dict()["state"].items()}
        state = {}
        for i, owner in self._owners:
            value = tree_map_only(torch.Tensor, torch.Tensor.cpu, mine.get(i))
            if value := self._send(value, source=owner, target=0):
                state[i] = value
        return {"state": state, "param_groups": self._numbered(self.param_groups)} if self.rank == 0 else None

    def scatter(self, whole: State | None) -> None:
        """Give each rank its share of rank 0's `whole`."""
        box = [whole and whole["param_groups"]]
        dist.broadcast_object_list(box, 0, self._side)
        saved_groups: Any = box[0]
        mine = {}
        for i, owner in self._owners:
            if value := self._send(whole and whole["state"].get(i), source=0, target=owner):
                mine[i] = value
        pairs = zip(saved_groups, self._numbered(self.optim.param_groups), strict=True)
        groups = [saved | {"params": own["params"]} for saved, own in pairs]
        self.optim.load_state_dict({"state": mine, "param_groups": groups})
        self._sync_param_groups(self.optim.param_groups, self.param_groups)

    def _numbered(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [group | {"params": [self._index[parameter] for parameter in group["params"]]} for group in groups]

    def _send(self, value: Any, source: int, target: int) -> Any:
        """The source's value on the target, and None on every other rank."""
        box = [value]
        if self.rank == source != target:
            dist.send_object_list(box, target, self._side)
        elif self.rank == target != source:
            dist.recv_object_list(box, source, self._side)
        return box[0] if self.rank == target else None


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
