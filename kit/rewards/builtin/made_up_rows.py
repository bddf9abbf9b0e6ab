"""Rows for a database that came as a schema alone, made so that its gold query finds some and leaves some out."""

import random
import re
import sqlite3
from collections import defaultdict
from typing import Any

FILLINGS = 7
_ROWS, _FEW_ROWS = 120, 20
_SMALL_NUMBERS = 60  # so that a join finds about two partners for a row, and some rows have none
_NAME = r"""\w+|"[^"]{1,200}"|`[^`]{1,200}`"""
_VALUE = r"""'(?:[^']|'')*'|"[^"]*"|(?<![\w.])-?\d{1,15}(?:\.\d+)?"""
_CONDITION = re.compile(
    rf"({_NAME})\)?\s*(?:[<>!=]{{1,2}}|(?:not\s+)?(?:like|between|in\s*\())\s*((?:(?:{_VALUE})\s*(?:,|and\b)?\s*)+)",
    re.IGNORECASE,
)


def fill_empty_tables(connection: sqlite3.Connection, gold: str, filling: int) -> None:
    """Fill empty tables, with the same rows each time for a gold and a filling's number.

    The first is large, and most of its rows suit the gold. In the rest few do, so a lost condition changes a MAX.
    """
    pick, named = random.Random(f"{gold}{filling or ''}"), _values_named_in(gold)
    count, share = (_FEW_ROWS, 0.3) if filling else (_ROWS, 0.7)

    def value(column: str) -> Any:
        is_named = named[column] and pick.random() < share
        return pick.choice(named[column]) if is_named else pick.randint(1, _SMALL_NUMBERS)

    connection.execute("PRAGMA foreign_keys = OFF")
    for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        table = '"' + name.replace('"', '""') + '"'
        if name.startswith("sqlite_") or connection.execute(f"SELECT 1 FROM {table}").fetchone():
            continue
        columns = [column.lower() for _, column, *_ in connection.execute(f"PRAGMA table_info({table})")]
        rows = [[value(column) for column in columns] for _ in range(count)]
        connection.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)


def _values_named_in(query: str) -> dict[str, list[Any]]:
    """The values that a query compares each column with, and values close by, which tell `>` from `>=`."""
    named: dict[str, list[Any]] = defaultdict(list)
    for column, values in _CONDITION.findall(query):
        found = named[column.strip('"`').lower()]
        for text in re.findall(_VALUE, values):
            if text[0] not in "'\"":
                number = float(text) if "." in text else int(text)
                found += [number - 1, number, number + 1]
            elif "%" in text:
                core = text[1:-1].strip("%")
                found += [each.replace("%", "zq") for each in (core, f"%{core}", f"{core}%", f"%{core}%")]
                found.append(core.replace("%", ""))
            else:
                found.append(text[1:-1].replace("''", "'"))
    return named
