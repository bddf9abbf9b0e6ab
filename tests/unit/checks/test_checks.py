import json
import math
import random
import re
from types import SimpleNamespace

import pytest

import kit
from kit import Data, rewards
from kit.checks.watch import Watch
from tests import scripted
from tests.support import tiny

SYSTEM = "Respond like this:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"


def texts(completions):
    return [completion[0]["content"] for completion in completions]


def inside(text):
    return text.split("<answer>")[-1].split("</answer>")[0].strip()


# The faults of the tutorials' rewards.
def strict_on_one_line(completions, **_):
    return [
        0.5 * bool(re.match(r"^<reasoning>\n.*?\n</reasoning>\n<answer>\n.*?\n</answer>\n$", t))
        for t in texts(completions)
    ]


def soft_on_one_line(completions, **_):
    return [0.5 * bool(re.match(r"<reasoning>.*?</reasoning>\s*<answer>.*?</answer>", t)) for t in texts(completions)]


def counts_aha(completions, **_):
    return [0.5 * (t.lower().count("aha") == 3) for t in texts(completions)]


def compares_strings(completions, answer, **_):
    return [2.0 * (inside(t) == gold) for t, gold in zip(texts(completions), answer, strict=True)]


def digits_only(completions, **_):
    return [0.5 * inside(t).isdigit() for t in texts(completions)]


def cosine_backwards(completion, answer):
    fall = (1 + math.cos(math.pi * min(len(completion) / 1000, 1))) / 2
    return 0.8 + 0.2 * fall if inside(completion) == answer else -0.5 + 0.4 * fall


@pytest.fixture
def findings(recipe):
    def check(functions, system=SYSTEM, rows=tiny.ROWS, **changes):
        changed = recipe.replace(data=Data(rows, system=system), rewards=functions).replace(
            {"grpo.max_prompt_tokens": 400, "grpo.max_new_tokens": 400} | changes
        )
        return [str(finding) for finding in kit.check(changed, model=False).findings]

    return check


@pytest.mark.parametrize(("function", "words"), [
    (strict_on_one_line, "error: strict_on_one_line .*re.DOTALL"),
    (soft_on_one_line, "error: soft_on_one_line .*re.DOTALL"),
    (counts_aha, "counts_aha scores junk.*'aha aha aha'"),
    (compares_strings, "compares_strings marks 1,200"),
    (digits_only, "digits_only .*negative"),
    (cosine_backwards, "cosine_backwards .*giving up early"),
    (rewards.cosine(500, wrong_short=0, wrong_long=-0.5), "cosine .*giving up early"),
    (lambda completion: "🙂" in completion, "warning: lambda gives nothing"),
    (lambda completion, answer: answer in inside(completion).split(), "lambda scores junk.*many answers at once"),
    (lambda completion: completion.count("<answer>"), "lambda scores junk.*repeated blocks"),
    (lambda completion: 1 / len(completion), "warning: lambda fails on ''"),
    (lambda completion: completion.nothing, "error: lambda fails on every ideal reply"),
])  # fmt: skip
def test_each_fault_is_named(findings, function, words):
    system = SYSTEM + "\n<aha>\nNo no no, this is my real answer:\n...\n</aha>" * (function is counts_aha)
    assert any(re.search(words, finding) for finding in findings([function, rewards.correctness()], system))


@pytest.mark.parametrize("field", ["grpo.max_turns", "grpo.max_tool_tokens", "grpo.max_environments"])
def test_an_episodes_limit_is_named_where_nothing_answers_the_model(findings, field):
    assert f"{field} does nothing" in str(findings([rewards.correctness()], **{field: 3}))


@pytest.mark.parametrize("function", [lambda completion: len(completion), lambda completion: 1, rewards.tag_count()])
def test_junk_that_ties_or_wins_in_total_is_an_error(findings, function):
    assert any(finding.startswith("error: Junk earns") for finding in findings([function]))


@pytest.mark.parametrize("system", [
    SYSTEM,
    "Use <reasoning> </reasoning> and <answer> </answer> tags, i.e., "
    "<reasoning> thoughts </reasoning><answer> answer here </answer>",
])  # fmt: skip
def test_sound_rewards_under_a_plain_prompt_raise_nothing(findings, system):
    def sound(completion):
        return (
            bool(re.fullmatch(r"<reasoning>[^<]*\w[^<]*</reasoning>\s*<answer>[^<]*\w[^<]*</answer>\s*", completion))
            and "thoughts" not in completion
        )

    assert (
        findings([sound, rewards.correctness(), rewards.repetition(), lambda completion: -(not completion)], system)
        == []
    )


def fenced_query(completion, answer):
    return float(f"```sql\n{answer}\n```" in completion)


QUERIES = [{"prompt": f"Pick <b>{n}</b>.", "answer": f"SELECT {n}", "facts": {"n": n}} for n in range(9)]


@pytest.mark.parametrize("system", ["", "Put it in <code></code>.", "Use <notes> and <end>, then <FINAL></FINAL>."])
@pytest.mark.parametrize("function", [
    fenced_query,
    lambda completion, answer: 0.1 + fenced_query(completion, answer),
    lambda completion, answer: 2 * fenced_query(completion, answer) - bool(completion),
    lambda completion, facts: json.loads(completion) == facts,
    rewards.json_schema({"required": ["n"]}),
])  # fmt: skip
def test_a_right_reward_whose_good_reply_is_unknown_is_no_error(findings, function, system):
    found = findings([function], system, QUERIES)
    assert not any(each.startswith("error") for each in found) and "data.good_reply" in " ".join(found)


@pytest.mark.parametrize("offset", [0, -0.1, -1])
def test_a_floor_for_the_form_is_no_evidence(findings, offset):
    def equation(completion, answer, tied):
        return offset + 0.1 * ("</answer>" in completion) + (inside(completion) == f"{answer} - 0")

    assert not any(each.startswith("error") for each in findings([equation]))


def test_golds_that_count_from_1_are_an_error_where_nothing_shifts_them(findings):
    rows = [{"question": f"q{i}", "choices": list("xyz"), "answer": 1 + i % 3} for i in range(12)]
    found = findings([rewards.choice()], "", rows, **{"data.template": "{prompt} {choices}"})
    assert any(each.startswith("error: choice fails its proof") and "count from 1" in each for each in found)


def test_a_declared_good_reply_is_evidence(findings):
    def check(reply):
        rows = [{name: row[name] for name in ("prompt", "answer")} for row in QUERIES]
        return findings([fenced_query], "", rows, **{"data.good_reply": reply})

    assert check(lambda row: f"```sql\n{row['answer']}\n```") == []
    assert check("answer")[-1].startswith("error: Junk earns 0.00")
    for wrong, words in (("reply", "names the column 'reply'"), (lambda row: row["sql"], "failed with KeyError")):
        with pytest.raises(kit.KitError, match=words):
            check(wrong)


@pytest.mark.parametrize("in_a_layout", [False, True])
@pytest.mark.parametrize(("reward", "row"), [
    (rewards.json_fields(), {"answer": {"a": [1]}}),
    (rewards.sql("db"), {"answer": "SELECT a FROM t", "db": "CREATE TABLE t AS SELECT 1 AS a"}),
    (rewards.choice(), {"answer": "B", "choices": ["x", "y"]}),
    (rewards.exact_match(), {"answer": ["Rome", "Roma"]}),
    (rewards.tool_call(), {"answer": [{"name": "f", "arguments": {}}]}),
    (rewards.python_tests(), {"test_list": ["assert f() == 1"], "code": "def f():\n    return 1"}),
])  # fmt: skip
def test_a_built_in_reward_knows_its_good_reply(findings, reward, row, in_a_layout):
    functions = [reward, *[rewards.strict_format()] * in_a_layout]
    assert findings(functions, SYSTEM * in_a_layout, [row | {"prompt": f"q{i}"} for i in range(5)]) == []


def test_real_samples_outrank_invented_ones(recipe, monkeypatch):
    scripted.install(monkeypatch, lambda chat, request, copy: chat.encode_reply("ok" if copy else "no"))
    changes = {"data.system": SYSTEM, "grpo.max_prompt_tokens": 400}
    recipe = recipe.replace(changes | {"rewards": [lambda completion: 1 + (completion == "ok")]})
    assert kit.check(recipe, model=False).errors and not kit.check(recipe).errors
    recipe = recipe.replace(rewards=[lambda completion: completion == "ok"])
    assert kit.check(recipe, model=False).findings and not kit.check(recipe).findings


def test_a_slow_reward_gets_progress_and_few_calls(findings, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr("kit.checks.probe.time", SimpleNamespace(monotonic=lambda: len(calls)))  # a second each
    findings([lambda completion, answer: calls.append(1) or inside(completion) == answer], **{"data.prove": False})
    assert len(calls) < 25 and "replies scored" in capsys.readouterr().err


def test_a_prompt_that_never_shows_the_form_and_a_context_that_is_too_short(findings):
    assert "never shows <think>" in findings([rewards.strict_format(["think", "answer"])], "")[0]
    assert "never says" in findings([rewards.correctness()], "")[0]
    assert "context of 4096" in findings([rewards.correctness()], **{"grpo.max_new_tokens": 4000})[0]


def test_a_column_looked_up_in_kwargs_is_reported(findings):
    with pytest.raises(kit.KitError, match=r"'solution'.*answer, tied"):
        findings([lambda completions, **kwargs: kwargs["solution"]])


@pytest.mark.parametrize(
    "name", [*tiny.HUB_RECIPES, "demo", "demo-aha", "demo-extract", "qwen-countdown", "qwen-sql", "gpt-oss-2048"]
)
def test_every_shipped_recipe_passes(cli, name):
    source = ["--set", f"data.source={tiny.data_file(tiny.rows_for(name))}"] if name in tiny.HUB_RECIPES else []
    result = cli("check", name, "--no-model", "--json", *source)
    assert result.code == 0 and {finding["level"] for finding in json.loads(result.out)["findings"]} == {"warning"}


@pytest.mark.torch
def test_training_runs_the_checks_first(cli, model, tmp_path):
    code = "from tests.unit.checks.test_checks import *\nrecipe = recipe.replace({'rewards': [soft_on_one_line], "
    code += "'data.system': SYSTEM, 'grpo.max_prompt_tokens': 400})"
    file = tiny.recipe_file(tmp_path, model, code=code)
    result = cli("train", file, "--out", "run")
    assert result.code == 1 and "soft_on_one_line" in result.err and not (tmp_path / "run").exists()
    assert cli("train", file, "--out", "run", "--no-check").code == 0


@pytest.mark.torch
def test_with_the_model(recipe):
    check = kit.check(recipe.replace(rewards=[tiny.low_tokens, rewards.aha()]), groups=30)
    tied = sum(
        row["tied"]
        for row in tiny.ROWS
        if row["prompt"]
        in {r["prompt"][-1]["content"] for r in kit.preview(recipe, rows=None).rows if not r["held_out"]}
    )
    assert check.sampled["tied"] == pytest.approx(tied / 26) and check.sampled["varied"]["aha"] == 0
    assert check.sampled["best"]["reward"] > check.sampled["worst"]["reward"]
    assert any(f.reward == "aha" and "did not vary" in f.message for f in check.findings)
    (error,) = kit.check(recipe.replace(rewards=[rewards.correctness()])).errors
    assert "nothing to learn from" in error.message and 'warm_start="auto"' in error.message


@pytest.mark.parametrize(("change", "topics"), [
    (lambda step: {}, []),
    (lambda step: {"varied": {"strict_format": 0, "correctness": 1, "repetition": 0}}, ["flat:strict_format"]),
    (lambda step: {"tied": 0.9}, ["tied"]),
    (lambda step: {"cut_off": 0.8}, ["cut_off"]),
    (lambda step: {"clipped": 0.03}, ["clipped"]),
    (lambda step: {"kl": 1.3**step / 1000}, ["kl"]),
    (lambda step: {"entropy": 1 + step / 10}, ["entropy"]),
    (lambda step: {"entropy": 0.7**step}, ["entropy"]),
    (lambda step: {"rewards": {"strict_format": step / 50, "correctness": 0.6 - step / 100}}, ["hacking"]),
    (lambda step: {"reward": 0.3 * (step < 12) + step % 2 / 10}, ["collapse"]),
    (lambda step: {"reward": 0.9 * (15 < step < 30)}, ["collapse"]),
    (lambda step: {"reward": -1 - 2 * (step > 20)}, ["collapse"]),
    (lambda step: {"reward": 3 + (step < 20), "rewards": {"correctness": float(step < 20)}}, ["collapse"]),
    (lambda step: {"reward": 0.9 - 0.2 * (step > 20)}, []),
    (lambda step: {"reward": float(step % (2 if step < 20 else 7) == 0)}, []),
])  # fmt: skip
def test_the_watch_says_each_thing_once(change, topics):
    watch, said = Watch(), []
    for step in range(1, 51):
        healthy = {"step": step, "loss": 0.0, "tied": 0.3, "cut_off": 0.1, "kl": 0.01, "entropy": 1.0}
        healthy |= {
            "rewards": {"strict_format": step / 50, "correctness": step % 2 / 2},
            "varied": {"strict_format": 1, "correctness": 1},
        }
        said += watch(healthy | change(step))
    assert said == topics


def test_the_watch_takes_no_run_of_bad_luck_for_a_collapse():
    watch, draw = Watch(), random.Random(0).random
    for step in range(1, 1001):
        reward = sum(draw() < 0.3 for _ in range(4)) / 4
        assert not watch({"step": step, "reward": reward, "rewards": {}, "varied": {}})


def test_the_watch_names_a_rate_from_the_runs_own():
    watch, said = Watch(), {}
    for step in range(1, 51):
        failing = {"entropy": step, "reward": 0.8 * (step < 20)}
        said |= watch({"step": step, "learning_rate": 6e-4, "rewards": {}, "varied": {}} | failing)
    assert "collapsed, from 0.80" in said["collapse"] and "grpo.learning_rate=2.0e-04" in said["collapse"]
    assert "grpo.learning_rate=2.0e-04" in said["entropy"]
