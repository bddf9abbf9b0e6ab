"""`model.sampler` as a URL, and `kit serve`, as far as they go without vLLM. tests/gpu_path has the real server."""

import functools
import os
from pathlib import Path

import anyio
import httpx
import pytest

import kit
from kit.backends.sampling.server_key import made_key, make_key
from kit.backends.sampling.vllm_client import Client, Unavailable
from kit.backends.sampling.vllm_routes import OnlyGuardedRoutes
from kit.backends.served import Served
from kit.commands import serve
from kit.execution.scheduler import gather, run
from kit.planning.choice import choose_backend
from kit.support.errors import KitError, UsageError
from kit.support.gpu import GPUS
from tests import scripted
from tests.support import servers, tiny
from tests.support.families import picture
from tests.support.rehearsal import nvml
from tests.unit.data.test_images import TEMPLATE

URL, KEY = "http://127.0.0.1:8123", "short"
MODELS = 200, {"data": [{"id": "base", "max_model_len": 50}]}


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    nvml.install([GPUS["4090"]], assign=monkeypatch.setattr)


def served(name="qwen-gsm8k", **changes):
    return kit.load_recipe(name, {"model.sampler": URL} | {k.replace("__", "."): v for k, v in changes.items()})


@pytest.mark.parametrize("url", [URL, "https://gpu-2.lan", "http://[::1]:80/", "http://localhost:8000/v1"])
def test_a_url_is_the_plans_sampler(url):
    assert kit.plan(served(model__sampler=url), gpu="t4").as_json()["sampler"] == url


@pytest.mark.parametrize("url", [
    "http://me:hunter2@host:1", "http://hunter2@host", "http://host:1?key=hunter2", "http://host/hunter2", "hunter2",
    "host:8000", "ftp://host", "http://", "http://host:99999", "http://host:0", "http://[1.2]:1", "http://a\n",
    None, [],
])  # fmt: skip
def test_any_other_sampler_is_refused_and_not_quoted(url):
    with pytest.raises(UsageError, match="or a URL such as") as error:
        kit.Model("m", sampler=url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("name", "changes", "reason"), [
    ("qwen-gsm8k", {"model__lora": None, "model__bits": 16}, "full tuning"),
    ("t5-summary", {}, "encoder-decoder"),
    ("qwen-gsm8k", {"model__lora__rank": 513}, "up to 512"),
])  # fmt: skip
def test_what_a_server_cannot_sample_is_refused_by_the_plan(name, changes, reason):
    with pytest.raises(UsageError, match=reason):
        kit.plan(served(name, **changes), gpu="h100")


def test_images_are_refused_before_the_server_or_the_model_is_asked_for(recipe, monkeypatch):
    monkeypatch.setattr("kit.rendering.vision._extra_tokens", lambda source, prompt, size: 4)
    model = tiny.weightless("sighted", vision_config={"patch_size": 8})
    tiny.tokenizer(model, TEMPLATE)
    rows = [row | {"image": picture(0)} for row in tiny.ROWS]
    with pytest.raises(UsageError, match="prompts with images"):
        kit.train(recipe.replace({"model.name": model, "model.sampler": servers.free_url(), "data.source": rows}))


def test_the_trainer_keeps_no_cache():
    alone, beside = (kit.plan(served(model__sampler=sampler), gpu="4090").as_json() for sampler in ("auto", URL))
    assert beside["kv_cache_gib"] == 0 and beside["peak_gib"] == beside["update_peak_gib"] < alone["peak_gib"]
    assert beside["why_not_vllm"] is None


def test_a_missing_or_short_server_stops_a_run_before_the_model_loads(recipe):
    with pytest.raises(KitError, match=r"No vLLM server answers.*kit serve"):
        kit.train(recipe.replace({"model.sampler": servers.free_url(), "model.sampler_timeout": 0.2}), check=False)
    with servers.listening(lambda *_: MODELS) as server, pytest.raises(UsageError, match="context of 50"):
        kit.train(recipe.replace({"model.sampler": server.url}), "run", check=False)
    with servers.listening(lambda *_: (200, "hello")) as server, pytest.raises(UsageError, match="not a vLLM server"):
        Client(server.url, 1).first_contact()


def test_a_run_that_used_a_server_is_read_without_it(recipe, monkeypatch, no_charts):
    scripted.install(monkeypatch)
    run = kit.train(recipe.replace({"model.sampler": URL}), "run", check=False)
    choose, chosen = kit.planning.planner.choose_backend, []

    def noting(model, shape, gpu):
        chosen.append(isinstance(choose_backend(model, shape, gpu).backend, Served))
        return choose(model, shape, gpu)

    monkeypatch.setattr("kit.planning.planner.choose_backend", noting)
    kit.evaluate(run), kit.chat(run, "1 + 1"), kit.evaluate(run, changes={"model.sampler": URL})
    assert chosen == [False, False, True]


def test_failures_that_pass_are_retried_and_answers_are_kept():
    faults = [servers.DROP, (503, "busy"), (429, "later"), servers.HANG]

    def answer(_, body):
        return faults.pop(0) if faults and body["prompt"] else (200, body["prompt"])

    with servers.listening(answer) as server:
        client = Client(server.url, 60)

        async def attempt(prompt):
            impatient = prompt and faults == [servers.HANG]
            return await (Client(server.url, 1) if impatient else client).complete({"prompt": prompt, "max_tokens": 0})

        answers = run(gather, [client.retrying(functools.partial(attempt, prompt)) for prompt in range(2)])
    assert [each.json() for each in answers] == [0, 1]
    assert [sum(call.body["prompt"] == prompt for call in server.calls) for prompt in range(2)] == [1, 5]


@pytest.mark.parametrize("fault", [servers.DROP, servers.HANG, (500, "dead"), (404, "forgotten")])
def test_a_failure_that_stays_ends_in_an_error(fault):
    with servers.listening(lambda *_: fault) as server, pytest.raises(KitError, match="kept failing"):
        client = Client(server.url, 0.2)
        run(client.retrying, lambda: client.complete({"max_tokens": 1}))


def test_the_tries_are_counted_afresh_after_progress():
    client, tries = Client(URL, 1e-9), []

    async def attempt():
        tries.append(None)
        client.progress = min(len(tries), 5)
        raise Unavailable

    with pytest.raises(KitError):
        run(client.retrying, attempt)
    assert len(tries) == 7


def test_a_load_whose_answer_was_lost_counts():
    with servers.listening(lambda *_: (400, {"error": {"message": "'a' has already been loaded."}})) as server:
        run(Client(server.url, 60).load, "a", "folder")
    assert server.calls[0].body == {"lora_name": "a", "lora_path": "folder"}


def test_the_key_goes_in_a_header_past_any_proxy_and_into_no_message(monkeypatch):
    with servers.listening(lambda *_: MODELS) as server, servers.listening(lambda *_: (502, "")) as proxy:
        for name, value in {"VLLM_API_KEY": KEY, "http_proxy": proxy.url, "all_proxy": proxy.url}.items():
            monkeypatch.setenv(name, value)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        client = Client(server.url, 60)
        assert client.first_contact() == ("base", 50) and server.calls[0].key == f"Bearer {KEY}" and not proxy.calls
        for status, said in [(401, "Set VLLM_API_KEY"), (400, r"\[redacted\]\\x1b"), (307, "refused")]:
            server.answer = lambda *_, status=status: (status, {"error": {"message": f"{KEY}\x1b"}})
            with pytest.raises(UsageError, match=said):
                client.first_contact()
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    with pytest.raises(UsageError, match="only ASCII"):
        Client(URL, 1)


def test_serve_takes_its_arguments_from_the_recipe(gpu):
    recipe = served(model__lora__rank=20, model__memory_share=0.5)
    command = serve.command_for(recipe, extra=["--max-loras=9"])
    assert command.arguments[:2] == ["serve", kit.plan(recipe).backend.repository(recipe.model)]
    wanted = ["--host=127.0.0.1", "--port=8123", "--max-lora-rank=32", f"--max-model-len={recipe.grpo.context}"]
    assert {*wanted, "--dtype=bfloat16", "--gpu-memory-utilization=0.5"} <= set(command.arguments)
    assert command.arguments.index("--max-loras=9") > command.arguments.index("--max-loras=4")


def test_serve_quantises_a_model_that_the_trainer_quantises(gpu, recipe):
    for bits in (4, 16):
        arguments = serve.command_for(recipe.replace({"model.sampler": URL, "model.bits": bits})).arguments
        assert ("--quantization=bitsandbytes" in arguments) == (bits == 4)


@pytest.mark.parametrize(("name", "bits", "is_extended"), [("t4", 4, True), ("t4", 16, False), ("4090", 4, False)])
def test_serve_avoids_flashinfers_sampler_and_a_t4s_bfloat16(monkeypatch, name, bits, is_extended):
    monkeypatch.setattr(serve, "find_gpu", lambda: GPUS[name])
    command = serve.command_for(served(model__bits=bits))
    assert any("served_float16" in argument for argument in command.arguments) == is_extended
    assert command.environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_serve_leaves_loopback_only_when_told_to_and_with_a_key(gpu, monkeypatch):
    elsewhere = served(model__sampler="http://gpu-2.lan:8123")
    assert serve.command_for(elsewhere).host == "127.0.0.1"
    for host in ("0.0.0.0", "::", "", "gpu-2.lan", "127.0.0.1.lan"):
        with pytest.raises(UsageError, match="needs a key"):
            serve.command_for(elsewhere, host)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    command = serve.command_for(elsewhere, "0.0.0.0")
    assert command.host == "0.0.0.0" and KEY not in str(command)


def test_serve_makes_a_private_key_unless_it_is_given_one(gpu, monkeypatch, tmp_path, capsys):
    started, url = [], servers.free_url()
    recipe, port = served(model__sampler=url), httpx.URL(url).port
    monkeypatch.setattr(os, "execve", lambda _, arguments, environment: started.append((arguments, environment)))
    monkeypatch.setattr("kit.planning.descriptions.close_worker", lambda: None)
    monkeypatch.setattr("kit.backends.sampling.server_key.cache_folder", lambda: tmp_path)
    Path("keys").mkdir(0o755)
    for _ in range(2):
        serve.serve(recipe, None, [])
    old, key = (environment["VLLM_API_KEY"] for _, environment in started)
    assert old != key == made_key("127.0.0.1", port) and len(key) > 32
    assert key not in str(started[-1][0]) + str(capsys.readouterr())
    assert [path.stat().st_mode & 0o777 for path in (Path("keys"), *Path("keys").iterdir())] == [0o700, 0o600]
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    serve.serve(recipe, None, [])
    assert started[-1][1]["VLLM_API_KEY"] == KEY and made_key("127.0.0.1", port) == key


def test_a_made_key_goes_only_to_its_own_server_and_follows_a_restart(monkeypatch):
    with servers.listening(lambda *_: MODELS) as server, servers.listening(lambda *_: MODELS) as other:
        port = httpx.URL(server.url).port
        for client in (Client(server.url, 60), Client(f"http://localhost:{port}", 60)):
            for _ in range(2):
                key = make_key("127.0.0.1", port)
                client.first_contact()
                assert server.calls[-1].key == f"Bearer {key}"
        assert client._http().base_url.host == "127.0.0.1"
        Client(other.url, 60).first_contact()
        assert other.calls[0].key is None
        for host in ("gpu-2.lan", "127.0.0.1.lan", "127.0.0.2", "[::1]"):  # none is called
            assert "Authorization" not in Client(f"http://{host}:{port}", 60)._http().headers
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        Client(server.url, 60).first_contact()
        assert server.calls[-1].key == f"Bearer {KEY}"


@pytest.mark.parametrize(("root", "path", "is_open"), [
    ("", "/v1/models", True), ("", "/health", True), ("/api", "/api/v1/models", True),
    ("", "/adapters", False), ("/v1", "/v1/adapters", False),
])  # fmt: skip
def test_only_routes_that_the_key_guards_are_open(root, path, is_open):
    reached = []

    async def app(scope, *_):
        reached.append(scope["path"])

    scope = {"type": "http", "path": path, "root_path": root}
    anyio.run(OnlyGuardedRoutes(app), scope, None, lambda _: anyio.sleep(0))
    assert reached == [path] * is_open


@pytest.mark.parametrize("flag", ["--host", "--hos=::", "--port=1", "--api_key", "--api-key=x", "--grpc", "--hf-token"])
def test_serve_passes_on_nothing_that_undoes_that(gpu, flag):
    with pytest.raises(UsageError, match="Leave out"):
        serve.command_for(served(), extra=[flag])


def test_serve_refuses_a_front_end_that_its_middleware_cannot_guard(gpu, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(UsageError, match="Unset VLLM_USE_RUST_FRONTEND"):
        serve.command_for(served())


def test_serve_says_what_it_lacks(cli, gpu, monkeypatch):
    assert "--set model.sampler=http" in cli("serve", "qwen-gsm8k").err
    with servers.listening(None) as taken:
        assert "Cannot listen on port" in cli("serve", "qwen-gsm8k", "--set", f"model.sampler={taken.url}").err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs an NVIDIA GPU" in cli("serve", "qwen-gsm8k", "--set", f"model.sampler={URL}", "--", "--seed=1").err
