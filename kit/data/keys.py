"""Prompt keys: hashes that tell when two rows have the same prompt, and choose the held-out ones."""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kit.core.episodes import Row
from kit.data.conversations import REPLY, TURNS
from kit.data.mapping.prompts import identity, own_system
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.same_question import question_in

ADDED_COLUMNS = ("prompt", TOOL_SCHEMAS, TURNS, REPLY)  # what the kit puts in a row


class Key(NamedTuple):
    """Hashes of all that a row puts in its prompt."""

    question: bytes
    system: bytes
    """Empty if the row has no system prompt of its own."""

    @classmethod
    def of(cls, row: Row, system: str, with_columns: bool = False, is_literal: bool = False) -> "Key":
        """A row's key. `system` is the recipe's system prompt, which may change without changing the held-out set.

        An environment may make its task from any column, so there the rows that share a prompt can differ.
        With `is_literal`, punctuation and the order of choices count too.
        """
        own = own_system(row["prompt"], system)
        text = identity(row["prompt"]) if is_literal else question_in(row["prompt"], row)
        if with_columns:
            columns = {k: v for k, v in row.items() if v is not None and k not in ADDED_COLUMNS}
            text += json.dumps(columns, sort_keys=True, default=str)
        return cls(hash_of(text), hash_of(own) if own else b"")


class KeySet:
    """A set of prompts. The same turns are two only where each has a system prompt of its own, and those differ."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self._systems: dict[bytes, set[bytes]] = {}
        for key in keys:
            self._systems.setdefault(key.question, set()).add(key.system)

    def __contains__(self, key: Key) -> bool:
        systems = self._systems.get(key.question, ())
        return bool(systems) and (not key.system or key.system in systems or b"" in systems)


def choose(places: Iterable[int], keys: Sequence[Key], ranks: Sequence[bytes], count: int) -> list[int]:
    """Choose the rows of `count` held-out prompts, by the hashes in `ranks`: not by seed, so that runs on the same
    data are scored on the same prompts."""
    order: dict[Key, tuple[int, bytes, int]] = {}
    seen: Counter[bytes] = Counter()
    for position in places:
        if (key := keys[position]) in order:
            order[key] = min(order[key], (order[key][0], ranks[position], position))
        else:  # the same turns under another system prompt wait until all others are taken
            order[key] = (seen[key.question], ranks[position], position)
            seen[key.question] += 1
    return sorted(position for _, _, position in heapq.nsmallest(count, order.values()))


def hash_of(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).digest()
