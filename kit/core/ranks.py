"""The processes of a launch."""

import zlib
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class Ranks:
    """One process alone. `backends.distributed` has the subclass for several."""

    rank = 0
    world_size = 1

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return value

    def shard(self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.world_size])

    def unshard(self, mine: list[T]) -> list[T]:
        """The results for every rank's shard, in the original order."""
        shards = self.all_gather(mine)
        total = sum(len(shard) for shard in shards)
        return [shards[i % self.world_size][i // self.world_size] for i in range(total)]

    def seed_for(self, *place: object) -> int:
        """Randomness is drawn from the seed and the place in the run, so resuming needs no generator's state."""
        return zlib.crc32(repr((*place, self.rank)).encode())
