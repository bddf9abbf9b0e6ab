"""The reward's proof on the rows."""

import json
import re
from types import SimpleNamespace

import pytest

import kit
from kit import Data, rewards
from kit.commands.preflight import proved_prompts
from kit.data import proof
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import Reward, each_row
from kit.runs.records import SplitRecord

CHAT = ChatFormat.without_tokenizer(None, None)
TABLE = "CREATE TABLE t AS " + " UNION ".join(f"SELECT {n} AS a" for n in range(20))


def rows(gold, count=20, **columns):
    return [{"prompt": f"q{i}", "answer": gold(i), **columns} for i in range(count)]


@pytest.fixture
def make(recipe):
    def made(functions, source, **fields):
        data = Data(source, system="", **fields)
        return recipe.replace(data=data, rewards=functions).replace({"grpo.max_prompt_tokens": 400})

    return made


def same(completion, answer):
    return float(completion.strip() == answer)


def forgetful(completion, answer):
    return 1.0 if completion.strip() == answer else None


def names(completion, answer):
    return float({*completion.split()} - {"none"} == {*answer.split()} - {"none"})


def contains():
    """A built-in task reward, to which 0 is a reply that does nothing."""
    score = each_row(lambda text, row: float(text in row["accepted"]))
    return Reward("contains", score, is_task=True, good_reply=lambda row: row["answer"], idle_replies=lambda row: ["0"])


def accepting(extra):
    return [row | {"accepted": [row["answer"], *extra(i)]} for i, row in enumerate(rows(lambda i: f"w{i}"))]


@pytest.mark.parametrize(("functions", "source", "reason"), [
    ([rewards.correctness()], rows(lambda i: "<answer>" if i < 2 else i), proof.GOLD_FAILS),
    ([same], rows(lambda i: i if i < 2 else str(i)), proof.GOLD_FAILS),
    ([rewards.sql("db")], rows(lambda i: f"SELECT {'ab'[i < 2]} FROM t WHERE a={i}", db=TABLE), proof.UNSCORED),
    ([contains()], accepting(lambda i: ["0"] * (i < 2)), proof.IDLE_PASSES),
    ([contains(), same], accepting(lambda i: [""] * (i < 2)), proof.IDLE_PASSES),
    ([contains()], accepting(lambda i: [f"w{n}" for n in range(20)] * (i < 2)), proof.OTHERS_PASS),
])  # fmt: skip
def test_a_row_that_fails_is_dropped_and_counted(make, functions, source, reason):
    prompts = proved_prompts(make(functions, source), CHAT)
    assert +prompts.dropped == {reason: 2} and not prompts.proof.error and "2 of 20 rows" in str(prompts.warnings)
    assert [row["prompt"][-1]["content"] for row, _ in prompts.in_source_order()] == [f"q{i}" for i in range(2, 20)]
    assert not +proved_prompts(make(functions, source, prove=False), CHAT).dropped


@pytest.mark.parametrize(("functions", "fields", "words"), [
    ([forgetful], {}, "abstains on every wrong reply.*return 0.0"),
    ([rewards.reward(forgetful), rewards.strict_format()], {"good_reply": "answer"}, "abstains on every wrong reply"),
    ([lambda completion, answer: completion.isdigit()], {"good_reply": "answer"}, "other rows' golds"),
    ([lambda completion, answer: completion in answer], {"good_reply": "answer"}, "as much as the gold.*the reply ''"),
    ([lambda completion, answer: completion.strip() != answer], {}, "as much as the gold.*wrong way round"),
    ([lambda completion, answer: 1.0], {}, "as much as the gold.*the reply ''"),
    ([rewards.json_fields()], {}, "20 of 20 rows: the reward cannot score it.*not a JSON object"),
])  # fmt: skip
def test_where_many_fail_the_check_shows_one(make, functions, fields, words):
    recipe = make(functions, rows(str), **fields)
    assert any(re.search(words, error.message) for error in kit.check(recipe, model=False).errors)
    assert not +proved_prompts(recipe, CHAT).dropped  # all fail, so the reward is at fault and not the rows


@pytest.mark.parametrize(("functions", "source", "fields"), [
    ([rewards.label()], rows(lambda i: "yes" if i % 9 else "no"), {}),
    ([rewards.label()], rows(lambda i: "yes"), {}),
    ([rewards.exact_match()], rows(lambda i: [f"w{i}", "any"]), {}),
    ([rewards.json_fields()], rows(lambda i: {"kind": "x", "n": i % 2}), {}),
    ([rewards.tool_call()], rows(lambda i: [] if i % 5 else [{"name": "f", "arguments": {"n": i}}]), {}),
    ([rewards.json_fields(), rewards.label()], rows(lambda i: json.dumps({"n": i}) if i % 2 else "yes"), {}),
    ([rewards.correctness(), forgetful], rows(str), {}),
    ([rewards.rouge(), rewards.tag_count()], rows(str), {}),
    ([names], rows(lambda i: f"w{i}" if i % 3 else "none"), {"good_reply": "answer"}),
    ([lambda completion, answer: 7 * same(completion, answer) - 9 + bool(completion)], rows(str), {}),
    ([lambda completion, answer: int(completion or -1) >= int(answer)], rows(str), {"good_reply": "answer"}),
    ([lambda completion, answer: completion.split() == answer], rows(lambda i: ["a", f"{i}"][i % 5 > 0 :]), {}),
    ([lambda completion, most: 0 < len(completion) < most], rows(str, most=9), {"good_reply": "answer"}),
    ([lambda completion, answer: completion == f"[[{answer}]]"], rows(str), {}),
])  # fmt: skip
def test_a_sound_reward_loses_no_row(make, functions, source, fields):
    found = proved_prompts(make(functions, source, **fields), CHAT).proof
    assert not (found.dropped or found.error or found.warnings)


def test_a_guess_at_the_reply_only_warns(make):
    found = proved_prompts(make([lambda completion, answer: completion.isdigit()], rows(str)), CHAT).proof
    assert not (found.dropped or found.error) and "data.good_reply" in found.warnings[0]


def test_held_out_rows_come_first_and_a_failure_widens_the_sample(make):
    source = rows(lambda i: f"w{i}", 300)
    held = {row["prompt"][-1]["content"] for row in Prompts(make([same], source, held_out=4), CHAT).held_out}
    assert proved_prompts(make([same], source, held_out=4), CHAT).proof.tried == 64
    source = [row | {"answer": 1} if row["prompt"] in held else row for row in source]
    prompts = proved_prompts(make([same], source, held_out=4), CHAT)
    assert prompts.proof.tried == 300 and +prompts.dropped == {proof.GOLD_FAILS: 4} and len(prompts.held_out) == 4


def test_a_resumed_run_drops_what_it_dropped_whatever_the_reward_says_now(make):
    recipe = make([contains()], accepting(lambda i: ["0"] * (i < 2)))
    begun, unproved = proved_prompts(recipe, CHAT), Prompts(recipe, CHAT)
    old = {name: value for name, value in unproved.record.items() if name != "unproved"}
    for record, expected, now in ((begun.record, begun, recipe.replace(rewards=[same])), (old, unproved, recipe)):
        resumed = proved_prompts(now, CHAT, SimpleNamespace(data=SplitRecord(**json.loads(json.dumps(record)))))
        assert [*resumed.in_source_order()] == [*expected.in_source_order()]
        assert resumed.fingerprint == unproved.fingerprint


def test_code_is_proved_by_its_reference_solution_and_not_by_code_to_mend(make):
    right, wrong = "def f():\n    return 7", "def f():\n    return 8"
    cases = [(right, "== 7", ""), (wrong, "== 7", wrong), (wrong, "== 7", ""), (right, "!= 8", "")]
    source = [{"prompt": f"q{i} {p}", "code": c, "test_list": [f"assert f() {t}"]} for i, (c, t, p) in enumerate(cases)]
    found = proved_prompts(make([rewards.python_tests()], source), CHAT).proof
    assert found.dropped == {proof.GOLD_FAILS: [2], proof.IDLE_PASSES: [3]} and "1 of 4 rows" in found.error
