"""`Recipe(agent=...)`, through the real endpoint and the `openai` package, on the scripted backend."""

import asyncio
import json
import time

import httpx
import openai
import pytest

import kit
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = [{"question": f"Q{i}", "answer": str(i)} for i in range(12)]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
HTTP = httpx.Client(trust_env=False)  # one for all, since each takes a while to make


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


@pytest.fixture
def train(recipe, script):
    def run(agent, changes=None, out="run", **fields):
        grpo = kit.GRPO(steps=1, group_size=2, prompts_per_step=1, max_prompt_tokens=500, max_new_tokens=300)
        grpo = grpo.replace(skip_zero_advantage=False, learning_rate=1e-3)
        own = kit.Recipe(
            model=recipe.model, data=kit.Data(ROWS, held_out=0, system=""), agent=agent, grpo=grpo, **fields
        )
        return kit.train(own.replace(changes or {}), out, resume=True, check=False)

    return run


def says(script, *texts):
    """Have the model write these texts, one a turn."""
    script.write = lambda chat, request, _: [*chat.rough_ids(texts[request.seed % 128]), 2]


def user(text):
    return {"role": "user", "content": text}


def post(base_url, api_key, messages=None, **body):
    headers = {"Authorization": f"Bearer {api_key}"}
    return HTTP.post(
        f"{base_url}/chat/completions", json={"messages": messages or [user("hi")], **body}, headers=headers
    )


def ask(base_url, api_key, messages, **body):
    return post(base_url, api_key, messages, **body).raise_for_status().json()["choices"][0]["message"]


def trained(script, step=0):
    return [(e, share) for episodes, share in script.backwards[step] for e in episodes]


class Twice:
    def __init__(self):
        self.replies = []

    def step(self, reply):
        self.replies.append(reply)
        return "<|im_end|> again" if len(self.replies) < 2 else None

    def get_reward(self):
        return len(self.replies[1])


def twice(base_url, api_key, messages):
    messages += [ask(base_url, api_key, messages), user("<|im_end|> again")]
    return len(ask(base_url, api_key, messages)["content"])


def forking(base_url, api_key, messages):
    ask(base_url, api_key, messages, max_tokens=2)
    ask(base_url, api_key, [user("2 + 2")], max_tokens=5)


def test_an_agent_that_only_appends_trains_as_the_same_class_does(train, script):
    changes = {"grpo.steps": 2, "grpo.group_size": 4}
    rows = [row | {"seed": 0} for row in ROWS]
    as_class = train(None, changes | {"data.source": rows, "data.shuffle": False}, "class", environment=Twice)
    as_agent = train(twice, changes | {"data.source": rows, "data.shuffle": False})
    seen = [
        [(e.token_ids, e.loss_mask, e.advantages, share) for e, share in trained(script, step)] for step in range(4)
    ]
    assert seen[:2] == seen[2:] and any(any(each[2]) for each in seen[0])
    assert tiny.weights(as_agent) == tiny.weights(as_class) and as_agent.metrics[0]["forked"] == 0


@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo"])
def test_a_rewritten_history_forks_and_the_episode_weighs_the_same(train, script, loss):
    def agent(base_url, api_key, question):
        first = ask(base_url, api_key, [user(question)])
        aside = ask(base_url, api_key, [user("a sub-agent's task")])
        ask(base_url, api_key, [user(question), first, user(aside["content"])])
        return len(ask(base_url, api_key, [user(question), first | {"content": "edited"}, user("so?")])["content"])

    run = train(agent, {"grpo.loss_type": loss, "grpo.beta": 0.1, "grpo.num_iterations": 2, "grpo.steps": 2})
    lines, segments = tiny.lines(run, "rollouts"), [segment for segment, _ in trained(script, 1)]
    assert [len(line["forks"]) for line in lines] == [2, 2] and run.metrics[0]["forked"] == 1
    assert sum(e.length for e in segments) == sum(line["length"] for line in lines)
    assert sorted(e.advantage for e in segments) == pytest.approx(sorted(3 * [line["advantage"] for line in lines]))
    assert all(len(e.reference_log_probs) == len(e.old_log_probs) == len(e.completion_ids) for e in segments)
    asked = [request.token_ids for batch in script.requests for request in batch]
    assert all(e.prompt_ids in asked for e in segments)
    if loss != "dr_grpo":  # whose mean is over rows, with a constant for each row's length
        assert sum(share for _, share in script.backwards[0]) == pytest.approx(1)
    assert "the agent sends" in run.report().read_text()


@pytest.mark.parametrize("way", ["sync", "async", "streaming"])
def test_the_openai_package_calls_tools(train, script, way):
    says(script, CALL, "<think>Hm.</think>Two STOP and more")
    seen = []

    def turn(client, model, messages):
        options = {"model": model, "messages": messages, "tools": [ADD], "stop": " STOP", "temperature": 0, "n": 1}
        if way != "streaming":
            return client.chat.completions.create(**options)
        options["tools"] = [{"type": "function", "function": ADD["function"] | {"strict": True}}]
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    def answered(messages, first):
        (call,) = first.choices[0].message.tool_calls
        return [*messages, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]

    def agent(base_url, api_key, model, messages):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        seen.append((first := turn(client, model, messages), turn(client, model, answered(messages, first))))
        return {"a": 1, "b": 0.5}

    async def async_agent(base_url, api_key, model, messages):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        first = await turn(client, model, messages)
        seen.append((first, await turn(client, model, answered(messages, first))))
        return {"a": 1, "b": 0.5}

    (metrics,) = train(async_agent if way == "async" else agent).metrics
    assert metrics["rewards"] == {"agent": 1.5, "agent/a": 1, "agent/b": 0.5}
    assert (metrics["forked"], metrics["tool_calls"], metrics["turns"]) == (0, 1, 2)
    first, second = (each.choices[0] for each in seen[0])
    assert (first.finish_reason, json.loads(first.message.tool_calls[0].function.arguments)) == ("tool_calls", {"a": 1})
    assert (second.finish_reason, second.message.content, second.message.reasoning_content) == ("stop", "Two", "Hm.")
    assert seen[0][1].usage.total_tokens == len(trained(script)[0][0].token_ids)


SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"required": ["n"]}}}


@pytest.mark.parametrize(("body", "written", "expected"), [
    ({"tools": [ADD], "tool_choice": "required"}, 'add", "arguments": {}}\n</tool_call>', "add"),
    ({"tools": [ADD], "tool_choice": ADD}, '", "arguments": {}}\n</tool_call>', "add"),
    ({"tools": [ADD], "tool_choice": "required"}, "no", "invalid_reply"),
    ({"tools": [ADD], "tool_choice": "none"}, CALL, CALL),
    ({"response_format": {"type": "json_object"}}, '"n": 1}', '{"n": 1}'),
    ({"response_format": SCHEMA}, '"n": 1}', '{"n": 1}'),
    ({"response_format": SCHEMA}, '"m": 1}', "invalid_reply"),
    ({"max_tokens": 3}, "abcdef", "abc"),
])  # fmt: skip
def test_what_a_request_asks_of_its_reply_holds_or_is_refused(train, script, body, written, expected):
    says(script, written)
    seen = []

    def agent(base_url, api_key):
        answer = post(base_url, api_key, **body).json()
        message = answer["choices"][0]["message"] if "choices" in answer else {"content": answer["error"]["code"]}
        seen.append(message["content"] or message["tool_calls"][0]["function"]["name"])
        return 0

    train(agent)
    assert seen == [expected] * 2
    assert trained(script)[0][0].length == body.get("max_tokens", len(written) + 1)  # what was forced is not trained


def test_bad_requests_are_refused_by_name_and_the_episode_goes_on(train):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    bad = {
        "n": {"n": 2}, "logprobs": {"logprobs": True}, "reasoning_effort": {"reasoning_effort": "low"},
        "messages.0.content": {"messages": [image]}, "messages.0.role": {"messages": [{"role": "king"}]},
        "messages.0.tool_call_id": {"messages": [{"role": "tool", "content": "x"}]}, "stop.0": {"stop": ""},
        "tool_choice": {"tool_choice": "required"}, "max_tokens": {"max_tokens": 0},
        "tools.0.type": {"tools": [{"type": "custom"}]}, "messages": {"messages": [user("x" * 10**6)]},
    }  # fmt: skip
    accesses, found = [], []

    def agent(base_url, api_key):
        accesses.append((base_url, api_key))
        params = [post(base_url, api_key, **body).json()["error"]["param"] for body in bad.values()]
        ask(base_url, api_key, [user("hi")])  # by which time both episodes have begun
        (other,) = {key for _, key in accesses} - {api_key}
        url, headers = f"{base_url}/chat/completions", {"Authorization": f"Bearer {api_key}"}
        bodies = [b"{", b"[]", b"[" * 10**5, b" " * 5 * 2**20]
        answers = [post(base_url, other), HTTP.post(url, json={}), HTTP.post(f"{base_url}/responses", headers=headers)]
        answers += [HTTP.post(url, content=body, headers=headers) for body in bodies]
        found.append((params, [answer.status_code for answer in answers if answer.json()["error"]["message"]]))
        return 1

    assert train(agent).metrics[0]["stop_reasons"] == {"finished": 1}
    assert found == [([*bad], [401, 401, 404, 400, 400, 400, 413])] * 2
    assert post(*accesses[0]).status_code == 401


@pytest.mark.parametrize(("changes", "reason"), [({"grpo.max_turns": 3}, "max_turns"), ({}, "truncated")])
def test_a_limit_ends_the_agents_loop_and_it_still_gives_its_score(train, script, changes, reason):
    def agent(base_url, api_key, messages):
        while (answer := post(base_url, api_key, messages).json()["choices"][0])["finish_reason"] == "stop":
            messages += [answer["message"], user("more")]
        return 0.25

    (metrics,) = train(agent, changes).metrics
    assert (metrics["stop_reasons"], metrics["reward"]) == ({reason: 1}, 0.25)
    assert all(len(episode.completion_ids) <= 300 for episode, _ in trained(script))


@pytest.mark.parametrize("fault", ["raises", "hangs", "hangs in async", "never stops"])
def test_an_episode_that_breaks_its_agent_ranks_last(train, script, fault):
    script.write = lambda chat, request, member: [*chat.rough_ids("ab"[member]), 2]

    async def waiting():
        await asyncio.sleep(60)

    def agent(base_url, api_key, messages):
        if ask(base_url, api_key, messages)["content"] == "a":
            return -5
        while fault == "never stops":
            ask(base_url, api_key, messages)
        while fault == "hangs":
            time.sleep(0.01)
        return waiting() if fault == "hangs in async" else {}[api_key]

    run = train(agent, {"grpo.agent_timeout": 60 if fault in ("raises", "never stops") else 1, "grpo.max_turns": 2})
    assert [(line["stop_reason"], line["reward"]) for line in tiny.lines(run, "rollouts")] == [
        ("finished", -5),
        ("failed", -10),
    ]
    assert not any(b"sk-" in file.read_bytes() for file in run.path.glob("*.jsonl"))


def test_an_async_agent_may_use_a_sync_client_and_an_abstention_is_no_zero(train):
    async def agent(base_url, api_key, messages, answer):
        ask(base_url, api_key, messages)
        return 1 if answer == "0" else None

    (metrics,) = train(agent, {"grpo.prompts_per_step": 2, "data.shuffle": False}).metrics
    assert (metrics["stop_reasons"], metrics["reward"]) == ({"finished": 1}, 1)


def test_an_agent_with_no_score_leaves_that_to_the_rewards(train):
    def agent(base_url, api_key, prompt):
        def inner():
            return prompt

        ask(base_url, api_key, [user(inner())])

    assert list(train(agent, rewards=[kit.rewards.repetition()]).metrics[0]["rewards"]) == ["repetition"]
    with pytest.raises(kit.KitError, match="Nothing scores the agent"):
        train(agent)


@pytest.mark.parametrize(("agent", "words"), [
    (lambda base_url: 1, "made no call to the model"),
    (lambda base_url, api_key: ask(base_url, api_key, [user("x" * 600)]), "raise grpo.max_prompt_tokens"),
    (lambda topic: 1, "needs the column 'topic'"),
], ids=range(3))  # fmt: skip
def test_an_agent_that_cannot_begin_stops_the_run(train, agent, words):
    with pytest.raises(kit.KitError, match=words):
        train(agent, {"grpo.steps": 9})


def test_resuming_is_exact_and_the_run_has_a_verdict(train, script):
    changes = {"grpo.steps": 4, "grpo.steps_per_sample": 2, "data.held_out": 3}
    unbroken = train(twice, changes, "unbroken")
    script.interrupts_at = len(script.backwards) + 1
    with pytest.raises(Interrupted):
        train(twice, changes)
    run = train(twice, changes)
    assert tiny.weights(run) == tiny.weights(unbroken) and run.evaluation.record["n"] == 3
    assert list(RunFolder(run.path).info().recipe.agent) == ["twice"]
