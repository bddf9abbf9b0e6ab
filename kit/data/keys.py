"""When two rows have the same prompt, and which prompts are held out."""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kit.core.episodes import Row
from kit.data.conversations import REPLY, TURNS
from kit.data.prompts import identity, own_system
from kit.data.tool_schemas import TOOL_SCHEMAS

_NOT_OF_THE_TASK = ("prompt", TOOL_SCHEMAS, TURNS, REPLY)


class Key(NamedTuple):
    """Hashes of all that a row puts in its prompt."""

    turns: bytes
    system: bytes
    """Empty if the row has no system prompt of its own."""

    @classmethod
    def of(cls, row: Row, system: str, edition: int, with_columns: bool = False) -> "Key":
        """`system` is the recipe's system prompt, which may change without changing the held-out set.

        An environment may make its task from any column, so there the rows that share a prompt can differ.
        """
        own, said = own_system(row["prompt"], system) if edition > 1 else "", identity(row["prompt"])
        if with_columns:
            columns = {k: v for k, v in row.items() if v is not None and k not in _NOT_OF_THE_TASK}
            said += json.dumps(columns, sort_keys=True, default=str)
        return cls(_hash(said), _hash(own) if own else b"")


class KeySet:
    """The same turns are two prompts only where each has a system prompt of its own, and those differ."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self._systems: dict[bytes, set[bytes]] = {}
        for key in keys:
            self._systems.setdefault(key.turns, set()).add(key.system)

    def __contains__(self, key: Key) -> bool:
        systems = self._systems.get(key.turns, ())
        return bool(systems) and (not key.system or key.system in systems or b"" in systems)


def choose(keys: Sequence[Key], offset: int, count: int) -> list[int]:
    """Positions, by hash and not by seed, so that runs on the same data are scored on the same prompts."""
    order: dict[Key, tuple[int, bytes, int]] = {}
    seen: Counter[bytes] = Counter()
    for position, key in enumerate(keys, offset):
        if key not in order:  # the same turns under another system prompt wait until all others are taken
            order[key] = (seen[key.turns], key.turns, position)
            seen[key.turns] += 1
    return sorted(position for _, _, position in heapq.nsmallest(count, order.values()))


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()
