"""A finished run behind `kit serve`, and its export behind the `vllm serve` of docs/serving.md."""

import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

import kit
from kit.rendering.chat_format import ChatFormat
from kit.runs.folder import RunFolder
from tests.gpu_path.test_server import new_process_environment
from tests.integration.test_agents import ask, post
from tests.integration.test_serve_run import KEY, serving  # noqa: F401
from tests.support import servers

pytestmark = pytest.mark.only_on("4090")
PAGE = Path(__file__).parents[2] / "docs/serving.md"


@pytest.fixture
def run(recipe):
    changes = {"model.sampler": "vllm", "data.system": "Be brief.", "grpo.steps": 1, "grpo.prompts_per_step": 1}
    changes |= {"grpo.learning_rate": 0.03, "grpo.max_new_tokens": 4, "data.shuffle": False}
    changes |= {"data.source": [{"prompt": f"{i} + 1", "tied": False} for i in range(12)]}
    return RunFolder(kit.train(recipe.replace(changes), "run", check=False).path)


def test_a_run_is_served_through_vllm_with_the_replies_of_its_evaluation(run, serving, monkeypatch):  # noqa: F811
    from kit.backends import unsloth_gpu
    from kit.backends.sampling.vllm_engine import VllmSampler

    monkeypatch.setattr(unsloth_gpu, "_resident", {})  # as in a new process
    sampled, sample_of = [], VllmSampler._sample_of
    monkeypatch.setattr(VllmSampler, "_sample_of", lambda *given: sampled.append(1) or sample_of(*given))

    def client(url):
        assert post(url, KEY, max_tokens=1000).status_code == 400
        drawn = [ask(url, KEY, [{"role": "user", "content": "a"}], temperature=2, seed=-1, top_k=-1) for _ in range(2)]
        assert drawn[0] == drawn[1]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda row: ask(url, KEY, row["prompt"][-1:])["content"], run.held_out()))

    before, after = ([reply["text"] for reply in run.replies(stage)] for stage in ("before", "after"))
    assert serving(client) == after != before and len(sampled) == 6


@pytest.mark.slow
def test_the_pages_vllm_command_serves_the_export(run, cli):
    *_, export, serve = (line for line in PAGE.read_text().splitlines() if line.startswith(("kit ", "vllm ")))
    assert cli(*shlex.split(export.replace("RUN", "run"))[1:]).code == 0
    url, log = servers.free_url(), Path("log")
    arguments = shlex.split(serve.replace("8000", str(httpx.URL(url).port)))[1:]
    command = [sys.executable, "-m", "tests.support.rehearsal.vllm_command", *arguments]
    environment = new_process_environment() | {"REHEARSED_GPU": "4090", "VLLM_API_KEY": KEY, "VLLM_NO_USAGE_STATS": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(0.5)
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, http_client=openai.DefaultHttpxClient(trust_env=False)
        )
        settings = {"model": "model", "temperature": 0, "max_tokens": 4, "extra_body": {"return_token_ids": True}}
        chat = ChatFormat.load("model")
        for row, evaluated in zip(run.held_out(), run.replies("after"), strict=True):
            reply = client.chat.completions.create(messages=row["prompt"], **settings)
            assert reply.prompt_token_ids == chat.encode(row["prompt"])
            assert chat.decode(reply.choices[0].token_ids) == evaluated["text"]
        bare = client.chat.completions.create(messages=row["prompt"][-1:], **settings)
        assert "Be brief." not in chat.decode_continuation(bare.prompt_token_ids)
        assert post(f"{url}/v1", "another key").status_code == 401
    finally:
        process.terminate()
        process.wait(60)
