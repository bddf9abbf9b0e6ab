"""An environment's held-out tasks. A task is what an episode opens with: its row's prompt and `reset`'s text."""

import contextlib
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kit.core.episodes import Observation, Row
from kit.data.keys import Key, KeySet
from kit.data.mapping.prompts import observed

SHARE = 5  # a fifth is held out
_MARGIN = 32  # tasks beyond those that are wanted, which show that there are plenty
_PATIENCE = 64  # episodes in a row that open on nothing new, after which the tasks are taken to be all known
_MOST_FAILURES = 4  # in a row; each may take a whole time-out
_REOPENED = 8


class Reset(NamedTuple):
    """The result of an environment's `reset`."""

    observation: Observation = ""
    state: str = ""
    """A digest of what the instance then held, shown or not."""


Resetter = Callable[[Row], Reset | None]
"""Resets an environment on a seeded row, and closes it. None if that failed."""


class Start(NamedTuple):
    """An episode's start: its row's place among those read, its seed, and the task that it opens on."""

    place: int
    seed: int
    reset: Reset
    task: Key


def state_of(environment: object) -> str:
    """A digest of an environment's attributes, as far as they are plain data or objects that hold some."""
    digest = hashlib.sha256()
    for value in getattr(environment, "__dict__", {}).values():
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            digest.update(json.dumps(value, default=_contents).encode())
    return digest.hexdigest()


def _contents(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set) else getattr(value, "__dict__", None)


def opened(row: Row, reset: Reset) -> Row:
    """The row with the prompt that the model first sees."""
    return row | {"prompt": observed(row["prompt"], reset.observation)}


class Survey:
    """A count of the tasks that episodes open on. `starts` is read no further than it takes to tell how many."""

    def __init__(self, starts: Iterable[Start | None], wanted: int) -> None:
        self.starts: list[Start] = []
        self.counts: Counter[Key] = Counter()
        self.failures, self.has_plenty = 0, False
        stale = failing = 0
        for start in itertools.islice(starts, 8 * max(wanted, _MARGIN)):
            if start is None:
                self.failures += 1
                if (failing := failing + 1) == _MOST_FAILURES:
                    break
                continue
            failing, stale = 0, stale + 1 if start.task in self.counts else 0
            self.starts.append(start)
            self.counts[start.task] += 1
            found = len(self.counts)
            seldom_repeats = (len(self.starts) - found) * _MARGIN <= found
            self.has_plenty = found >= wanted + _MARGIN and (seldom_repeats or found >= SHARE * wanted)
            if self.has_plenty or stale >= max(_PATIENCE, wanted):
                break

    def is_reproducible(self, start_again: Callable[[int, int], Start | None]) -> bool:
        pairs = ((start, start_again(start.place, start.seed)) for start in self.starts[:_REOPENED])
        return all(again is None or again.task == start.task for start, again in pairs)

    def tasks(self) -> list[Start]:
        """The first start of each task. One that most episodes open on comes last, to be left for training."""
        firsts: dict[Key, Start] = {}
        for start in self.starts:
            firsts.setdefault(start.task, start)
        return sorted(firsts.values(), key=lambda start: 2 * self.counts[start.task] > len(self.starts))

    def others(self, held_out: KeySet) -> list[Start]:
        return [start for start in self.starts if start.task not in held_out]


def is_one_game(starts: Iterable[Start]) -> bool:
    """Whether the episodes all open alike, or in a few ways that hide many states, such as who moves first."""
    states = {(start.task, start.reset.state) for start in starts}
    openings = len({task for task, _ in states})
    return openings < 2 or openings < SHARE <= len(states)
