import json
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

import kit
from tests.support import tiny
from tests.support.marks import slow_but

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.mark.parametrize("name", slow_but(sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")), "phi4_aha"))
def test_it_runs_on_a_tiny_model(name, model, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if not {"install", "drive"} & set(cell.metadata.get("tags", []))]
    changes = {
        "model.name": model,
        "grpo.steps": 3,
        "grpo.max_new_tokens": 8,
        "grpo.max_prompt_tokens": 400,
        "grpo.learning_rate": 0.01,
    }
    if name == "tools":  # here a token is one byte
        changes |= {"grpo.max_prompt_tokens": 700, "grpo.max_new_tokens": 200, "warm_start.steps": 1}
        changes |= {"data.held_out": 4, "grpo.prompts_per_step": 1}
    if shape := {"phi4_aha": "phi4-aha", "gsm8k": "gsm8k"}.get(name):
        changes["data.source"] = tiny.data_file(tiny.rows_for(shape))
    # A random model earns none of the real rewards, so a small one is added that it can.
    swap = f"""
def faint(completion_ids, completion):
    return completion_ids[0] / 1e4
recipe = recipe.replace({changes!r}, rewards=recipe.rewards + [faint])
"""
    (cell,) = (cell for cell in notebook.cells if "recipe" in cell.metadata.get("tags", []))
    cell.source = cell.source.replace("\nkit.preview", f"{swap}kit.preview")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output.data.get("text/html", "") for output in outputs if "data" in output]
    assert any("3/3" in page and "trend" in page for page in pages)  # the live view, as it ended
    assert any("gain (95% interval)" in page for page in pages)
    assert any("image/svg+xml" in output.get("data", {}) for output in outputs)
    assert not any("<reasoning>" in page for page in pages)
    assert not any("Unsloth" in output.get("text", "") for output in outputs)
    if name == "your_own_task":
        assert any("Best: learning_rate=" in page for page in pages) and not any("failed" in page for page in pages)
        assert (tmp_path / "city-model" / "adapter_model.safetensors").exists()
        # A trial knows a cell's reward by its source, as the notebook's own run does.
        records = [json.loads(file.read_text())["recipe"]["rewards"] for file in tmp_path.rglob("run.json")]
        assert len(records) == 3 and records[0] == records[1] == records[2]


def test_what_the_notebooks_say_of_a_t4_is_what_the_plan_says():
    plan = kit.plan("phi4-aha", gpu="t4").as_json()
    said = (
        f"**{plan['verdict']}**, but only one completion at a time: the weights take about {plan['weights_gib']:.0f} of"
    )
    assert plan["micro_batch"] == 1 and said in (NOTEBOOKS / "phi4_aha.ipynb").read_text()
    plan = kit.plan("qwen-gsm8k", gpu="t4").as_json()
    assert (
        plan["verdict"] == "fits"
        and f"take {plan['weights_gib']:.0f} of a T4" in (NOTEBOOKS / "gsm8k.ipynb").read_text()
    )


@pytest.mark.parametrize("file", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda file: file.stem)
def test_the_install_replaces_colabs_torchaudio(file):
    (cell,) = (cell for cell in nbformat.read(file, as_version=4).cells if "install" in cell.metadata.get("tags", []))
    (command,) = (shlex.split(line) for line in cell.source.splitlines() if line.startswith("!uv pip install"))
    assert command[-3:] == ["torchaudio", "--reinstall-package", "torchaudio"]
