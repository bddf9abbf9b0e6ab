"""The real `vllm serve` on loopback, as `kit serve` starts it. Faults come from a proxy in front of it."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

import kit
from kit.backends.sampling.server_key import made_key
from kit.backends.sampling.vllm_client import Client
from kit.commands.loaded_model import load_model
from kit.commands.preflight import prepare
from kit.core.protocols import Request, SamplingParams
from kit.execution.scheduler import gather, run
from kit.planning.planner import plan_to_run
from kit.support.env_vars import cache_folder
from kit.support.errors import KitError, UsageError
from tests import scripted
from tests.support import servers, tiny

pytestmark = [pytest.mark.only_on("4090"), pytest.mark.slow]


def key_of(server):
    return made_key(server.base_url.host, server.base_url.port)


def new_process_environment():
    """Nothing that the rehearsal in this process has set."""
    ours = ("UNSLOTH", "VLLM", "ACC", "TRITON")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("server"), servers.free_url()
    file, log = tiny.recipe_file(folder, model, {"model.sampler": url, "grpo.max_new_tokens": 44}), folder / "log"
    command = [sys.executable, "-m", "tests.support.rehearsal", "4090", "serve", file]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=new_process_environment(), cwd=folder, stdout=output, stderr=output)
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
                time.sleep(0.5)
            http.headers["Authorization"] = f"Bearer {key_of(http)}"
            yield http
        assert key_of(http) not in log.read_text()
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture
def proxy(server):
    def passed_on(route, body):
        answer = server.request("POST" if body else "GET", f"/v1/{route}", json=body)
        return answer.status_code, answer.json() if answer.text.startswith("{") else answer.text

    with servers.listening(passed_on) as listener:
        listener.passed_on = passed_on
        yield listener


@pytest.fixture
def served(recipe, proxy):
    return recipe.replace({"model.sampler": proxy.url})


def loaded(recipe):
    prepared = prepare(plan_to_run(recipe))
    return load_model(prepared.plan, prepared.chat)


def adapters_on(server):
    return [entry["id"] for entry in server.get("/v1/models").json()["data"][1:]]


def is_sampling(route, body):
    return route == "completions" and body["max_tokens"] > 1


def test_a_tiny_model_learns_on_two_cpu_processes_that_share_the_server(server, model):
    changes = {"model.sampler": str(server.base_url), "grpo.steps": 5, "grpo.lr_scheduler_type": "constant"}
    changes |= {"data.source": [{"prompt": f"{i} + 1", "tied": False} for i in range(10, 40)], "data.held_out": 0}
    # One token from among a few likely ones, so that a few small steps are enough.
    changes |= {"grpo.prompts_per_step": 2, "grpo.group_size": 16, "grpo.max_new_tokens": 1, "grpo.temperature": 0.3}
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher.append(f"--master-port={httpx.URL(servers.free_url()).port}")
    command = [sys.executable, "-m", *launcher, "-m", "kit", "train", tiny.recipe_file(".", model, changes)]
    environment = new_process_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*command, "--out=run", "--no-check"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]

    rewards = [line["reward"] for line in kit.Run("run").metrics]
    assert statistics.fmean(rewards[-2:]) > statistics.fmean(rewards[:2]) + 0.1  # it levels off near 0.79
    assert not adapters_on(server) and not any((cache_folder() / "adapters").iterdir())
    assert not any(key_of(server).encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_nothing_but_health_answers_without_the_key(server, model):
    assert Client(str(server.base_url), 60).first_contact().name == str(model)
    with httpx.Client(base_url=server.base_url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for route in ("models", "completions", "load_lora_adapter", "unload_lora_adapter"):
            assert stranger.post(f"/v1/{route}", json={}).status_code == 401
        for route in ("adapters", "invocations", "tokenize", "scale_elastic_ep", "metrics", "docs"):
            answer = stranger.post(f"/{route}", json={})
            assert answer.status_code == 404 and "kit serve" in answer.text
        asking = {"Origin": "http://localhost:1", "Access-Control-Request-Method": "POST"}
        assert stranger.options("/v1/load_lora_adapter", headers=asking).status_code == 400


def test_it_samples_as_asked_from_the_weights_as_they_are(served, proxy, monkeypatch):
    model = loaded(served)
    policy, sampler, prompt = model.policy, model.sampler, list(range(5, 75))  # long enough for the prefix cache
    generator = torch.get_rng_state()
    model.plan.backend.sampler(policy, model.plan.budget.setup)
    assert all(map(torch.equal, policy.copy_weights(), policy.initial))
    assert torch.equal(generator, torch.get_rng_state())

    def sample(seed=0, copies=3, tokens=5, **settings):
        requests = [Request(prompt, SamplingParams(tokens, **settings), 100 * seed + copy) for copy in range(copies)]
        return run(gather, map(sampler.generate, requests))

    with sampler.session():
        first, (greedy, again) = sample(), sample(copies=2, temperature=0)
        ids = [each.ids for each in first]
        assert ids == [each.ids for each in sample()] != [each.ids for each in sample(seed=1)]
        assert len(set(map(tuple, ids))) == 3 and greedy.ids == again.ids
        assert all(each.is_finished == (each.ids[-1] in policy.stop_ids) for each in first)
        for setting in ({"top_k": 1}, {"min_p": 1.0}, {"top_p": 1e-4}):
            assert sample(copies=1, tokens=2, **setting)[0].ids == greedy.ids[:2]
        assert sample(copies=1, tokens=1, temperature=0, repetition_penalty=0.01)[0].ids[0] in prompt

        # More strings than vLLM takes by default.
        ids = [each.ids for each in sample(copies=12, tokens=3)]  # enough for one to go on after an ASCII character
        which, end = next((i, n) for n in (2, 1) for i, row in enumerate(ids) if row[n:] and row[n - 1] < 99)
        strings = (policy.chat.decode_continuation(ids[which][end - 1 : end]), *(f"never {i}" for i in range(5)))
        stopped = sample(copies=12, tokens=3, stop=strings)[which]
        assert stopped.is_finished and stopped.ids == ids[which][:end]
        with monkeypatch.context() as patch:
            patch.setattr(type(policy), "banned_ids", greedy.ids[:1])
            assert sample(copies=1, tokens=1, temperature=0)[0].ids != greedy.ids[:1]

    policy.perturb(0.2)
    with sampler.session():
        (changed,) = sample(copies=1)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        logits = policy.model(input_ids=torch.tensor([prompt + changed.ids])).logits[0, len(prompt) - 1 : -1]
    ours = logits.float().log_softmax(-1)[range(len(changed.ids)), changed.ids]
    assert changed.log_probs == pytest.approx(ours.tolist(), abs=0.06)
    names = [call.body["lora_name"] for call in proxy.calls if call.route == "load_lora_adapter"]
    assert len(names) == len(set(names)) == 4  # two proofs and two sessions


def test_a_server_with_another_model_or_that_ignores_the_adapter_is_refused(served, proxy, model, server):
    other = Path(tiny.decoder("other"), "model.safetensors")
    weights = load_file(Path(model, "model.safetensors"))
    weights["model.layers.1.mlp.down_proj.weight"] *= 0.5
    save_file(weights, other, {"format": "pt"})
    for changes in ({"model.name": "other"}, {"model.bits": 4}):
        with pytest.raises(UsageError, match="holds another model"):
            loaded(served.replace(changes))
    with pytest.raises(UsageError, match="max_lora_rank"):
        loaded(served.replace({"model.lora.rank": 32}))

    proxy.answer = lambda route, body: proxy.passed_on(route, body and body | {"model": model})
    with pytest.raises(UsageError, match="does not apply the adapter"):
        loaded(served)
    proxy.answer = lambda route, body: proxy.passed_on(route, body and body | {"lora_path": str(Path.cwd() / "none")})
    with pytest.raises(UsageError, match="sampler_folder"):
        loaded(served)
    assert not adapters_on(server)


def test_a_run_outlives_a_restart_is_saved_at_a_death_and_goes_on_elsewhere(served, proxy, server):
    changes = {"grpo.prompts_per_step": 1, "grpo.group_size": 2, "data.held_out": 1, "data.shuffle": False}
    recipe = served.replace(changes | {"data.source": tiny.ROWS[1::3], "model.sampler_timeout": 10})
    recipe = recipe.replace(scripted.IN_TWO_TURNS | {"grpo.steps": 2, "grpo.stop": ("e", "t", "a", "o", "i", "n")})
    forgotten = []

    def faulty(route, body):
        if Path("run/metrics.jsonl").exists() and tiny.lines("run", "metrics"):
            return servers.DROP
        if is_sampling(route, body) and not forgotten:  # a restart leaves the server without the adapter
            forgotten.append(body["model"])
            proxy.passed_on("unload_lora_adapter", {"lora_name": body["model"]})
        return proxy.passed_on(route, body)

    proxy.answer = faulty
    with pytest.raises(KitError, match=r"(?s)kept failing.*Step 1 is saved"):
        kit.train(recipe, "run", check=False)
    loads = [call.body["lora_name"] for call in proxy.calls if call.route == "load_lora_adapter"]
    assert loads.count(forgotten[0]) > 1

    run = kit.train(
        recipe.replace({"model.sampler": str(server.base_url), "model.sampler_timeout": 99}),
        "run",
        resume=True,
        check=False,
    )
    assert run.status == "finished" and [line["step"] for line in run.metrics] == [1, 2]
    assert not any((cache_folder() / "adapters").iterdir())
