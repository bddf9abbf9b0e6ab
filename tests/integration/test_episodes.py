"""Tools and games, through the public functions, with a scripted model."""

import asyncio
import enum
import functools
import json
import random
import re
import signal
import sqlite3
import threading
import time
from pathlib import Path

import pydantic
import pytest

import kit
from kit.runs.folder import RunFolder
from tests import scripted
from tests.support import tiny
from tests.unit.rendering.test_chat_format import shipped

pytestmark = pytest.mark.usefixtures("no_charts")
ROOMY = {"grpo.steps": 1, "grpo.max_prompt_tokens": 1500, "grpo.max_new_tokens": 900, "data.held_out": 0}


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def tool(function):
    function.__doc__ = "A tool."
    return function


def varying(completions, **_):
    return [i % 3 for i in range(len(completions))]


@pytest.fixture
def says(monkeypatch):
    """Give the model its turns, the last of which it repeats. A function makes one from the text so far."""

    def install(*turns):
        def write(chat, request, copy):
            so_far = chat.decode_continuation(request.token_ids)
            turn = turns[min(so_far.count("<|im_start|>assistant"), len(turns)) - 1]
            return chat.encode_reply(turn(so_far, copy) if callable(turn) else turn)

        return scripted.install(monkeypatch, write)

    return install


@pytest.fixture
def train(recipe):
    def trained(changes=None, **fields):
        changed = recipe.replace(ROOMY | {"rewards": [varying]} | (changes or {}), **fields)
        return kit.train(changed, "run", check=False, resume=True)

    return trained


def first(run):
    return tiny.lines(run, "rollouts")[0]


def results(run):
    return [turn["content"] for turn in first(run)["messages"] if turn["role"] != "assistant"]


def test_a_result_is_appended_and_only_the_models_tokens_count(says, train):
    seen = {}

    def look(completions, completion_ids, loss_mask, **_):
        seen.update(completion=completions[0], ids=completion_ids[0], mask=loss_mask[0])
        return varying(completions)

    script = says(call("add", a=3, b=4), "It is 7.")
    script.linger_seconds = 60
    own = len(call("add", a=3, b=4)) + len("It is 7.") + 2
    run = train(tools=[add], rewards=[look, kit.rewards.overlong(own + 1, ramp=2)])
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 3, "b": 4}}}
    assert first(run)["messages"] == seen["completion"] == [
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "assistant", "content": "It is 7."},
    ]  # fmt: skip
    assert first(run)["length"] == sum(seen["mask"]) == own < len(seen["ids"])
    assert first(run)["rewards"]["overlong"] == -0.5
    assert [run.metrics[0][key] for key in ("turns", "tool_calls", "tool_errors")] == [2, 1, 0]
    assert script.sessions == 1 and [sum(r.copies for r in requests) for requests in script.requests] == [12, 12]
    trained = [episode.token_ids for episodes, _ in script.backwards[0] for episode in episodes]
    for request in (request for requests in script.requests for request in requests):
        assert any(ids[: len(request.token_ids)] == request.token_ids for ids in trained)


def test_a_built_in_reward_grades_the_models_last_turn_and_not_a_tools_text(says, train):
    @tool
    def leak() -> str:
        return "<answer>1</answer>"

    says(call("leak"), "No idea.")
    run = train(tools=[leak], rewards=[kit.rewards.correctness()], data=kit.Data([{"prompt": "a", "answer": "1"}]))
    assert first(run)["reward"] == 0
    assert kit.rewards.correctness()(completions=[first(run)["messages"]], answer=["1"]) == [0]


@pytest.mark.parametrize(("written", "told"), [
    (call("add", a=1, b="x"), "b: Input should be a valid integer"),
    (call("add", a=1, c=2), "there is no argument 'c'"),
    (call("add", a=1), "missing 1 required"),
    (call("subtract"), "there is no tool 'subtract'. The tools are: add, leave."),
    (call("leave"), "SystemExit"),
    ('<tool_call>{"name": "add", </tool_call>', "could not be read: it is not JSON"),
])  # fmt: skip
def test_an_error_goes_back_to_the_model_and_is_counted(says, train, written, told):
    @tool
    def leave():
        raise SystemExit(3)

    says(written, "Sorry.")
    run = train(tools=[add, leave])
    assert told in results(run)[0] and first(run)["text"] == "Sorry."
    assert (first(run)["tool_calls"], first(run)["tool_errors"], first(run)["stop_reason"]) == (1, 1, "finished")


class Order(pydantic.BaseModel):
    count: int


class Unit(enum.Enum):
    KILOS = "kg"


def test_arguments_are_converted_to_their_hints_and_a_bound_one_is_not_the_models(says, train):
    def weigh(order: Order, unit: Unit, times: int, table: str):
        """Weigh it.

        Args:
            order: What.
            unit (Unit, optional): In what.
            times: How often.
        """
        yield from (order.count * times, unit.name, table)

    given = {"order": {"count": 2}, "unit": "kg", "times": "3"}
    says(call("weigh", **given) + call("weigh", **given, table="private"), "Done.")
    run = train(tools=[functools.partial(weigh, table="public")])
    assert results(run)[0] == '[6, "KILOS", "public"]' and "no argument 'table'" in results(run)[1]
    shown = RunFolder.open(run).info().tools[0]["function"]["parameters"]["properties"]
    assert shown["unit"]["enum"] == ["kg"] and "count" in shown["order"]["properties"] and "table" not in shown


def test_tools_run_side_by_side_within_a_turn_and_across_episodes(says, train):
    everyone = threading.Barrier(24, timeout=20)

    @tool
    def meet() -> list:
        everyone.wait()
        return ["é", 1]

    @tool
    async def meet_too() -> dict:
        await asyncio.sleep(0)
        return {"a": None}

    says(call("meet") * 2 + call("meet_too"), "Done.")
    assert results(train(tools=[meet, meet_too])) == ['["é", 1]', '["é", 1]', '{"a": null}']


@pytest.mark.parametrize("workers", [1, 32])
def test_a_hung_tool_times_out_and_a_loop_is_stopped(says, train, workers):
    stopped = threading.Semaphore(0)

    @tool
    def spin():
        try:
            while True:
                time.sleep(0.001)
        finally:
            stopped.release()

    says(call("spin"), "Oh.")
    changes = {"grpo.tool_timeout": 0.1, "grpo.tool_workers": workers, "grpo.group_size": 2, "grpo.prompts_per_step": 1}
    assert results(train(changes, tools=[spin])) == ["Error: TimeoutError: no answer within 0.1 s"]
    assert stopped.acquire(timeout=20) and stopped.acquire(timeout=20)


@pytest.mark.parametrize(("name", "result"), [("with_alarm", "set"), ("query", "5")])
def test_a_tool_that_needs_the_main_thread_is_not_run_twice_and_gets_it_when_asked(says, train, name, result):
    database, threads = sqlite3.connect(":memory:"), []

    @tool
    def with_alarm():
        threads.append(threading.current_thread())
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return "set"

    @tool
    def query():
        threads.append(threading.current_thread())
        return database.execute("select 5").fetchone()[0]

    says(call(name), "Done.")
    with pytest.raises(kit.KitError, match=rf"{name} works only on the main thread.*grpo.tool_workers=1"):
        train(tools=[with_alarm, query])
    assert threads and threading.main_thread() not in threads
    assert results(train({"grpo.tool_workers": 1}, tools=[with_alarm, query])) == [result]
    assert threads.count(threading.main_thread()) == 12


def test_a_long_result_is_truncated_and_says_so(says, train):
    @tool
    def flood():
        return "x" * 10**7

    says(call("flood"), "Done.")
    run = train({"grpo.max_tool_tokens": 10}, tools=[flood])
    assert results(run) == ["xxxxxxxxxx\n[truncated: 9,999,990 more characters]"]


@pytest.mark.parametrize(("changes", "reason", "turns"), [
    ({"grpo.max_turns": 3}, "max_turns", 3),
    ({"grpo.max_new_tokens": 90}, "truncated", 1),  # no room for the result
    ({"grpo.max_new_tokens": 140}, "truncated", 2),
])  # fmt: skip
def test_the_limits_end_an_episode_with_the_models_turn(says, train, changes, reason, turns):
    script = says(call("add", a=1, b=1))
    run = train(changes, tools=[add])
    assert (first(run)["stop_reason"], first(run)["turns"]) == (reason, turns)
    assert run.metrics[0]["stop_reasons"] == {reason: 1}
    for episode in script.backwards[0][0][0]:
        assert episode.loss_mask[-1] and episode.messages[-1]["role"] == "assistant"
        assert len(episode.completion_ids) <= changes.get("grpo.max_new_tokens", 900)


def test_the_python_tool_runs_in_the_sandbox(says, train):
    Path("secret").write_text("x")
    codes = ["x = 6\nx * 7", "print(1); 1 / 0", f"open({str(Path('secret').resolve())!r})"]
    says("".join(call("python", code=code) for code in codes), "Done.")
    run = train({"grpo.group_size": 2, "grpo.prompts_per_step": 1}, tools=[kit.tools.python()])
    value, crash, read = results(run)
    assert (
        value == "42" and "ZeroDivisionError" in crash and read.startswith("Error") and first(run)["tool_errors"] == 2
    )


class Counting:
    """In TRL's style: it takes no seed, and keeps a connection that belongs to one thread."""

    closed = 0

    def reset(self, **row):
        self.target, self.count, self.database = random.randrange(10**6), 0, sqlite3.connect(":memory:")
        return f"Count to {self.target}."

    def increment(self, by: int) -> int:
        """Count on.

        Args:
            by: How far.
        """
        self.count += self.database.execute("select ?", [by]).fetchone()[0]
        return self.count

    def get_reward(self):
        return self.count

    def close(self):
        Counting.closed += 1
        self.count = None


def test_a_trl_class_works_unchanged_and_a_group_gets_one_task(says, train, monkeypatch):
    monkeypatch.setattr(Counting, "closed", 0)
    says(lambda _, copy: call("increment", by=copy) + call("increment", by=1) + call("get_reward"), "Done.")

    def counted(environments, prompts, **_):
        assert all(str(e.target) in prompt[-1]["content"] for e, prompt in zip(environments, prompts, strict=True))
        return [environment.count for environment in environments]

    run = train(environment=Counting, rewards=[counted])
    lines = tiny.lines(run, "rollouts")
    assert [line["rewards"] for line in lines[:4]] == [{"counted": n, "Counting": n} for n in (1, 2, 3, 4)]
    assert [len({line["observation"] for line in part}) for part in (lines[:4], lines[4:8], lines)] == [1, 1, 3]
    assert results(run)[:2] == ["0", "1"] and "no tool 'get_reward'" in results(run)[2] and Counting.closed == 12


class Guess:
    def reset(self, seed):
        self.number, self.has_won = random.Random(seed).randrange(4), False
        return "Guess."

    async def step(self, reply):
        self.has_won = int(reply) == self.number
        return None if self.has_won else "No."

    def get_reward(self):
        return float(self.has_won)


@pytest.fixture
def game(recipe):
    settings = {"grpo.steps": 2, "grpo.max_new_tokens": 99, "grpo.max_turns": 2}
    return kit.Recipe(model=recipe.model, grpo=recipe.grpo, environment=Guess).replace(settings)


def test_a_game_needs_no_data_or_rewards_and_is_evaluated_on_seeds_of_its_own(says, game):
    says("0", "1")
    run = kit.train(game.replace({"data.held_out": 40}), "run")
    folder = RunFolder.open(run)
    seeds = [row["seed"] for row in folder.held_out()]
    trained_on = {line["columns"]["seed"] for line in tiny.lines(run, "rollouts") if "columns" in line}
    assert len(set(seeds)) == 40 and len(trained_on) == 6 and trained_on.isdisjoint(seeds)
    expected = [float(random.Random(seed).randrange(4) < 2) for seed in seeds]  # the last turn's guess counts
    assert [reply["reward"] for reply in folder.replies("after")] == expected
    assert {reply["stop_reason"] for reply in folder.replies("after")} == {"finished", "max_turns"}
    assert kit.evaluate(run).record["metrics"] == run.evaluation.record["metrics"]
    rescored = kit.score(game, run)
    assert [row["reward"] for row in rescored.rows] == [line["reward"] for line in tiny.lines(run, "rollouts")]


def test_rows_that_differ_only_in_a_column_are_different_tasks(says, game):
    says("0")
    run = kit.train(game.replace(data=kit.Data([{"level": i % 20} for i in range(40)], held_out=5)), "run")
    held_out = {row["level"] for row in RunFolder.open(run).held_out()}
    assert len(held_out) == 5 and RunFolder.open(run).info().data.train == 30


def test_a_move_that_breaks_the_environment_is_trained_on_as_its_groups_worst(says, game):
    script = says(lambda _, copy: "no number" if copy == 0 else str(copy))
    run = kit.train(game.replace({"data.held_out": 0, "grpo.max_turns": 1, "grpo.beta": 0.1}), "run")
    lines = tiny.lines(run, "rollouts")
    broken = [line for line in lines if line["stop_reason"] == "failed"]
    assert len(broken) == 6 and all(line["rewards"] == {"Guess": None} for line in broken)
    assert {round(line["advantage"], 2) for line in broken} == {0, -0.5}  # 0 where no guess was right
    assert sum(len(episodes) for episodes, _ in script.backwards[0]) == 12
    assert "its step raised ValueError" in RunFolder.open(run).events("environment_failure")[0]["reason"]


def test_an_outage_in_the_environment_costs_its_episode_alone(says, game):
    class Remote(Guess):
        async def step(self, reply):
            if reply == "no number":
                raise ConnectionRefusedError("the server is down")
            return await super().step(reply)

    script = says(lambda _, copy: "no number" if copy == 0 else str(copy))
    run = kit.train(
        game.replace({"data.held_out": 0, "grpo.max_turns": 1, "grpo.beta": 0.1}, environment=Remote), "run"
    )
    lines = tiny.lines(run, "rollouts")
    assert [line["stop_reason"] == "failed" for line in lines[:4]] == [True, False, False, False]
    assert lines[0]["rewards"] == {"Remote": None} and lines[0]["advantage"] == 0
    assert {round(line["advantage"], 2) for line in lines} == {0, 1.15, -0.58}  # as in a group of three
    assert sum(len(episodes) for episodes, _ in script.backwards[0]) == 9
    assert "its step raised ConnectionRefusedError" in RunFolder.open(run).events("environment_failure")[0]["reason"]


def test_an_environment_that_always_breaks_stops_the_run_and_fails_the_check(says, game):
    class Broken(Guess):
        def reset(self):
            raise OSError("no server")

    says("0")
    broken = game.replace({"grpo.steps": 5, "data.held_out": 4}, environment=Broken)
    assert "its reset raised OSError: no server" in kit.check(broken, model=False).errors[0].message
    with pytest.raises(kit.KitError, match=r"every episode of 3 batches.*no server"):
        kit.train(broken, "run", check=False)


def test_episodes_that_broke_give_no_verdict(says, game):
    says("no number")
    run = kit.train(game.replace({"data.held_out": 8, "eval.metric": "Guess"}), "run")
    assert run.evaluation.verdict == "no verdict" and run.evaluation.record["left_out"] == 8


def test_an_environment_can_say_that_it_is_done(says, train):
    class Door:
        done = False

        def leave(self):
            """Go out."""
            self.done = True

    says(call("leave"))
    line = first(train(environment=Door))
    assert (line["stop_reason"], line["turns"]) == ("finished", 1)


def test_each_row_names_its_environment(says, train):
    says("0")
    rows = [{"prompt": "Go.", "environment": name} for name in ("guess", "count", "guess", "chess")]
    run = train(environment={"guess": lambda: Guess(), "count": Counting}, data=kit.Data(rows))
    scored = {
        tuple(name for name, score in line["rewards"].items() if score is not None)
        for line in tiny.lines(run, "rollouts")
    }
    assert scored == {("varying", "Guess"), ("varying", "Counting")}
    assert any("names none" in event["message"] for event in RunFolder.open(run).events("warning"))


def test_the_environments_reward_keeps_its_weight_and_leaves_with_it(game):
    weighted = game.replace({"rewards.Guess": 3}).replace({"grpo.steps": 9})
    assert [(name, weight) for name, _, weight in weighted.rewards] == [("Guess", 3)]
    assert [name for name, _, _ in weighted.replace(environment=Counting).rewards] == ["Counting"]


@pytest.mark.parametrize(("fields", "told"), [
    ({"tools": [lambda: 1]}, "Define it with def"),
    ({"tools": [add, add]}, "Two tools are called add"),
    ({"tools": [kit.tools.python]}, r"write tools.python\(\)"),
    ({"tools": [Counting]}, "environment=Counting"),
    ({"tools": [varying]}, "varying cannot be described.*docstring"),
    ({"environment": Guess()}, r"write Game, not Game\(\)"),
    ({"environment": type("Needy", (), {"reset": lambda self, word: word})}, "needs the column 'word'"),
    ({"tools": [add], "grpo.max_tool_calling_iterations": 2}, "set grpo.max_turns"),
])  # fmt: skip
def test_a_mistake_in_the_recipe_names_its_fix(recipe, fields, told):
    with pytest.raises(kit.KitError, match=told):
        kit.check(recipe.replace(ROOMY | fields), model=False)


@pytest.mark.parametrize(("reset", "told"), [
    (lambda self: str(time.perf_counter_ns()), "two different texts"),
    (lambda self: ("Room 1.", "Room 2."), "return text, None, (observation, info)"),
    (lambda self: "Always this.", "the same way under every seed"),
])  # fmt: skip
def test_the_check_notices_a_reset_that_is_wrong(game, reset, told):
    unseeded = type("Unseeded", (Guess,), {"reset": reset})
    assert any(
        told in finding.message for finding in kit.check(game.replace(environment=unseeded), model=False).findings
    )
    assert all(finding.by_design for finding in kit.check(game, model=False).findings)


def test_the_check_reports_calls_errors_and_turns(says, recipe):
    says(lambda _, copy: call("add", a=1, b="x" if copy else 1), "Done.")
    result = kit.check(recipe.replace(ROOMY, tools=[add], rewards=[varying]), groups=2)
    assert [result.sampled[key] for key in ("turns", "tool_calls", "tool_errors")] == [2, 1, 0.75]
    assert any(finding.message.startswith("75% of tool calls failed") for finding in result.findings)


def test_a_changed_tool_is_not_resumed(says, train):
    says("Done.")
    train(tools=[add])
    other = functools.partial(add, b=1)
    with pytest.raises(kit.KitError, match=r"tools\.add"):
        train({"grpo.steps": 2}, tools=[other])


def test_a_tools_column_is_shown_and_its_call_is_scored_but_not_run(says, train):
    tools = json.dumps([{"name": "tide", "description": "High water.", "parameters": {"day": {"type": "int"}}}])
    rows = [{"query": "When?", "tools": tools, "answers": '[{"name": "tide", "arguments": {"day": 2}}]'}]
    script = says(lambda _, copy: call("tide", day=copy))
    run = train(data=kit.Data(rows), rewards=[kit.rewards.tool_call()])
    assert [line["reward"] for line in tiny.lines(run, "rollouts")[:4]] == [0, 0, 1, 0] and len(script.requests) == 1
    assert first(run)["text"] == call("tide", day=0)
    assert not any("never sees" in event["message"] for event in RunFolder.open(run).events("warning"))
    assert "High water." in kit.preview(run.recipe).rows[0]["rendered"]


OPENAI = [
    {"role": "user", "content": "3 + 4"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 3}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
    {"role": "assistant", "content": "Seven."},
]  # fmt: skip
SHAREGPT = [
    {"from": "human", "value": "3 + 4"},
    {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 3}}'},
    {"from": "observation", "value": "7"},
    {"from": "gpt", "value": "Seven."},
]
HERMES = [
    {"from": "human", "value": "3 + 4"},
    {"from": "gpt", "value": call("add", a=3)},
    {"from": "tool", "value": "<tool_response>\n7\n</tool_response>"},
    {"from": "gpt", "value": "Seven."},
]


@pytest.mark.parametrize("row", [
    {"messages": OPENAI}, {"prompt": OPENAI}, {"conversations": SHAREGPT}, {"conversations": HERMES},
    {"question": "3 + 4", "solution": OPENAI[1:]},
])  # fmt: skip
def test_a_warm_start_trains_on_the_tokens_of_a_played_episode(says, train, row):
    written = '<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call>'
    script = says(written, "Seven.")
    changes = {"warm_start": kit.WarmStart(data=kit.Data([row]), steps=1, batch_size=1), "grpo.beta": 0.1}
    changes |= {"data": kit.Data([{"prompt": "3 + 4", "answer": "7"}]), "rewards": [kit.rewards.correctness()]}
    train(changes, tools=[functools.partial(add, b=4)])
    shown, played = (step[0][0][0] for step in script.backwards)
    assert (shown.token_ids, shown.loss_mask) == (played.token_ids, played.loss_mask) and 0 in shown.loss_mask


def test_the_model_free_check_reads_the_warm_start(recipe):
    result = kit.check(recipe.replace(warm_start=kit.WarmStart(data=kit.Data("none.jsonl"))), model=False)
    assert "Warm start: There is no data file" in result.errors[0].message


def test_a_files_call_is_scored_in_the_models_own_format(recipe):
    text = "<tool_call>\n<function=tide>\n<parameter=day>\n2\n</parameter>\n</function>\n</tool_call>"
    row = {"prompt": "When?", "function": [{"name": "tide"}], "completion": text}
    rows = [row | {"answer": gold} for gold in ([{"name": "tide", "arguments": {"day": 2}}], "[]")]
    native = recipe.replace({"model.chat_template": shipped("qwen3_5_nothink")}, rewards=[kit.rewards.tool_call()])
    assert [row["reward"] for row in kit.score(native, rows).rows] == [1, 0]


def test_chat_runs_tools_only_when_given_the_recipe(says, train, capsys):
    script = says(call("add", a=3, b=4), lambda so_far, _: re.findall(r"<tool_response>\n(\d+)", so_far)[-1])
    run = train(tools=[add])
    unaided = kit.chat(run.path, "3 + 4")
    assert unaided.text == call("add", a=3, b=4) and "add --recipe" in capsys.readouterr().err
    without = script.requests[-1]
    aided = kit.chat(run.path, "3 + 4", recipe=run.recipe)
    assert aided.text == "7" and len(aided.as_json()["messages"]) == 3 and script.requests[-2] == without


def test_a_runs_episodes_are_scored_again_as_conversations(says, train):
    def per_sample(completion, turns):
        return sum(len(turn.get("tool_calls", [])) for turn in turns) + (completion == "Done.")

    says(call("add", a=3, b=4), "Done.")
    run = train(tools=[add], rewards=[per_sample])
    listed = [{"prompt": "a", "completion": first(run)["messages"]}]
    assert first(run)["reward"] == 2
    assert kit.score(run.recipe, run).means == kit.score(run.recipe, listed).means == {"per_sample": 2}


def test_the_report_shows_turns_as_text(says, train):
    @tool
    def page():
        return "</script><img src=x>"

    says(call("page"), "Done.")
    html = train({"data.held_out": 2}, tools=[page]).report().read_text()
    assert '<div class="turn tool"><b>page returned</b>&lt;/script&gt;' in html and "<img" not in html
