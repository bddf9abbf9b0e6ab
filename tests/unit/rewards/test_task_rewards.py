"""SQL, JSON, choices, short answers, tool calls and Countdown. The cases are model-labelled."""

import json
import sqlite3
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import rewards

SHOP = "CREATE TABLE item(name TEXT, price REAL); INSERT INTO item VALUES ('ink', 0.1), ('pen', 0.2), ('pad', 0.2);"
PERSON = {"name": "Zoë", "adult": True, "home": {"city": "Bergen", "floor": 1}}
CALL = {"name": "book", "arguments": {"seats": 2}}
FRUIT = ["fig", "E. coli", "1", "A plum"]


def score(reward, reply, **columns):
    return reward(["q"], [reply], **{name: [value] for name, value in columns.items()})[0]


@pytest.mark.parametrize(("query", "gold", "expected"), [
    ("select name from item order by name", "SELECT name FROM item", 1),
    ("```SELECT name FROM item```", "SELECT name FROM item;", 1),
    ("SELECT DISTINCT price FROM item", "SELECT price FROM item", 0),
    ("SELECT name FROM item ORDER BY name DESC", "SELECT name FROM item ORDER BY name", 0),
    ("SELECT name FROM item ORDER BY name DESC", "SELECT * FROM (SELECT name FROM item ORDER BY name)", 1),
    ("SELECT name FROM item ORDER BY name DESC", "SELECT name FROM item WHERE name != 'order by' -- order by", 1),
    ("SELECT 0.3", "SELECT SUM(price) FROM item WHERE name != 'pad'", 1),
    ("SELECT value FROM json_each('[3]')", "SELECT 3", 1),
    ("UPDATE sqlite_master SET name = 'x' RETURNING 3", "SELECT 3", 0),
    ("SELECT 3.0", "SELECT COUNT(*) FROM item", 1),
    ("SELECT name, price FROM item WHERE 0", "SELECT name FROM item WHERE 0", 0),
    ("", "SELECT name FROM item WHERE 0", 0),
    ("SELECT 3; DROP TABLE item", "SELECT 3", 0),
    ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT MAX(i) FROM n", "SELECT 3", 0),
    ("SELECT zeroblob(900000000)", "SELECT 3", 0),
    ("SELECT 3", "SELECT nothing FROM nowhere", None),
])  # fmt: skip
def test_sql(query, gold, expected):
    assert score(rewards.sql("schema", timeout=0.2), query, answer=gold, schema=SHOP) == expected


def test_sql_leaves_a_file_and_its_folder_alone_and_refuses_an_empty_database():
    with sqlite3.connect("my shop?.db") as connection:
        connection.executescript(SHOP)
    before, reward = Path("my shop?.db").read_bytes(), rewards.sql("{name}?.db")
    queries = ["DELETE FROM item", "ATTACH 'a.db' AS a", "VACUUM INTO 'b.db'", "SELECT COUNT(*) FROM item"]
    assert [score(reward, query, answer="SELECT 3", name="my shop") for query in queries] == [0, 0, 0, 1]
    assert [path.read_bytes() for path in Path().iterdir()] == [before]
    assert score(rewards.sql("s"), "SELECT a FROM t", answer="SELECT b FROM t", s="CREATE TABLE t(a, b)") is None
    with pytest.raises(kit.KitError, match=r"no database file .*lost\.db"):
        score(rewards.sql("lost.db"), "SELECT 1", answer="SELECT 1")


@pytest.mark.parametrize(("reply", "expected"), [
    (f"See [1] and {{this}}: {json.dumps(PERSON)} [2]", 1),
    (json.dumps(PERSON | {"home": {"city": "Bergen", "floor": 1.0}, "more": None}), 1),
    (json.dumps(PERSON | {"more": 1}), 0.8),
    (f"\\boxed{{{json.dumps(PERSON)}}}", 1),
    (f"On [0, 1) :-{{ it is\n{json.dumps(PERSON)}", 1),
    (json.dumps(PERSON | {"adult": 1}), 0.75),
    (json.dumps(PERSON | {"home": {"city": "Bergen", "floor": "1"}}), 0.75),
    (json.dumps(PERSON | {"home": "Bergen"}), 0.5),
    (f"{json.dumps(PERSON)} or {{}}", 0),
    (f'{{"wrapped": {json.dumps(PERSON)}', 0),
    (json.dumps([PERSON, {}]), 0),
])  # fmt: skip
def test_json_fields(reply, expected):
    assert score(rewards.json_fields(), reply, answer=PERSON) == expected


def test_json_schema_from_a_class_or_a_column():
    class Point(pydantic.BaseModel):
        x: float

    replies = ['{"x": 1}', '{"x": NaN}', '{"y": 1}', "[" * 5000]
    assert [score(rewards.json_schema(Point), reply) for reply in replies] == [1, 0, 0, 0]
    assert score(rewards.json_schema("shape"), "[1]", shape='{"type": "array"}') == 1
    with pytest.raises(kit.KitError, match="not a valid JSON Schema"):
        rewards.json_schema({"type": "integr"})


@pytest.mark.parametrize(("reply", "gold", "expected"), [
    ("b", 1, 1), ("**B.** E. coli", "B", 1), ("E. coli", 1, 1), ("\\boxed{\\text{B}}", "E. coli", 1),
    ("A fig is not it.\nAnswer: (B)", "1", 0), ("Answer: C", "1", 1), ("The answer is B because it grows.", 1, 1),
    ("A plum", 3, 1), ("A plum", 0, 0), ("A good question.", 0, 0), ("B. fig", 1, 0), ("B or C", 1, 0),
    ("B, C", 1, 0), ("B, or fig", 1, 0),
    ("(B) (C)", 1, 0), ("A. fig\nB. E. coli", 0, 0), ("Answer: A\nAnswer: B", 1, 0),
    ("Answer: B. Or C.", 1, 0), ("Answer: B\nC\nD", 1, 0), ("The answer is B. No, it is C.", 1, 0),
    ("The correct option is B.", 1, 1), ("### Final Answer\nB", 1, 1), ("To find the answer: think.\nAnswer: B", 1, 1),
    ("B", ["A", "B"], 1), ("B", 4, None),
])  # fmt: skip
def test_choice(reply, gold, expected):
    assert score(rewards.choice(), reply, answer=gold, choices=FRUIT) == expected


@pytest.mark.parametrize(("reply", "gold", "expected"), [
    ("The answer is “the U.S.”", "US", 1), ("jean paul sartre", "Jean-Paul Sartre", 1), ("1000", "1,000", 1),
    ("24-10", "24–10", 1), ("J. K. Rowling", "J.K. Rowling", 1), ("Spiderman", "Spider-Man", 1), ("1 2", "12", 0),
    ("5", "-5", 0), ("35", "3.5", 0), ("C", "C++", 0), ("vitamin", "vitamin A", 0), ("", "A", 0),
    ("Rome or Oslo", "Rome", 0), ("<answer>Rome</answer><answer>Oslo</answer>", "Rome", 0), ("x", [], None),
    ("the Eiffel tower.", "Eiffel Tower", 1), ("cat and a dog", "A cat and the dog", 1), ("PhD", "Ph.D.", 1),
    ("U.S. state", "a US state", 1), ("St Louis", "St. Louis", 1), ("**Paris!**", "Paris", 1), ("Who", "The Who", 1),
    ("b a c d e", "a b c d e", 0), ("b c d e", "a b c d e", 0), ("A, B, C.", "a b c", 1), ("bb, cc", "a, bb, cc", 0),
    ("vitamin deficiency", "vitamin A deficiency", 0), ("cat the sat", "the cat sat", 0), ("or b", "a or b", 0),
    ("x = 3", "x != 3", 0), ("`x!=3`.", "x != 3", 1), ("x = 3", "x := 3", 0), ("a + b * c", "(a + b) * c", 0),
    ("xy", "x * y", 0), ("xy", "x-y", 0), ("+ b", "a + b", 0), ("5", "5!", 0), ("done", "!done", 0),
    ("ab@ccom", "a.b@c.com", 0), ("ab@c.com", "a.b@c.com", 0), ("A.b@c.com.", "a.b@c.com", 1), ("NET", ".NET", 0),
    ("examplecom", "example.com", 0), ("501", "00501", 0), ("3.1", "3.10", 0), ("2/22", "1/11", 0), (".5.", ".5", 1),
])  # fmt: skip
def test_exact_match(reply, gold, expected):
    assert score(rewards.exact_match(), reply, answer=gold) == expected


@pytest.mark.parametrize(("reply", "gold", "expected"), [
    ("**Card arrival**.", "card_arrival", 1), ("card arrival estimate", "card_arrival", 0), ("true", True, 1),
    ("card_arrival", "card arrival estimate", 0), ("yes and no", "yes", 0), ("yes", "yes and no", 0), ("1", 1.0, 1),
    ("A, B", "B", 0), ("Answer: yes\nno", "yes", 0), ("<answer>a</answer><answer>b</answer>", "a", 0), ("1", -1, 0),
    ("<think>no</think>late, paid", "late, paid", 1), ("A", "A-", 0), ("", "?", 0), ("0", 0, 1), ("x", None, None),
])  # fmt: skip
def test_label(reply, gold, expected):
    assert score(rewards.label(), reply, answer=gold) == expected


@pytest.mark.parametrize(("reply", "gold", "expected"), [
    ('{"name": "book", "parameters": {"seats": 2}}', json.dumps([CALL]), 1),
    (f"[TOOL_CALLS]{json.dumps([CALL])}", [{"function": CALL | {"arguments": '{"seats": 2, "row": null}'}}], 1),
    ([{"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}], CALL, 1),
    (json.dumps([CALL, CALL]), [CALL], 0.5),
    (f"<tool_call>{json.dumps(CALL)}</tool_call><tool_call>oops</tool_call>", [CALL], 0.5),
    ('{"name": "book", "arguments": {"seats": "2"}}', [CALL], 0),
    ("None is needed.", "[]", 1),
    (json.dumps(CALL)[:-2], "[]", 0),
    ("", "[]", 0),
    (json.dumps(CALL), "book(2)", None),
])  # fmt: skip
def test_tool_call(reply, gold, expected):
    assert score(rewards.tool_call(), reply, answer=gold) == expected


@pytest.mark.parametrize(("answer", "expected"), [
    ("8 / (3 - 8 / 3)", 1), ("$8 \\div (3 − 8 ÷ 3)$ = 24", 1), ("8 * 3", 0), ("24", 0), ("8 * 3 * 3 / 3", 0),
    ("8 + 8 + 3 + 3 = 24", 0), ("8 * 3 / (8 - 8)", 0), ("8 ** 3 ** 8 ** 3", 0), ("8 // 3 * 8 + 3", 0),
    ("open('made', 'w') and 8 / (3 - 8 / 3)", 0), ("(" * 190, 0),
])  # fmt: skip
def test_countdown(answer, expected):
    assert score(rewards.countdown(), f"<answer>{answer}</answer>", nums=[3, 8, 3, 8], target=24) == expected
    assert not Path("made").exists()


TASKS = [
    (rewards.sql("schema"), {"answer": "SELECT 3", "schema": SHOP}, "```sql\nSELECT 3\n```"),
    (rewards.json_fields(), {"answer": PERSON}, json.dumps(PERSON)),
    (rewards.json_schema({"type": "object", "required": ["name"]}), {}, json.dumps(PERSON)),
    (rewards.choice(), {"answer": 1, "choices": FRUIT}, "<answer>B</answer>"),
    (rewards.exact_match(), {"answer": "Rome"}, "<answer>Rome</answer>"),
    (rewards.label(), {"answer": "spam"}, "<answer>spam</answer>"),
    (rewards.tool_call(), {"answer": [CALL]}, f"<tool_call>{json.dumps(CALL)}</tool_call>"),
    (rewards.countdown(), {"nums": [2, 3], "target": 6}, "<answer>2 * 3</answer>"),
]


@pytest.mark.parametrize(("reward", "columns", "right"), TASKS)
def test_a_draft_in_the_thinking_neither_earns_nor_costs(reward, columns, right):
    assert score(reward, f"<think>{right}</think>I do not know.", **columns) == 0
    assert score(reward, f"<think>```\n{{}}\n``` <answer>C</answer></think>{right}", **columns) == 1


PIECES = [
    "```",
    "sql",
    "json",
    "\n",
    "{",
    "}",
    "[",
    '"',
    ":",
    "<answer>",
    "</answer>",
    "<tool_call>",
    "(",
    "\0",
    "\ud800",
]


@given(st.lists(st.sampled_from([*PIECES, "answer is ", "²", "=", " ", "-"])), st.sampled_from([1, 1, 1, 2000]))
def test_no_text_makes_one_raise_or_earns_anything(pieces, repeats):
    assert {score(reward, "".join(pieces) * repeats, **columns) for reward, columns, _ in TASKS} == {0}
