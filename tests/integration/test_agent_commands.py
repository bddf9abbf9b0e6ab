"""The commands, the verdict and real frameworks, with `Recipe(agent=...)` on the scripted backend."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest

import kit
from kit.core.episodes import Episode, Interaction
from kit.evaluation.results import Evaluation, compare_replies
from kit.report.model_card import model_card
from kit.report.prompt_format import PromptFormat
from kit.rewards.totals import with_worst_scores
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from kit.sweeps import launcher, trial_worker
from tests import scripted
from tests.integration.test_agents import ask, user
from tests.integration.test_task_pages import DOCS, example
from tests.support import tiny
from tests.support.marks import slow

TASK = """
from kit import GRPO, Data, Model, Recipe
from tests.integration.test_agents import ask, post, user

def agent(base_url, api_key, prompt, topic):
    if ask(base_url, api_key, [user(prompt)])["content"] != "yes":
        post(base_url, api_key, n=2).raise_for_status()
    ask(base_url, api_key, [user(topic)])
    return 1

rows = [{"prompt": f"Q{i}", "topic": f"T{i}"} for i in range(20)]
grpo = GRPO(steps=2, group_size=2, prompts_per_step=1, learning_rate=1e-3, max_prompt_tokens=200, max_new_tokens=50)
recipe = Recipe(model=Model(MODEL, bits=16), data=Data(rows, held_out=8), agent=agent, grpo=grpo)
"""


@pytest.fixture
def script(monkeypatch):
    """A model that breaks the task's agent until it has been trained, but for each group's second episode."""
    script = scripted.install(monkeypatch)
    script.write = lambda chat, _, member: chat.encode_reply("yes" if member or script.backwards else "no")
    return script


@pytest.fixture
def task(model, script):
    Path("task.py").write_text(TASK.replace("MODEL", repr(model)))
    return kit.load_recipe("task.py")


def test_a_model_that_learns_not_to_break_its_agent_is_better_and_every_command_takes_its_run(task, script):
    baseline = kit.evaluate(task)
    assert (baseline.verdict, baseline.record["broke_agent"]) == ("can learn", {"now": 8})
    assert [str(f.message)[:35] for f in kit.check(task, groups=2).findings if not f.reward] == [
        "The agent failed in 2 of 4 episodes"
    ]
    run = kit.train(task.replace(warm_start="auto"), "run")
    assert [line["advantage"] < 0 for line in tiny.lines(run, "rollouts")[:2]] == [True, False]
    assert (run.evaluation.verdict, run.evaluation.record["broke_agent"]) == ("better", {"before": 8, "after": 0})
    page = run.report().read_text()
    for words in ("8 of 8 before, 0 of 8 after", "75% of episodes forked", "fork: the agent", "broke the agent"):
        assert words in page

    assert kit.evaluate("run").record["overall"]["reward"]["after"] == 1
    with pytest.raises(kit.KitError, match=r"trained with Recipe\(agent="):
        kit.evaluate("run", recipe=task.replace(agent=None, rewards=[kit.rewards.repetition()]))
    assert kit.score(task, "run").means == {"agent": 1}
    assert kit.chat("run", "Q").messages is None
    assert len(kit.chat(run, '{"prompt": "Q", "topic": "T"}').messages) == 3
    with pytest.raises(kit.KitError, match=r"needs the column 'topic'\. Give the prompt as a JSON"):
        kit.chat(run, "Q")

    folder = RunFolder(run.path)
    card = model_card(folder.info(), "base", "adapter", PromptFormat.of(folder), "", folder.evaluation(), None)
    assert "trained inside an agent" in card and "the environment" not in card + page
    for text in [card, *(file.read_text() for file in run.path.rglob("*") if file.suffix in (".json", ".jsonl"))]:
        assert not re.search(r"sk-[\w-]{20}|127\.0\.0\.1", text)


def test_an_edited_agent_is_not_resumed_and_may_start_from_the_run(task, script):
    script.interrupts_at = 1
    with pytest.raises(Interrupted):
        kit.train("task.py", "run", check=False)
    Path("task.py").write_text(Path("task.py").read_text().replace("return 1", "return 0.5"))
    with pytest.raises(kit.KitError, match=r"agent\.agent: its code"):
        kit.train("task.py", "run", resume=True, check=False)
    assert kit.train("task.py", "next", parent="run", checkpoint="last", check=False).metrics[0]["reward"] == 0.5


def test_a_sweep_runs_the_agent(cli, task, monkeypatch):
    def run(process, sent, changes, out, check, rung):
        return trial_worker.run_trial(sent, changes, out, False, rung)

    monkeypatch.setattr(launcher._Process, "run", run)
    monkeypatch.setattr("kit.sweeps.sweep_result.write_report", lambda run: None)
    result = json.loads(cli("sweep", "task.py", "--try", "grpo.learning_rate=1e-3,1e-2", "--out", "s", "--json").out)
    assert [trial["steps"] for trial in result["trials"]] == [2, 2] and result["best"]


def test_the_check_needs_no_model_to_find_an_agents_faults_and_finds_no_others(task):
    def found(changes):
        return [f.message for f in kit.check(task.replace(changes), model=False).findings if not f.reward]

    def reader(base_url, api_key, question, notes):
        pass

    rows = [{"question": f"What is in box {i}?", "notes": f"It is {i}. " * 9, "answer": str(i)} for i in range(30)]
    assert found({"agent": reader, "data.source": rows, "rewards": [kit.rewards.correctness()]}) == []
    assert "never sees data.system" in found({"data.system": "Be brief."})[0]
    with pytest.raises(kit.KitError, match="needs the column 'subject'"):
        found({"agent": lambda base_url, subject: 1})
    with pytest.raises(kit.KitError, match="Nothing scores the agent"):
        task.replace(agent=reader)


def test_a_wrapper_that_returns_nothing_raises_no_alarm(task):
    def inner(base_url, api_key, prompt):
        ask(base_url, api_key, [user(prompt)])

    def agrees(completion):
        return float(completion == "yes")

    recipe = task.replace(agent=lambda base_url, api_key, prompt: inner(base_url, api_key, prompt), rewards=[agrees])
    assert not kit.check(recipe, groups=2).findings
    run = kit.train(recipe, "run", check=False)
    assert (run.evaluation.verdict, list(run.metrics[0]["varied"])) == ("better", ["agrees"])


@pytest.mark.parametrize("cause", [httpx2.ConnectError("refused"), None], ids=["outage", "the client's time-out"])
def test_a_client_that_gets_no_answer_is_not_the_models_fault(task, cause):
    def agent(base_url, api_key, prompt):
        if ask(base_url, api_key, [user(prompt)])["content"] == "yes":
            return 1
        kind = openai.APIConnectionError if cause else openai.APITimeoutError
        raise kind(request=httpx2.Request("POST", base_url)) from cause

    record = kit.evaluate(task.replace(agent=agent)).record
    assert record["groups"]["first_failure"].startswith("the agent raised API")
    assert (record["verdict"], record["left_out"], record["broke_agent"]) == ("no verdict", 8, {"now": 0})


def reply(score, weight):
    """A stored reply. "broke" is one that broke the agent, and "down" an outage. `idle` always abstains."""
    has_failed = isinstance(score, str)
    rewards, failures = {"agent": None if has_failed else score, "idle": None}, {"(environment)": score}
    record = {"rewards": rewards, "reward": 0 if has_failed else weight * score, "broke_agent": score == "broke"}
    return record | {"failures": failures if has_failed else {}}


@pytest.mark.parametrize(("before", "after", "weight", "verdict"), [
    (["broke", 1], [1, 1], 1, "better"),
    ([1, 1], ["broke", 1], 1, "worse"),
    (["down", 1], [1, 1], 1, "no verdict"),
    ([-9, -3], ["broke", "broke"], 1, "worse"),
    ([-9, -3], ["broke", -3], 1, "too few prompts to tell"),
    (["broke", "broke"], [-9, -3], 1, "better"),
    ([9, 3], ["broke", "broke"], -1, "worse"),
])  # fmt: skip
def test_a_reply_that_breaks_the_agent_has_the_worst_score_and_an_outage_has_none(before, after, weight, verdict):
    stages = {"before": [reply(s, weight) for s in before * 15], "after": [reply(s, weight) for s in after * 15]}
    record = compare_replies(stages, weights={"agent": weight})
    assert record["verdict"] == verdict and "environment" not in " ".join(Evaluation(record)._sentences())


def test_an_agent_that_always_breaks_has_no_verdict_and_one_reason():
    record = compare_replies({"before": [reply("broke", 1)] * 4, "after": [reply("broke", 1)] * 4})
    (sentence,) = Evaluation(record)._sentences()
    assert sentence.startswith("No verdict: the agent raised or timed out on every")


@pytest.mark.parametrize(("survivor", "broken"), [(1.0, 0.0), (0.0, 0.0), (-3.0, -6.0)])
def test_in_training_breaking_the_agent_is_worse_than_a_negative_score(survivor, broken):
    crashed = Episode([], [1], interaction=Interaction(is_agent=True)).failed("raised")
    group = with_worst_scores(kit.rewards.Bundle([len]), [Episode([], scores={"len": survivor}), crashed])
    assert group[1].scores == {"len": broken}


def stock(part: str) -> int:
    """Count a part."""
    return int(part.removeprefix("part-")) * 37 % 101


async def agents_sdk(base_url, api_key, model, prompt, answer):
    import agents

    agents.set_tracing_disabled(True)
    chat = agents.OpenAIChatCompletionsModel(model, openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    clerk = agents.Agent("clerk", instructions="Be brief.", tools=[agents.function_tool(stock)], model=chat)
    return float((await agents.Runner.run(clerk, prompt)).final_output == str(answer))


def langgraph(base_url, api_key, model, prompt, answer):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    chat, graph = (
        ChatOpenAI(model=model, base_url=base_url, api_key=api_key).bind_tools([stock]),
        StateGraph(MessagesState),
    )
    graph.add_node("model", lambda state: {"messages": [chat.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([stock])).add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    return float(graph.compile().invoke({"messages": [user(prompt)]})["messages"][-1].content == str(answer))


def in_a_subprocess(base_url, api_key, model, prompt, answer):
    code = "import sys, task; print(task.agent(*sys.argv[1:]))"
    command = [sys.executable, "-c", code, base_url, api_key, model, prompt, str(answer)]
    return float(
        subprocess.run(command, capture_output=True, check=True, env={"PYTHONPATH": f".:{DOCS.parent}"}).stdout
    )


@pytest.mark.parametrize("agent", [None, *slow(agents_sdk, langgraph, in_a_subprocess)])
def test_the_pages_agent_and_real_frameworks_call_tools_and_do_not_fork(agent, model, script, monkeypatch):
    def write(chat, request, member):
        so_far = chat.decode_continuation(request.token_ids)
        results = re.findall(r"<tool_response>\n(\d+)", so_far)
        return chat.encode_reply(call(so_far) if len(results) < 2 else results[1] if member else "No idea.")

    def call(so_far):
        arguments = {"part": re.search(r"of (part-\d+)", so_far)[1]}
        return f"Looking.\n<tool_call>\n{json.dumps({'name': 'stock', 'arguments': arguments})}\n</tool_call>"

    script.write = write
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    Path("task.py").write_text(example(DOCS / "tasks/agents.md"))
    changes = {"model.name": model, "model.bits": 16, "data.held_out": 0, "grpo.steps": 1, "grpo.group_size": 2}
    changes |= {"grpo.prompts_per_step": 1, "grpo.max_prompt_tokens": 1200, "grpo.max_new_tokens": 900}
    (metrics,) = kit.train(kit.load_recipe("task.py", changes | ({"agent": agent} if agent else {})), "run").metrics
    assert [metrics[key] for key in ("forked", "tool_calls", "turns", "reward")] == [0, 2, 3, 0.5]
