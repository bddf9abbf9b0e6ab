"""Exports of Unsloth's runs, and the model card's command in the real `vllm serve`."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch

import kit
from tests.gpu_path.test_server import new_process_environment
from tests.support import exports, families, servers
from tests.support.workers import ModuleWorker

pytestmark = [pytest.mark.only_on("4090"), pytest.mark.slow]


@pytest.fixture(scope="module")
def without_unsloth():
    with contextlib.closing(ModuleWorker("tests.support.exports")) as worker:
        yield worker


@pytest.fixture(autouse=True)
def one_export_worker(monkeypatch, without_unsloth):
    monkeypatch.setattr("kit.commands.export.Worker", lambda module: families.Exporter(without_unsloth))


@pytest.mark.parametrize("case", exports.EMBEDDING_CASES[:5], ids=str)
def test_trained_embeddings_are_merged(recipe, case, policies, without_unsloth):
    is_tied, bits, targets = case
    base = without_unsloth.call("decoder", Path("base").resolve(), tie_word_embeddings=is_tied)
    changes = {"model.name": base, "model.bits": bits, "model.lora.targets": ["q_proj", *targets], "grpo.steps": 2}
    run = kit.train(recipe.replace(changes | {"data.held_out": 0}), "run", check=False)
    merged = kit.export(run, "merged", format="merged")
    assert without_unsloth.call("merge_error", merged, base, Path("run/adapter").resolve()) < 0.05
    if bits == 16:
        before, found = (torch.tensor(without_unsloth.call("logits_of", folder)) for folder in (base, merged))
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            trained = policies[-1].model(input_ids=torch.tensor([exports.PROBE])).logits.float()
        assert (found - trained).norm() < 0.25 * (before - trained).norm()
    kit.chat(run, "5 + 1")  # the run opens again, with the ties that it had
    torch.testing.assert_close(policies[-1].copy_weights(), policies[0].copy_weights())


@contextlib.contextmanager
def served(folder, base):
    """The card's command, run in the export's folder."""
    _, *words = shlex.split(re.search(r"(?s)```sh\n(.*?)```", (folder / "README.md").read_text())[1])
    url, log = httpx.URL(servers.free_url()), Path("log")
    words = [base if word == "base" else word for word in words] + ["--host=127.0.0.1", f"--port={url.port}"]
    command = [sys.executable, "-m", "tests.support.rehearsal.vllm_command", *words, "--max-model-len=128"]
    environment = new_process_environment() | {"REHEARSED_GPU": "4090"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(0.5)
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
            yield http
    finally:
        process.terminate()
        process.wait(60)


@pytest.mark.parametrize("format", ["merged", "adapter"])
def test_vllm_stops_and_samples_as_training_did(recipe, model, format):
    base = exports.never_stopping(model)
    changes = {"model.name": base, "model.sampler": "transformers", "grpo.stop": ["!!"], "grpo.steps": 2}
    out = kit.export(
        kit.train(recipe.replace(changes | {"data.held_out": 0}), "run", check=False), "out", format=format
    )
    stops = json.loads(re.search(r"(?s)```json\n(.*?)```", (out / "README.md").read_text())[1])
    with served(out, base) as http:

        def reply(**options):
            body = {"model": "trained", "messages": [{"role": "user", "content": "5 + 1"}], "max_tokens": 12}
            answer = http.post("/v1/chat/completions", json=body | options | {"return_token_ids": True})
            return answer.raise_for_status().json()["choices"][0]["token_ids"]

        for end in (exports.END_OF_TURN, exports.END_OF_CALL):
            assert reply(logit_bias={end: 100}) == [end]
        assert reply(logit_bias={5: 100}, **stops) == [5, 5] != reply(logit_bias={5: 100})  # which is "!"
        assert reply() == reply(temperature=0, repetition_penalty=1) != reply(temperature=0, repetition_penalty=9)
