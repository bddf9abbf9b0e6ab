"""Two real processes, on the CPU."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
from tests import formulas
from tests.support import tiny

STOPPING = """
import os, pathlib, signal
def low_tokens(completion_ids, tied, log_extra, trainer_state):
    if os.environ.get("RANK") == "1" and trainer_state.global_step == 2 and not pathlib.Path("stopped").exists():
        pathlib.Path("stopped").touch()
        signal.raise_signal(signal.SIGTERM)
    return tiny.low_tokens(completion_ids, tied, log_extra)

# Of each step's two prompts the second, which is the second process's, is tied. In one step both are.
rows = [row | {"tied": i % 2 == 1 or i == 8} for i, row in enumerate(tiny.ROWS)]
recipe = recipe.replace({"rewards": [low_tokens], "data.source": rows})
"""


def launch(launcher, *arguments, program=("kit", "train")):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = {
        "torchrun": [
            "torch.distributed.run",
            "--nproc-per-node",
            "2",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        ],
        # --multi_gpu is accelerate's way to start several local processes without MPI; the kit finds no GPU.
        "accelerate": [
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes",
            "2",
            "--main_process_port",
            port,
        ],
    }[launcher]
    return subprocess.run(
        [sys.executable, "-m", *command, "-m", *program, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.slow
def test_two_processes_stop_together_resume_and_give_one_processs_gradient(model, tmp_path):
    changes = formulas.SGD | {
        "grpo.steps": 6,
        "grpo.learning_rate": "auto",
        "grpo.prompts_per_step": 2,
        "grpo.steps_per_sample": 2,
        "grpo.micro_batch": 3,
    }
    file = tiny.recipe_file(tmp_path, model, changes | {"data.shuffle": False, "data.held_out": 3}, STOPPING)
    stopped = launch("torchrun", file, "--out", "run", "--no-check")
    assert "Step 3 is saved" in stopped.stderr, stopped.stderr[-3000:]
    resumed = launch("accelerate", file, "--out", "run", "--no-check", "--resume")
    assert resumed.returncode == 0 and resumed.stdout.count("Resuming from step 3") == 1, resumed.stderr[-3000:]

    run = kit.Run("run")
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6] and len(tiny.lines(run, "rollouts")) == 48
    assert min(line["trained"] for line in run.metrics) <= 0.5 and run.evaluation.record["n"] == 3
    assert formulas.replay(run, kit.load_recipe(file))[0] < 2e-4
    assert not Path("runs").exists()


@pytest.mark.slow
def test_two_processes_agree_on_an_automatic_warm_start(model, tmp_path):
    rows = [{"prompt": f"message {i}", "answer": "up"} for i in range(60)]
    code = (
        f"import kit\nrecipe = recipe.replace(data=kit.Data({rows}, held_out=4), rewards=[kit.rewards.exact_match()])"
    )
    changes = {"model.lora": None, "warm_start": "auto", "grpo.steps": 1, "grpo.prompts_per_step": 2}
    launched = launch("torchrun", tiny.recipe_file(tmp_path, model, changes, code), "--out", "run", "--no-check")
    assert launched.returncode == 0, launched.stderr[-3000:]
    assert launched.stdout.count("few groups still tie at the bottom") == 1
    assert kit.Run("run").evaluation.record["metrics"]["exact_match"]["warm_start"] == 1


FULL = {"model.lora": None, "grpo.steps": 4, "grpo.learning_rate": 1e-3, "grpo.prompts_per_step": 2, "data.held_out": 0}
# The same completions whichever rank samples them, so that one process and two can be compared.
SCRIPTED = """
import random
from kit.backends.sampling.in_process import InProcessSampler
from kit.core.protocols import Sample

from tests.scripted import place_of

async def generate(sampler, request):
    pick = random.Random(f"{request.token_ids} {place_of(request)[1]}")
    return Sample([*pick.choices(range(5, 200), k=5), 2], [0.0] * 6, True)
"""


@pytest.mark.slow
def test_full_tuning_shards_the_optimiser_and_resumes_under_any_number_of_processes(model, tmp_path, monkeypatch):
    from kit.backends.sampling.in_process import InProcessSampler
    from kit.training.update import Updater

    monkeypatch.setattr(InProcessSampler, "generate", InProcessSampler.generate)  # to be put back
    file = tiny.recipe_file(tmp_path, model, FULL, f"{SCRIPTED}\nInProcessSampler.generate = generate")
    whole = kit.train(file, "whole", check=False)
    with monkeypatch.context() as patch, pytest.raises(kit.KitError, match="Step 2 is saved"):
        patch.setattr(Updater, "begin", lambda updater, step: 1 / (2 - step))
        kit.train(file, "from-one", check=False)
    by_one = torch.load("from-one/checkpoints/step-2/optimizer.pt")["optimizer"]

    launched = launch("torchrun", file, program=["tests.cpu_path.two_ranks"])
    assert launched.returncode == 0 and Path("done-1").exists(), launched.stderr[-5000:]

    # An error on every rank saves the step, in the format of one process.
    by_two = torch.load("from-two/checkpoints/step-2/optimizer.pt")["optimizer"]
    torch.testing.assert_close(by_two["state"], by_one["state"], atol=1e-6, rtol=1e-3)
    assert by_two["param_groups"] == by_one["param_groups"]
    held = [json.loads(Path(f"held-{rank}.json").read_text()) for rank in range(2)]
    assert sum(held) == sum(value.numel() for state in by_one["state"].values() for value in state.values())
    assert max(held) < 0.55 * sum(held)

    # With a rank dead, its share of step 3 is lost, and the last checkpoint stands.
    assert kit.Run("bereft").status == "failed" and len(kit.Run("bereft").metrics) == 3
    assert [path.name for path in Path("bereft/checkpoints").iterdir()] == ["step-2"]

    kit.train(file, "from-two", resume=True, check=False)
    start, wanted = (flat_weights(folder) for folder in (model, whole.path / "model"))
    for resumed in ("from-one", "from-two"):
        assert (flat_weights(f"{resumed}/model") - wanted).norm() < 1e-3 * (wanted - start).norm()


def flat_weights(folder):
    return torch.cat([value.flatten() for _, value in sorted(load_file(Path(folder, "model.safetensors")).items())])
