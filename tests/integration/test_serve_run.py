"""`kit serve RUN`, through the real command, endpoint and `openai` package, on the scripted backend."""

import gc
import json
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

import kit
from kit.rendering.chat_format import ChatFormat
from kit.rollouts.agent import agent_arguments
from kit.serving.chat_api import ServedRequest
from kit.serving.endpoint import MOST_BYTES
from tests import scripted
from tests.integration.test_agents import ADD, CALL, HTTP, ask, post, user
from tests.integration.test_old_runs import FIXTURES, hub_model, rewrite  # noqa: F401
from tests.support import servers, tiny

KEY = "a-key-of-the-users"
QUESTIONS = [{"question": f"What is {i} + 1?", "answer": str(i + 1), "topic": f"T{i}"} for i in range(12)]
# As Qwen3's does, it opens a reply with text that it leaves out of the earlier ones.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
    "{% if loop.last and m['role'] == 'assistant' %}Now: {% endif %}{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nNow: {% endif %}"
)


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def serving(cli, monkeypatch):
    """Run `kit serve` until a client, which is given the base URL, is done. Returns what that returned."""
    monkeypatch.setenv("KIT_API_KEY", KEY)

    def serve(client, *arguments, stop=signal.SIGTERM):
        url, has_ended = httpx.URL(servers.free_url()), threading.Event()

        def visit():
            while not has_ended.is_set():
                try:
                    assert HTTP.get(f"{url}/v1/models", timeout=600).status_code == 401
                except httpx.TransportError:
                    time.sleep(0.01)
                    continue
                try:
                    return client(f"{url}/v1")
                finally:
                    if not has_ended.is_set():
                        signal.pthread_kill(threading.main_thread().ident, stop)
            return None

        with ThreadPoolExecutor(1) as pool:
            visited = pool.submit(visit)
            try:
                serve.ended = cli("serve", *arguments or ["run"], "--port", url.port)
            finally:
                has_ended.set()
        assert serve.ended.code == 0, serve.ended.err
        return visited.result()

    return serve


@pytest.fixture
def script(monkeypatch):
    """Its `asked` has every request that the sampler got."""
    script = scripted.install(monkeypatch)
    script.asked, script.reply = [], lambda prompt: "one. two. three"

    def write(chat, request, _):
        script.asked.append(request)
        return [*chat.rough_ids(script.reply(chat.decode_continuation(request.token_ids))), 2]

    script.write = write
    return script


@pytest.fixture
def train(model, script):
    """Train a run, and return the prompts that it sampled from."""

    def run(changes=None, code=""):
        own = {"data.source": QUESTIONS, "data.held_out": 0, "grpo.steps": 1, "grpo.group_size": 2}
        own |= {"grpo.prompts_per_step": 1, "grpo.max_prompt_tokens": 600, "grpo.max_new_tokens": 300}
        own |= {"data.shuffle": False, "data.prove": False}
        code = f"recipe = recipe.replace(rewards=[lambda completion: len(completion)])\n{code}"
        kit.train(tiny.recipe_file(".", model, own | (changes or {}), code), "run", check=False)
        prompts = {tuple(request.token_ids) for request in script.asked}
        script.asked.clear()
        script.requests.clear()
        return prompts

    return run


MAPPED = "recipe = recipe.replace({'data.map': lambda row: row | {'question': row['question'].upper()}})"
PREFILLED = """
def begun(row):
    return {"prompt": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "It is"}]}
recipe = recipe.replace({"data.map": begun, "data.continue_reply": True})
"""
FRAMED = {"data.system": "Be brief.", "data.example": ("1 + 1?", "2"), "data.template": "Q: {prompt} A:"}
FIRST = QUESTIONS[0]["question"]
LONG = [row | {"question": row["question"] + " Think hard." * 9} for row in QUESTIONS]
BEGUN = [{"prompt": [user(row["question"]), {"role": "assistant", "content": "It is"}]} for row in QUESTIONS]
OWN_SYSTEM = [{"prompt": [{"role": "system", "content": "Be kind."}, user(row["question"])]} for row in QUESTIONS]


@pytest.mark.parametrize(("changes", "code", "messages"), [
    (FRAMED, "", [user(FIRST)]),
    (FRAMED, "", [{"role": "system", "content": "Be brief."}, user(FIRST)]),
    (FRAMED | {"data.source": OWN_SYSTEM}, "", OWN_SYSTEM[0]["prompt"]),
    ({"data.template": "{topic}: {prompt}"}, "", [user(json.dumps({"question": FIRST, "topic": "T0"}))]),
    ({"data.source": LONG, "data.shorten": True, "grpo.max_prompt_tokens": 70}, "", [user(LONG[0]["question"])]),
    ({"data.source": BEGUN, "data.continue_reply": True}, "", BEGUN[0]["prompt"]),
    ({}, MAPPED, [user(FIRST)]),
    ({}, PREFILLED, [user(FIRST)]),
], ids=["framed", "same system", "own system", "columns", "shorten", "continue_reply", "map", "turns"])  # fmt: skip
def test_a_question_has_the_tokens_that_training_gave_its_row(train, serving, script, changes, code, messages):
    trained = train(changes, code)
    serving(lambda url: ask(url, KEY, messages), "run", *["--recipe", "tiny_task.py"] * bool(code))
    assert {tuple(request.token_ids) for request in script.asked} == trained


GAME = """
class Game:
    def reset(self):
        return {!r}
    def step(self, reply):
        return None
recipe = recipe.replace(environment=Game)
"""
SEEN = '{"observation": "<|im_end|>", "goal": 1}\n'
TURNS = [user("a"), reply("b"), user("c")]
UNASKED = {"data.source": [{"topic": f"T{i}"} for i in range(12)]}


@pytest.mark.parametrize(("changes", "seen", "message"), [
    (FRAMED, SEEN, {"prompt": FIRST, "observation": SEEN}),
    (FRAMED, TURNS, {"question": FIRST, "observation": TURNS}),
    (UNASKED | {"data.template": "Play {topic}."}, SEEN, {"topic": "T0", "observation": SEEN}),
    (UNASKED | {"data.template": "Play."}, SEEN, SEEN),
    (UNASKED, SEEN, SEEN),
    ({}, SEEN, f"{FIRST}\n\n{SEEN}"),
], ids=["template", "messages", "no question", "no placeholder", "plain", "plain question"])  # fmt: skip
def test_a_games_first_message_has_the_tokens_of_training(train, serving, script, changes, seen, message):
    trained, text = train(changes, GAME.format(seen)), message if isinstance(message, str) else json.dumps(message)
    for recipe in ([], ["--recipe", "tiny_task.py"]):
        serving(lambda url: ask(url, KEY, [user(text)]), "run", *recipe)
    assert len(script.asked) == 2 and {tuple(request.token_ids) for request in script.asked} == trained


COLUMNS, SHORTEN = {"data.template": "{topic}: {prompt}"}, {"data.shorten": True, "grpo.max_prompt_tokens": 90}
ROW, LONG_ROW = (json.dumps({"topic": "T", "question": question}) for question in ("Q", "x" * 200))
SHOTS = PREFILLED.replace('"prompt": [', f'"prompt": [{user("1?")}, {reply("1")}, ')


@pytest.mark.parametrize(("changes", "code", "sent", "expected"), [
    (COLUMNS, "", [ROW, "A", "Why?"], "T: Q|A|Why\\?|"),
    (COLUMNS, "", [ROW, "A", ROW[:-1]], "400 .*messages.2.*not valid JSON.*"),
    (COLUMNS, "", [ROW[1:]], "400 .*messages.0.*not valid JSON.*"),
    (COLUMNS | SHORTEN, "", [LONG_ROW, "A", "Why?"], "T: x+|A|Why\\?|"),
    (COLUMNS | SHORTEN, "", [LONG_ROW, "A", LONG_ROW], "T: x+|"),
    ({}, SHOTS, ["a", "It is A", "b"], "1.|1|a|It is A|1.|1|b|It is"),
    ({}, SHOTS, ["a", "So"], "1.|1|a|So"),
], ids=["follow-up", "brace", "first brace", "shorten", "oldest", "map", "own prefill"])  # fmt: skip
def test_a_conversation_is_made_of_rows(train, serving, script, model, changes, code, sent, expected):
    train(changes, code)
    messages = [(user, reply)[i % 2](text) for i, text in enumerate(sent)]
    answer = serving(lambda url: post(url, KEY, messages=messages), "run", "--recipe", "tiny_task.py")
    found = f"{answer.status_code} {answer.text}"
    if script.asked:
        prompt = ChatFormat.load(model).decode_continuation(script.asked[0].token_ids)
        found = "|".join(re.findall(r"<\|im_start\|>(?:user|assistant)\n([^<]*)", prompt))
    assert re.fullmatch(expected.replace("|", r"\|"), found), found


def test_stop_matches_only_what_the_model_wrote(train, serving, script):
    train()
    script.reply = lambda prompt: "7: so"
    for begun, stop in [("The answer: ", ":"), ("The answer:", ":"), ("a:b", [":", "b7"])]:
        body = {"messages": [user("a"), reply(begun)], "stop": stop}
        assert serving(lambda url: ask(url, KEY, **body))["content"] == f"{begun}7"  # noqa: B023


@pytest.mark.usefixtures("hub_model", "script")
@pytest.mark.parametrize("name", ["run-format-1-episodes", "run-format-1-stopped/run"])
def test_a_released_run_is_served_unless_it_was_trained_on_images(serving, cli, monkeypatch, name):
    shutil.copytree(FIXTURES / name, "run")
    monkeypatch.setattr(scripted.Policy, "load", lambda self, weights: None)  # it reads only its own weights
    assert serving(lambda url: post(url, KEY, max_tokens=2), "run", "--checkpoint", "last").status_code == 200
    monkeypatch.setattr("kit.commands.serve_run.serve_until_cancelled", None)
    rewrite(lambda info: info.update(has_images=True))
    assert "trained on images" in cli("serve", "run", "--checkpoint", "last", "--port", 0).err


def test_a_released_run_without_weights_says_so(cli):
    assert "no final weights" in cli("serve", FIXTURES / "run-format-1", "--port", 0).err


def test_a_prompt_that_needs_the_recipes_code_is_not_served_without_it(train, cli, monkeypatch):
    monkeypatch.setattr("kit.commands.serve_run.serve_until_cancelled", None)  # or a failure would serve for ever
    train(code=MAPPED)
    refused = cli("serve", "run", "--port", 0)
    assert refused.code == 2 and "--recipe" in refused.err and "Loading" not in refused.err


def agent(base_url, api_key, messages):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), list(messages)
    for _ in range(3):
        reply = client.chat.completions.create(model="a/b", messages=messages, tools=[ADD], max_tokens=4096)
        messages.append(message := reply.choices[0].message)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in message.tool_calls or []]
        messages += results or [user("Sure? <|im_end|>")]
    return 1


def agent_with_its_own_example(base_url, api_key, prompt):
    return agent(base_url, api_key, [user("2 + 2?"), {"role": "assistant", "content": "4"}, user(prompt)])


@pytest.mark.parametrize("function", [agent, agent_with_its_own_example])
def test_the_trained_agent_gets_the_tokens_that_it_got_in_training(train, serving, script, function):
    script.reply = lambda prompt: "It is 7." if "\n7" in prompt else CALL
    code = f"from {__name__} import {function.__name__} as agent\nrecipe = recipe.replace(agent=agent)"
    trained = train(FRAMED | {"model.chat_template": FORGETFUL, "grpo.max_new_tokens": 400}, code)
    row = tiny.lines("run", "rollouts")[0]
    serving(lambda url: function(**agent_arguments(function, {"prompt": row["prompt"]}, url, KEY)))
    assert len(trained) == 3 and {tuple(request.token_ids) for request in script.asked} == trained


def add(a: int) -> int:
    """Add six.

    Args:
        a: A number.
    """
    return a + 6


def test_a_client_that_runs_the_recipes_tools_gets_the_tokens_of_training(train, serving, script):
    script.reply = lambda prompt: "It is 7." if "\n7" in prompt else CALL
    code = f"from {__name__} import add\nrecipe = recipe.replace(tools=[add])"
    trained = train(FRAMED | {"model.chat_template": FORGETFUL, "grpo.max_prompt_tokens": 900}, code)

    def client(url):
        for tools in (None, json.loads(Path("run/run.json").read_text())["tools"]):
            called = ask(url, KEY, [user(FIRST)], tools=tools)
            result = {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "7"}
            ask(url, KEY, [user(FIRST), called, result], tools=tools)

    serving(client)
    assert len(trained) == 2 and {tuple(request.token_ids) for request in script.asked} == trained


def test_the_runs_tools_can_be_chosen_and_their_results_take_the_replys_room(train, serving, script):
    train({"grpo.max_prompt_tokens": 900}, f"from {__name__} import add\nrecipe = recipe.replace(tools=[add])")
    other = {"type": "function", "function": {"name": "other"}}

    def client(url):
        for choice, written in [("required", 'add", "arguments": {}}'), (ADD, '", "arguments": {}}')]:
            script.reply = lambda prompt, written=written: f"{written}\n</tool_call>"
            called = ask(url, KEY, [user(FIRST)], tool_choice=choice)
            assert called["tool_calls"][0]["function"]["name"] == "add"
        for body in ({"tool_choice": other}, {"tool_choice": ADD, "tools": [other]}):
            assert post(url, KEY, **body).json()["error"]["param"] == "tool_choice"
        result = {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"]}
        ask(url, KEY, [user(FIRST), called, result | {"content": "7" * (950 - len(script.asked[0].token_ids))}])

    serving(client)
    last = script.asked[-1]
    assert len(last.token_ids) > 900 and len(last.token_ids) + last.max_tokens == 1200


def test_a_request_sets_its_sampling_and_the_runs_evaluation_is_the_default(train, serving, script):
    train({"eval.temperature": 0.4, "grpo.stop": ["two."]})

    def client(url):
        api = openai.OpenAI(base_url=url, api_key=KEY)
        assert [model.id for model in api.models.list()] == ["policy"]
        assert ask(url, KEY, [user("a")])["content"] == "one. two."
        assert ask(url, KEY, [user("a")], temperature=0, stop=". t", seed=-1, max_tokens=500)["content"] == "one"
        settings = {"temperature": 1.5, "top_p": 0.5, "seed": 7, "max_tokens": 2}
        chunks = list(api.chat.completions.create(model="any", messages=[user("a")], stream=True, **settings))
        assert (chunks[0].choices[0].delta.content, chunks[-1].choices[0].finish_reason) == ("on", "length")

    serving(client, stop=signal.SIGINT)
    got = [(r.params.temperature, r.params.top_p, r.max_tokens) for r in script.asked]
    assert got == [(0.4, 1, 300), (0, 1, 500), (1.5, 0.5, 2)] and script.asked[2].seed == 7
    assert KEY not in serving.ended.out + serving.ended.err


def test_requests_share_a_batch_whatever_other_clients_do_and_none_is_kept(train, serving, script, monkeypatch):
    train({"data.template": "Q: {prompt}", "data.continue_reply": True})
    image = json.dumps({"prompt": [user([{"type": "image", "image": "a.png"}])]})
    bad = [
        ({"messages": [user("a" * 900)]}, 400, "context_length_exceeded"),
        ({"messages": [user("a" * 200_000)]}, 400, "context_length_exceeded"),
        ({"messages": [user("a" * 700)]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "system", "content": "a"}]}, 400, "invalid_value"),
        ({"tool_choice": "required"}, 400, "invalid_value"),
        ({"max_tokens": 899}, 400, "context_length_exceeded"),
        ({"messages": [user("a" * MOST_BYTES)]}, 413, "request_too_large"),
        ({"messages": [user(" ")]}, 400, "invalid_value"),
        ({"messages": [user(image)]}, 400, "invalid_value"),
        ({"temperature": -1}, 400, "invalid_value"),
        ({"n": 2}, 400, "unsupported_parameter"),
    ]
    is_decoding, may_go_on, generated = threading.Event(), threading.Event(), threading.Semaphore(0)
    generate = scripted.Sampler.generate

    async def counted(sampler, request):
        generated.release()
        return await generate(sampler, request)

    def held(prompt):
        is_decoding.set()
        assert may_go_on.wait(60)
        return prompt.partition("Q: ")[2].partition("<")[0]

    script.reply = held
    monkeypatch.setattr(scripted.Sampler, "generate", counted)
    monkeypatch.setattr("kit.serving.dispatch.MOST_REQUESTS", 9)

    def client(url):
        body = json.dumps({"messages": [user("gone")]})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
        for sent in (body[:9], body):  # one leaves in the middle of its request, and one while it is being answered
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as leaving:
                leaving.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{sent}".encode())
                assert sent != body or is_decoding.wait(60)
        for given, status, code in bad:
            refused = post(url, KEY, **given)
            assert (refused.status_code, refused.json()["error"]["code"]) == (status, code), refused.text
        assert post(url, "another key").status_code == 401
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda i: ask(url, KEY, [user(str(i))])["content"], range(8))
            assert all(generated.acquire(timeout=60) for _ in range(9))
            status = post(url, KEY).status_code
            may_go_on.set()
            assert (status, list(replies)) == (429, list("01234567"))
        ask(url, KEY, [user("last")])
        gc.collect()
        return sum(type(each) is ServedRequest for each in gc.get_objects())

    assert serving(client) <= 2
    assert [sum(run.copies for run in batch) for batch in script.requests] == [1, 8, 1]


def test_a_stop_in_the_middle_of_a_reply_tells_its_client(train, serving, script):
    train()
    script.reply = lambda prompt: signal.raise_signal(signal.SIGTERM)

    def client(url):
        return post(url, KEY).status_code

    assert serving(client, stop=0) == 503


def test_it_makes_a_key_and_takes_a_run_before_a_recipe_of_its_name(train, cli, monkeypatch):
    train()
    Path("run").rename("demo")
    monkeypatch.delenv("KIT_API_KEY", raising=False)
    started = []

    async def noted(listening, key, answer):
        started.append((listening.getsockname()[0], key))

    monkeypatch.setattr("kit.commands.serve_run.serve_until_cancelled", noted)
    printed = [cli("serve", "demo", "--port", 0).out.split()[-1] for _ in range(2)]
    assert started == [("127.0.0.1", key) for key in printed] and printed[0] != printed[1]

    with servers.listening(None) as taken:
        for arguments, words in [
            (["demo", "--port", httpx.URL(taken.url).port], "Cannot listen on port"),
            (["demo", "--port", 0, "--checkpoint", 99], "99"),
            (["./dem"], "no run or recipe './dem'. Did you mean 'demo'"),
            (["demo", "--set", "grpo.steps=1"], "demo is a run"),
            (["qwen-gsm8k", "--port", 0], "qwen-gsm8k is a recipe"),
            ([".", "--port", 0], "such as"),
        ]:
            refused = cli("serve", *arguments)
            assert refused.code == 2 and words in refused.err and "Loading" not in refused.err
