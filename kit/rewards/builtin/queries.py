"""A reward for SQL that gives the gold query's rows."""

import contextlib
import functools
import itertools
import os
import re
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.fences import fenced
from kit.rewards.base import Batch, Failure, Reward, Score
from kit.rewards.builtin.gold_result import GoldResult, stop_after
from kit.rewards.builtin.made_up_rows import FILLINGS, fill_empty_tables
from kit.support.arguments import refusing_bools
from kit.support.errors import UsageError, one_line

_SCHEMA_SECONDS = 60
_LIMITS = {
    sqlite3.SQLITE_LIMIT_LENGTH: 1_000_000,
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 100_000,
    sqlite3.SQLITE_LIMIT_COLUMN: 500,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 1000,
}
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_STATEMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|--[^\n]*|[^;])++""")
_MAKES_A_TABLE = re.compile(r"(?:--[^\n]*+\s*+|/\*.*?\*/\s*+)*+create\s+(?:\w+\s+)?(?:table|view)\b", re.I | re.S)
_NO_ROWS = Failure("the database has no rows, so it cannot tell queries apart. Add INSERT statements, or fill=True")
_NOTHING_FOUND = Failure("the gold query finds nothing in its database, as most wrong queries would")
_IDLE = ("```sql\nSELECT 1 WHERE 0\n```", "```sql\nSELECT NULL\n```")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@refusing_bools
def sql(database: str | Path, *, timeout: float = 5, fill: bool = False) -> Reward:
    """1 when the reply's query gives the same rows as the gold query, in its order as far as ORDER BY fixes one.

    `database` is a SQLite file, which may be spelt with columns, as in "dbs/{db_id}.sqlite"; or a column that holds
    a file's name or the statements that make the tables. `timeout` is in seconds, for each query.
    `fill` puts made-up rows in the tables that such statements leave empty.
    """
    name, is_column = _named(database)
    columns = [name] if is_column else _PLACEHOLDER.findall(name)
    if not 0 < timeout <= 3600:
        raise UsageError(f"sql's timeout is in seconds, over 0 and up to 3,600; got {timeout}.")

    def score(batch: Batch) -> list[Score]:
        tasks = [(row.get("answer"), row.get("answer") and _source(name, is_column, row)) for row in batch.rows]
        groups = itertools.groupby(zip(tasks, batch.texts, strict=True), lambda pair: pair[0])
        scored = (score_group(answer, source, [text for _, text in group]) for (answer, source), group in groups)
        return list(itertools.chain.from_iterable(scored))

    def score_group(answer: Any, source: Any, texts: list[str]) -> Sequence[Score]:
        if not answer:
            return [None] * len(texts)
        if not source.strip():
            return [Failure("the row names no database")] * len(texts)
        query, replies = query_in(str(answer)), list(map(query_in, texts))
        try:
            with contextlib.closing(_opened(source, timeout, query if fill else None)) as connection:
                gold = GoldResult(connection, query, timeout)
                if _has_tables_but_no_rows(connection):
                    return [_NO_ROWS] * len(texts)
                if_same = _NOTHING_FOUND if gold.is_empty else 1.0
                right = set(filter(gold.is_given_by, set(replies)))
            for filling in range(1, FILLINGS if fill and _is_a_script(source) else 0):
                if right - {query}:
                    with contextlib.closing(_opened(source, timeout, query, filling)) as connection:
                        gold = GoldResult(connection, query, timeout)
                        # Right queries differ in how they find nothing: with no row, or with NULL.
                        right = right if gold.is_empty else set(filter(gold.is_given_by, right))
            return [if_same if reply in right else 0.0 for reply in replies]
        except (sqlite3.Error, ValueError) as error:
            return [Failure(f"the gold query, or its database, does not work: {one_line(error)}")] * len(texts)

    def good_reply(row: Mapping[str, Any]) -> str:
        return f"```sql\n{query_in(str(row.get('answer')))}\n```"

    options = {"database": name if is_column else Path(name).name, "timeout": timeout}  # the file may move
    options |= {"fill": True} if fill else {}  # a run that began without the argument must still resume
    return Reward(
        "sql", score, options, gold="text", columns=columns, is_task=True,
        good_reply=good_reply, idle_replies=lambda row: _IDLE,
    )  # fmt: skip


def sql_schema(database: str | Path, row: Mapping[str, Any] | None = None) -> str:
    """The statements that make a database's tables, to show the model. `database` is as in `sql`."""
    try:
        return _schema(_source(*_named(database), row or {}))
    except KeyError as error:
        raise UsageError(f"The database {str(database)!r} needs a row with the column {error}.") from None
    except sqlite3.Error as error:
        raise UsageError(f"SQLite cannot read the database {str(database)!r}: {one_line(error)}.") from None


@functools.lru_cache(256)
def _schema(source: str) -> str:
    if _is_a_script(source) or not source.strip():  # not run, so that one in another dialect costs only its own row
        statements = (each.strip() for each in _STATEMENT.findall(source))
        return "\n".join(f"{each};" for each in statements if _MAKES_A_TABLE.match(each))
    with contextlib.closing(_opened(source, _SCHEMA_SECONDS)) as connection:
        made = connection.execute("SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view')")
        return "\n".join(f"{text.decode(errors='replace')};" for name, text in made if not name.startswith(b"sqlite_"))


def _is_a_script(source: str) -> bool:
    return bool(re.search(r"\bcreate\s", source, re.IGNORECASE))


def _named(database: str | Path) -> tuple[str, bool]:
    """The database's name, and whether that is a column's."""
    name = os.path.expanduser(database)  # noqa: PTH111 - a column's name must stay as it is
    return name, isinstance(database, str) and not re.search(r"[/{.]", name) and not Path(name).is_file()


def _source(name: str, is_column: bool, row: Mapping[str, Any]) -> str:
    return str(row[name] or "") if is_column else _PLACEHOLDER.sub(lambda match: str(row[match[1]]), name)


def query_in(text: str) -> str:
    visible = final_answer(text).part
    return (fenced(visible, ["sql", "sqlite"]) or [visible])[-1].strip()


def _opened(source: str, timeout: float, fill_for: str | None = None, filling: int = 0) -> sqlite3.Connection:
    if _is_a_script(source):
        connection = sqlite3.connect(":memory:")
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # so that the statements reach no file
        stop_after(connection, timeout)
        connection.executescript(source)
        if fill_for:
            fill_empty_tables(connection, fill_for, filling)
    elif Path(source).is_file():
        connection = sqlite3.connect(f"{Path(source).resolve().as_uri()}?mode=ro", uri=True)
    else:
        raise UsageError(f"sql finds no database file {Path(source).resolve()}. Give its whole path.")
    connection.text_factory = bytes  # public databases hold text that is not UTF-8
    connection.execute("SELECT 1 FROM sqlite_master").fetchone()  # reads the schema, before the limits
    connection.set_authorizer(_reading_only)
    for limit, value in _LIMITS.items():
        connection.setlimit(limit, value)
    return connection


def _reading_only(action: int, table: str | None, *_: Any) -> int:
    # SQLite asks to update its own table when it sets up json_each, and never lets a query do that.
    is_setup = action == sqlite3.SQLITE_UPDATE and table == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READING or is_setup else sqlite3.SQLITE_DENY


def _has_tables_but_no_rows(connection: sqlite3.Connection) -> bool:
    tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    names = [table.decode().replace('"', '""') for (table,) in tables]
    return bool(names) and not any(connection.execute(f'SELECT 1 FROM "{name}"').fetchone() for name in names)
