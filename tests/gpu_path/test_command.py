"""`python -m tests.support.rehearsal`, in a new process, where the order of the imports shows."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import tiny


def train_phi4_aha(gpu, model, first_line="", python=(), path=()):
    changes = {"model.name": model, "data.source": tiny.data_file(tiny.rows_for("gsm8k")), "data.prompt": "question"}
    changes |= {"data.held_out": 2, "grpo.steps": 2, "grpo.max_new_tokens": 4}
    Path("aha.py").write_text(f"{first_line}\nimport kit\nrecipe = kit.load_recipe('phi4-aha', {changes!r})")
    # Nothing that this process's own run has set.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("UNSLOTH", "VLLM", "ACC"))}
    environment["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], *path])
    command = [sys.executable, *python, "-m", "tests.support.rehearsal", gpu, "train", "aha.py", "--out", "run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:] + Path("run/train.log").read_text()[-3000:]
    assert len(tiny.lines("run", "rollouts")) == 24 and not Path("unsloth_compiled_cache").exists()
    return json.loads(Path("run/run.json").read_text()), done.stdout


@pytest.mark.slow
@pytest.mark.only_on("t4")
def test_phi4_aha_trains_in_4_bits_under_vllm_though_its_recipe_imports_unsloth(model):
    info, _ = train_phi4_aha("t4", model, "import unsloth")
    assert (info["plan"]["sampler"], info["device"]["precision"]) == ("vllm", "float16")
    assert "'enable_sleep_mode': True" in Path("run/train.log").read_text()


@pytest.mark.slow
@pytest.mark.only_on("4090")
def test_phi4_aha_trains_where_vllm_is_not_installed(model, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("vllm"):
            (site / entry.name).symlink_to(entry)
    info, said = train_phi4_aha("4090", model, python=["-S"], path=[str(site)])
    assert (info["plan"]["sampler"], info["versions"]["vllm"]) == ("transformers", None)
    assert "without vLLM, and is slower for it: vllm is not installed" in said
