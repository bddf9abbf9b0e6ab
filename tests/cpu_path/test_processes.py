"""Two real processes, on the CPU."""

import socket
import subprocess
import sys
from pathlib import Path

import kit
from tests import formulas, tiny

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


def launch(launcher, *arguments):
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
        [sys.executable, "-m", *command, "-m", "kit", "train", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_two_processes_stop_together_resume_and_give_one_processs_gradient(model, tmp_path):
    changes = formulas.SGD | {
        "grpo.steps": 6,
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
