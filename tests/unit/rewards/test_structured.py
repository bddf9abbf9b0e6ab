"""Ties and empty results in SQL, broken JSON, formats, and the shapes of gold calls. The cases are model-labelled."""

import datetime
import json

import pydantic
import pytest

from kit import KitError, rewards
from kit.rewards.builtin.tool_calls import up_to_its_call, written_gold
from tests.unit.rewards.test_task_rewards import CALL, score

RANKS = "CREATE TABLE t(name, n); INSERT INTO t VALUES ('a', 1), ('b', 2), ('c', 2), ('d', 2), ('e', 3), ('a', 3);"
TAGGED = f"<tool_call>{json.dumps(CALL)}</tool_call>"


@pytest.mark.parametrize(("tail", "right", "wrong"), [
    ("ORDER BY n", "abcdea adcbae", "bacdea abceda abcde abcdeaa abbdea"),
    ("ORDER BY n, name DESC; -- last", "adcbea", "abcdea"),
    ("ORDER BY n -- limit 1\nLIMIT 2", "ab ad", "ae ba bc abc"),
    ("ORDER BY n LIMIT 2 OFFSET 2", "cd db", "ab bb de"),
    ("ORDER BY n DESC LIMIT 1, 2;", "ab ed", "ae bc"),
    ("GROUP BY name ORDER BY count(*) LIMIT 1", "b e", "a"),
    ("WHERE n = 1 UNION SELECT 'z' ORDER BY 1 DESC LIMIT 1", "z", "a"),
])  # fmt: skip
def test_rows_that_tie_may_come_in_any_order(tail, right, wrong):
    results = [*right.split(), *wrong.split()]
    queries = ["VALUES " + ", ".join(f"('{name}')" for name in names) for names in results]
    columns = {"answer": [f"SELECT name FROM t {tail}"] * len(queries), "db": [RANKS] * len(queries)}
    assert rewards.sql("db")(completions=queries, **columns) == [names in right.split() for names in results]


@pytest.mark.parametrize(("column", "query", "expected"), [
    ("name", "SELECT 1 WHERE 0", None), ("count(*)", "SELECT 0", None), ("max(n)", "SELECT NULL", None),
    ("name", "SELECT name FROM t", 0), ("max(n) IS NOT NULL", "SELECT 0", 1),
])  # fmt: skip
def test_finding_nothing_earns_nothing(column, query, expected):
    assert score(rewards.sql("db"), query, answer=f"SELECT {column} FROM t WHERE n > 9", db=RANKS) == expected


@pytest.mark.parametrize("broken", [
    '{name: "Ann", "boss": @}', "{'name': 'Ann', 'boss': @}", '{"name": "Ann",, "a": "}", "boss": @}', "{@}",
    '{"name": "Ann" "boss": @', '"name": "Ann", "boss": @}', '{"name": "Ann"}, "boss": @}', "[oops, @]", '{name: [@,',
])  # fmt: skip
def test_broken_json_is_not_saved_by_an_object_inside_it(broken):
    reward, inner = rewards.json_schema({"type": "object", "required": ["name"]}), '{"name": "Bo"}'
    assert score(reward, broken.replace("@", inner)) == 0
    assert score(reward, f"{broken.replace('@', inner)}\n```json\n{inner}\n```") == 1


@pytest.mark.parametrize(("name", "right", "wrong"), [
    ("date", "2024-02-29", "2023-02-29"), ("date-time", "2024-02-29T10:00:00Z", "noon"), ("time", "10:00:00Z", "25"),
    ("email", "a.b@c.org", "at @ home"), ("uri", "https://c.org/a", "c org"), ("hostname", "c.org", "c org"),
    ("duration", "P3D", "3 days"), ("uuid", "123e4567-e89b-12d3-a456-426614174000", "1"),
])  # fmt: skip
def test_a_format_is_part_of_the_schema(name, right, wrong):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "items": {"format": name, "enum": None}}
    assert [score(rewards.json_schema("s"), json.dumps([each]), s=schema) for each in (right, wrong)] == [1, 0]


def test_a_class_runs_its_own_validators():
    class Stay(pydantic.BaseModel):
        start: datetime.datetime
        nights: int

        @pydantic.field_validator("nights")
        @classmethod
        def is_offered(cls, nights):
            return {7: 7, 14: 14}[nights]

    stays = [("2024-02-29T10:00", 7), ("2024-02-29T10:00", 8), ("2024-02-29T10:00", "7"), ("soon", 7)]
    replies = [json.dumps({"start": start, "nights": nights}) for start, nights in stays]
    assert rewards.json_schema(Stay)(completions=replies) == [1, 0, 0, 0]


@pytest.mark.parametrize(("reply", "expected"), [
    ({"a": [{"x": 1}]}, 1), ({"a": [{"x": 1, "z": None}], "b": None, "c": None}, 1), ({}, 0),
    ({"a": [{"x": 1}], "b": 2}, 0.5), ({"a": [{"x": 1}], "c": {"d": 1}}, 0.5), ({"a": [{"x": 1, "y": 2}]}, 0),
])  # fmt: skip
def test_null_is_no_field(reply, expected):
    gold = {"a": [{"x": 1, "y": None}], "b": None, "c": {"d": None}}
    assert score(rewards.json_fields(), json.dumps(reply), answer=gold) == expected


@pytest.mark.parametrize(("gold", "calls"), [
    (f"<think>{TAGGED}</think>Which day (or days)?", False), ({"role": "assistant", "content": "No."}, False),
    ('Try:\n```python\nprint({"a": 1})\n```', False),
    ("API-Request: [book(seats=2)]", True), ('He is {"name":"Bob","age":3}.', False),
    ("[]", False), ({"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}, True),
    (f"<tool_call>\\n{CALL}\\n</tool_call>", True), (str([CALL]), True), ([json.dumps(CALL)], True),
    ("""<functioncall> {"name": "book", "arguments": '{"seats": 2}'} <|endoftext|>""", True),
    ([{"book": {"seats": [2], "row": [None], "day": None, "pets": []}, "cancel": None}], True),
])  # fmt: skip
def test_each_shape_of_a_gold_call(gold, calls):
    reward, row = rewards.tool_call(), {"answer": gold}
    replies = [TAGGED, "Which one?", "[book(seats=2)]", reward.good_reply(row), *reward.idle_replies(row)]
    assert [score(reward, reply, **row) for reply in replies] == ([1, 0, 1, 1, 0, 0] if calls else [0, 1, 0, 1])


def test_a_good_reply_keeps_a_golds_words():
    assert rewards.tool_call().good_reply({"answer": "<think>No tool fits.</think>Which day?"}) == "Which day?"


@pytest.mark.parametrize("gold", [
    "", "book_seats", "[Book Seats(2)]", "Go: [a b(from=2)] now", TAGGED[:-14], "<function=book>", 2,
    'Use: [{"name": "book", "description": "Books.", "parameters": {}}]',
    {"name": "book", "parameters": {"type": "object", "properties": {}}},
])  # fmt: skip
def test_a_gold_that_cannot_be_read_is_not_taken_for_words(gold):
    assert score(rewards.tool_call(), "Which one?", answer=gold) is None


@pytest.mark.parametrize(("seats", "expected"), [((1, 2), 1), ((2, 1), 1), ((2, 2), 0.5), ((1, 1, 2), 2 / 3)])
def test_calls_are_matched_by_the_best_assignment(seats, expected):
    reply = json.dumps([{"name": "book", "arguments": {"seats": each}} for each in seats])
    gold = [{"book": {"seats": [1, 2]}}, {"book": {"seats": [1]}}]
    assert score(rewards.tool_call(), reply, answer=gold) == expected


@pytest.mark.parametrize("name", ["/v1/get-x", "Today's News", "Stocks: Get, list", "a.b"])
def test_calls_written_in_python(name):
    calls = [{"name": name, "arguments": {"id": "a), b(", "at": [1, 2]}}, {"name": "g", "arguments": {}}]
    gold = f'[{name}(id="a), b(", at=(1, 2)), g()]'
    assert [score(rewards.tool_call(), reply, answer=gold) for reply in (json.dumps(calls), "Sorry.")] == [1, 0]


def test_dots_are_not_words_and_all_words_are_one_answer():
    assert score(rewards.tool_call(), "...", answer="I cannot.") == 0
    assert written_gold({"answer": "I cannot."}) == written_gold({"answer": "Which day?"})


@pytest.mark.parametrize(("turns", "kept"), [("ucrw", 2), ("ucrr", 2), ("ucrc", 4), ("ucrwuw", 6), ("ucrcrw", 4)])
def test_a_conversation_ends_at_its_call(turns, kept):
    kinds = {"u": ("user", "Go"), "c": ("assistant", TAGGED), "r": ("tool", "1"), "w": ("assistant", "Done.")}
    chat = [{"role": kinds[each][0], "content": kinds[each][1]} for each in turns]
    assert up_to_its_call(chat) == chat[:kept]


@pytest.mark.parametrize("text", ["<answer>3</answer>", "Run:\n```py\nx={}\n```"])
def test_tags_and_fences_in_a_string_are_text(text):
    gold, call = json.dumps({"a": text}), json.dumps({"name": "f", "arguments": {"a": text}})
    assert [score(rewards.json_fields(), reply, answer=gold) for reply in (gold, f"```json\n{gold}\n```")] == [1, 1]
    assert score(rewards.tool_call(), f"<tool_call>{call}</tool_call>", answer=call) == 1


def test_a_wrapped_schema_pays_no_wrong_json():
    prices, reward = {"items": {"multipleOf": 0.01}}, rewards.json_schema("s")
    wrapped = {"type": "json_schema", "json_schema": {"name": "p", "schema": prices}}
    assert [score(reward, reply, s=wrapped) for reply in ("[19.99]", "[19.995]", "[1e999]")] == [1, 0, 0]
    assert score(reward, "[1]", s={"Prices": prices}) is None
    with pytest.raises(KitError, match="any JSON would pass"):
        rewards.json_schema({"Prices": prices})


@pytest.mark.parametrize(("gold", "wrong"), [
    ('MAX(year) FROM t WHERE team = "Ferrari"', "MAX(year) FROM t"),
    ("MIN(year) FROM t WHERE team = 'x'", "MIN(year) FROM t"),
    ('year FROM t WHERE team LIKE "%x%"', 'year FROM t WHERE team LIKE "x%"'),
])  # fmt: skip
def test_a_lost_condition_shows_on_made_up_rows(gold, wrong):
    row = {"answer": f"SELECT {gold}", "db": "CREATE TABLE t(year INTEGER, team VARCHAR)"}
    assert [score(rewards.sql("db", fill=True), f"select {each}", **row) for each in (gold, wrong)] == [1, 0]
