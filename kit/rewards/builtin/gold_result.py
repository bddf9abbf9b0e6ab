"""A gold query's result, and which other results are as right."""

import functools
import itertools
import re
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

MOST_ROWS = 1_000_000
Record = tuple[Any, ...]
Tie = tuple[int, Counter[Record]]
"""A run of places in a result: how many, and the rows that may fill them in any order."""

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/|[\w$]+|[();]""", re.DOTALL)
_COUNTS = re.compile(r"\b(?:count|sum|total)\s*\(", re.IGNORECASE)
_PLACES = "WITH RECURSIVE places(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM places) SELECT i FROM places "


class GoldResult:
    def __init__(self, connection: sqlite3.Connection, query: str, timeout: float) -> None:
        self._connection, self._query, self._timeout = connection, query, timeout
        cursor = self._run(query)
        self._width = len(cursor.description or ())
        self._rows = list(_rounded(cursor.fetchmany(MOST_ROWS + 1)))
        if len(self._rows) > MOST_ROWS:
            raise ValueError(f"it gives over {MOST_ROWS:,} rows")
        self._counts, self._clauses = Counter(self._rows), _outer_tokens(query)

    @property
    def is_empty(self) -> bool:
        """Whether the gold finds no row, or only NULL or a count of 0: most wrong queries would find the same."""
        blanks = (None, 0) if _COUNTS.search(self._query) else (None,)
        return len(self._rows) < 2 and all(cell in blanks for row in self._rows for cell in row)

    def is_given_by(self, query: str) -> bool:
        """Whether a query gives these rows. It stops at the first wrong one, so that a huge result is never held."""
        try:
            cursor = self._run(query)
            if len(cursor.description or ()) != self._width:
                return False
            found = _rounded(cursor)
            if "order" not in self._clauses:
                return _fills(found, [(len(self._rows), self._counts)])
            for place, (row, wanted) in enumerate(itertools.zip_longest(found, self._rows)):
                if row != wanted:
                    may_tie = row and wanted and (row in self._counts or "limit" in self._clauses)
                    return bool(may_tie) and _fills(itertools.chain(self._rows[:place], [row], found), self._ties)
            return True
        except (sqlite3.Error, ValueError, MemoryError, OverflowError):
            return False

    @functools.cached_property
    def _ties(self) -> list[Tie]:
        """The runs of rows that tie under ORDER BY, with those that LIMIT or OFFSET cut from a run.

        The gold is run twice more, with its ties broken in opposite ways. A run ends where both have given the same.
        """
        end = self._clauses.get(";", len(self._query))
        limit = self._clauses.get("limit", end)
        columns = range(1, self._width + 1)
        try:
            (first,) = self._run(_PLACES + self._query[limit:end]).fetchone()
            up, down = (
                _rounded(self._run(self._query[:limit] + "".join(f"\n, {n} COLLATE BINARY {way}" for n in columns)))
                for way in ("ASC", "DESC")
            )
            ties, start, stop = [], 0, first + len(self._rows)
            run, owed = Counter[Record](), Counter[Record]()
            for place, (row, other) in enumerate(itertools.islice(zip(up, down, strict=True), MOST_ROWS), 1):
                run[row] += 1
                for each, change in ((row, 1), (other, -1)):
                    owed[each] += change
                    if not owed[each]:
                        del owed[each]
                if not owed:
                    ties.append((max(min(place, stop) - max(start, first), 0), run))
                    start, run = place, Counter()
                    if place >= stop:
                        return ties
        except (sqlite3.Error, ValueError):
            pass
        return [(1, Counter([row])) for row in self._rows]  # too slow without its LIMIT: the gold's own order counts

    def _run(self, query: str) -> sqlite3.Cursor:
        stop_after(self._connection, self._timeout)
        return self._connection.execute(query)


def stop_after(connection: sqlite3.Connection, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 200)


def _fills(found: Iterator[Record], ties: Iterable[Tie]) -> bool:
    for size, allowed in ties:
        left = dict(allowed)
        for _ in range(size):
            if not left.get(row := next(found, ())):
                return False
            left[row] -= 1
    return next(found, None) is None


def _rounded(rows: Iterable[Record]) -> Iterator[Record]:
    """Rows with their floats rounded: sums of floats depend on the order of their terms."""
    return (tuple(float(f"{cell:.12g}") if isinstance(cell, float) else cell for cell in row) for row in rows)


def _outer_tokens(query: str) -> dict[str, int]:
    """Where each word of a query first stands, outside any subquery, window, string or comment."""
    depth, places = 0, dict[str, int]()
    for token in _TOKEN.finditer(query):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth:
            places.setdefault(token[0].lower(), token.start())
    return places
