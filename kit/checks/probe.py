"""Scoring invented replies for the check, each at most once, and saying so when that is slow."""

import re
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from kit.core.episodes import Row
from kit.recipe import Bundle
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import Batch
from kit.rewards.scoring import Scored, Scorer, total
from kit.support.errors import UsageError

_SLOW_SECONDS = 0.05  # for each reply
_QUIET_SECONDS = 3


class Tried(NamedTuple):
    text: str
    scored: Scored


class Probe:
    def __init__(self, bundle: Bundle, chat: ChatFormat, timeout: float) -> None:
        self.failures: dict[str, list[tuple[str, str]]] = {}
        """For each reward, the replies that it failed on, and why."""
        self._bundle, self._chat, self._scorer = bundle, chat, Scorer(bundle, timeout)
        self._known: dict[tuple[str, str], Tried] = {}
        self._seconds_each = 0.0
        self._reported_at = time.monotonic()

    @property
    def count(self) -> int:
        return len(self._known)

    @property
    def is_slow(self) -> bool:
        """Whether scoring is slow, by the latest call: the first may have had a worker to start."""
        return self._seconds_each > _SLOW_SECONDS

    def score(self, row: Row, texts: Sequence[str]) -> list[Tried]:
        key = repr(row)
        if new := [text for text in dict.fromkeys(texts) if (key, text) not in self._known]:
            started = time.monotonic()
            results = self._scorer(Batch.of([row] * len(new), new, list(map(self._chat.rough_ids, new))))
            self._seconds_each = (time.monotonic() - started) / len(new)
            for text, scored in zip(new, results, strict=True):
                self._known[key, text] = Tried(text, scored)
                for name, reason in scored.failures.items():
                    self.failures.setdefault(name, []).append((text, reason))
            if time.monotonic() - self._reported_at > _QUIET_SECONDS:
                print(f"Checking slow rewards: {self.count} replies scored...", file=sys.stderr, flush=True)
                self._reported_at = time.monotonic()
        return [self._known[key, text] for text in texts]

    def is_repeatable(self, row: Row, tried: Tried, name: str | None) -> bool:
        """Whether a reply earns the same again. One that is timed, or plays a random game, does not."""
        (scored,) = self._scorer(Batch.of([row], [tried.text], [self._chat.rough_ids(tried.text)]))
        return self.value(Tried(tried.text, scored), name) == self.value(tried, name)

    def value(self, tried: Tried, name: str | None) -> float:
        """A reward's score, or the total if `name` is None."""
        return total(self._bundle, tried.scored.scores) if name is None else tried.scored.scores[name] or 0.0

    def top(self, tried: Sequence[Tried], name: str | None) -> Tried:
        return max(tried, key=lambda each: self.value(each, name))

    def best(self, by_row: Sequence[Sequence[Tried]], name: str | None) -> float:
        """The mean over the rows of the best that any of a row's replies earns."""
        return sum(self.value(self.top(tried, name), name) for tried in by_row) / len(by_row)

    def always_fails(self, name: str) -> str | None:
        """A reward's failure reason, if it was the same for every reply: then the replies are not the cause."""
        reasons = [reason for _, reason in self.failures.get(name, [])]
        return reasons[0] if len(reasons) == self.count and len(set(reasons)) == 1 else None

    def require_columns(self, row: Row) -> None:
        for name in self.failures:
            missing = re.fullmatch(r"KeyError: '(\w+)'", self.always_fails(name) or "")
            if missing and missing[1] not in row:
                columns = ", ".join(sorted(set(row) - {"prompt"})) or "none"
                raise UsageError(
                    f"The reward {name} looks up {missing[1]!r} and fails. "
                    f"If that is a column, the data has: {columns}."
                )
