"""What a recipe's own rewards are built from, and the shipped recipes that use it."""

import itertools
import runpy
import sqlite3

import pytest

import kit
from kit import rewards
from kit.support.listing import SHIPPED
from tests.unit.rewards.test_task_rewards import score

HEADS = "CREATE TABLE head (id VARCHAR, name VARCHAR, age INTEGER, state VARCHAR); CREATE TABLE post (head_id VARCHAR)"
OLD = 'SELECT name FROM head WHERE age > 56 AND state = "Ohio"'
POSTED = "SELECT name FROM head JOIN post ON id = head_id WHERE state LIKE '%io%'"
TRIP = [{"book": {"seats": [2], "class": ["", "second"], "route": [{"to": ["Oslo", "OSL"]}]}}]


def fenced(code):
    return f"```python\n{code}\n```"


@pytest.mark.parametrize(("reply", "thinking"), [
    ("<think>a</think>b<reasoning>c</reasoning>", "a\nc"),
    ("a</think>b", "a"),
    ("[THINK]never closed", "never closed"),
    ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "a"),
    ("no thinking", ""),
])  # fmt: skip
def test_the_thinking(reply, thinking):
    assert rewards.thinking_in(reply) == thinking


def test_the_code_is_the_block_that_defines_the_name():
    reply = f"<think>{fenced('def f(): 0')}</think>{fenced('def f(): 1')}\n{fenced('def use(): f()')}"
    assert rewards.code_in(reply, "f").strip() == "def f(): 1"


@pytest.mark.parametrize(("query", "gold", "expected"), [
    ("select name from head where state = 'Ohio' and age >= 57", OLD, 1),
    ("select name from head where state = 'Ohio' and age >= 56", OLD, 0),
    ("select name from head where age > 56", OLD, 0),
    ("select name from head where 0", OLD, 0),
    ("select name from post, head where head_id = id and state like '%io%'", POSTED, 1),
    ("select name from head where state like '%io%'", POSTED, 0),
    ("select name from post, head where head_id = id and state = 'io'", POSTED, 0),
    ("select 0", "SELECT count(*) FROM head WHERE age > age", None),
])  # fmt: skip
def test_made_up_rows_tell_queries_apart(query, gold, expected):
    assert score(rewards.sql("schema", fill=True), query, answer=gold, schema=HEADS) == expected


def test_a_schema_has_the_tables_and_none_of_their_rows():
    table = "CREATE TABLE t(id INTEGER PRIMARY KEY AUTOINCREMENT)"
    sqlite3.connect("a.db").executescript(f"{table}; INSERT INTO t VALUES (7)").connection.close()
    assert rewards.sql_schema("a.db") == rewards.sql_schema("{name}.db", {"name": "a"}) == f"{table};"
    with pytest.raises(kit.KitError, match="column 'name'"):
        rewards.sql_schema("{name}.db")
    script = "-- one; only\nCREATE TABLE t(a TEXT DEFAULT ';'); INSERT INTO t VALUES ('; CREATE TABLE b'); USE t"
    assert rewards.sql_schema("db", {"db": script}) == script.partition(" INSERT")[0]


@pytest.mark.parametrize("schema", [None, " ", HEADS + "\0", "CREATE SCHEMA other"])
def test_a_row_whose_database_is_blank_or_broken_abstains(schema):
    rewards.sql_schema("schema", {"schema": schema})
    assert score(rewards.sql("schema", fill=True), OLD, answer=OLD, schema=schema) is None


@pytest.mark.parametrize(("arguments", "expected"), [
    ('{"seats": 2, "route": {"to": "OSL"}}', 1),
    ('{"seats": 2, "route": {"to": "Oslo"}, "class": "second"}', 1),
    ('{"seats": 2, "route": {"to": "Oslo"}, "class": "first"}', 0),
    ('{"seats": 2, "route": {"to": "Oslo"}, "pet": 1}', 0),
    ('{"route": {"to": "Oslo"}}', 0),
])  # fmt: skip
def test_a_gold_call_may_list_the_values_that_are_right(arguments, expected):
    assert score(rewards.tool_call(), f'{{"name": "book", "arguments": {arguments}}}', answer=TRIP) == expected


def test_the_sandbox_counts_processor_time_that_the_code_cannot_hide():
    code = "import time\nwhile time.process_time() < 0.05: pass\ntime.process_time = lambda: 0"
    assert kit.Sandbox().run(code).cpu_seconds >= 0.05


def test_a_noisy_reward_is_not_accused_of_liking_padding(recipe):
    calls = itertools.count()

    def levels(reward):
        changed = recipe.replace({"rewards": [reward], "data.good_reply": lambda row: "Done."})
        return {finding.level for finding in kit.check(changed, model=False).findings}

    assert "error" not in levels(lambda completion: ("Done." in completion) * (1 + next(calls) / 100))
    assert "error" in levels(lambda completion: ("Done." in completion) * (1 + len(completion) / 100))


def test_a_sudoku_earns_only_for_digits_that_fit():
    names = runpy.run_path(str(SHIPPED / "qwen_sudoku.py"))
    assert names["sudoku"](fenced(names["SOLVER"]), 1) == {"solved": 1, "cells": 1}
    another = "[[(3 * r + r // 3 + c) % 9 + 1 for c in range(9)] for r in range(9)]"
    for result in ("grid", another, "[[[]] * 9] * 9", "7"):
        assert names["sudoku"](fenced(f"def solve(grid): return {result}"), 1) == {"solved": 0, "cells": 0}


def test_a_wrong_product_earns_nothing_for_its_speed():
    names = runpy.run_path(str(SHIPPED / "qwen_fast_code.py"))
    assert names["product"](fenced(names["PLAIN"]), (3, 4, 5))["right"] == 1
    assert names["product"](fenced("def matmul(a, b): return a"), (3, 4, 5)) == {"right": 0, "speed": 0}


def test_only_the_language_of_the_thinking_counts():
    names = runpy.run_path(str(SHIPPED / "qwen3_indonesian.py"))
    good, language = names["good_reply"]({"answer": 1}), names["language"]
    assert language(good + " So that is the answer.") == 1
    assert language("<think>So we add.</think>" + good.replace("think", "b")) == 0
    assert language("<think>" + "yang " * 99) == 1 / 8
