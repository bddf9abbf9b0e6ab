import json
from pathlib import Path

import nbclient
import nbformat
import pytest

import kit
from tests.support import tiny
from tests.support.marks import slow_but

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


# A disk that has no flock, links or fsync; and a clock on which a step takes half an hour.
AS_ON_COLAB = """
import errno, fcntl, os, signal, time
from kit.commands.train import stage

def refusing(call):
    def on_drive(*args, **options):
        places = [os.readlink(f"/proc/self/fd/{each}") if isinstance(each, int) else str(each) for each in args[:1]]
        if any("/runs/" in f"/{place}" for place in [*places, *map(str, args[1:])]):
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return call(*args, **options)
    return on_drive

fcntl.flock, os.link, os.symlink, os.fsync = map(refusing, (fcntl.flock, os.link, os.symlink, os.fsync))
real_clock, end_step, ahead = time.perf_counter, stage.StageRunner.end_step, 0
time.perf_counter = lambda: real_clock() + ahead

def slow_end_step(self, stage, step, metrics):
    global ahead
    if step.progress.step == KILLED_AT:
        os.kill(os.getpid(), signal.SIGKILL)
    end_step(self, stage, step, metrics)
    ahead += 1800

stage.StageRunner.end_step = slow_end_step
"""


def on_a_tiny_model(name, model, more):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "install" not in cell.metadata.get("tags", [])]
    changes = {
        "model.name": model,
        "grpo.max_new_tokens": 8,
        "grpo.max_prompt_tokens": 400,
        "grpo.learning_rate": 0.01,
    } | more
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
    return notebook


def execute(notebook):
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": Path.cwd()}}).execute()


def printed(cells):
    return "".join(json.dumps(output) for cell in cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("name", slow_but(sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")), "phi4_aha"))
def test_it_runs_on_a_tiny_model(name, model, tmp_path):
    notebook = on_a_tiny_model(name, model, {"grpo.steps": 3})
    execute(notebook)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output.data.get("text/html", "") for output in outputs if "data" in output]
    assert any("3/3" in page and "trend" in page for page in pages)  # the live view, as it ended
    assert any("gain (95% interval)" in page for page in pages)
    assert any("image/svg+xml" in output.get("data", {}) for output in outputs)
    assert not any("<reasoning>" in page for page in pages)
    assert not any("Unsloth" in output.get("text", "") for output in outputs)
    if name == "your_own_task":
        assert any("Best: learning_rate=" in page for page in pages) and not any("failed" in page for page in pages)
        assert any(tmp_path.glob("runs/cities-adapter-*/adapter_model.safetensors"))
        # A trial knows a cell's reward by its source, as the notebook's own run does.
        records = [json.loads(file.read_text())["recipe"]["rewards"] for file in tmp_path.rglob("run.json")]
        assert len(records) == 3 and records[0] == records[1] == records[2]


@pytest.mark.slow
def test_run_again_from_the_top_it_goes_on_after_a_kill_and_with_more_hours(model):
    killed, again, complete, longer = (on_a_tiny_model("phi4_aha", model, {"grpo.save_every": 1}) for _ in range(4))
    killed.cells.insert(0, nbformat.v4.new_code_cell(f"KILLED_AT = 3{AS_ON_COLAB}"))
    with pytest.raises(nbclient.exceptions.DeadKernelError):
        execute(killed)
    run = kit.Run("runs/phi4-aha")
    assert (run.path / ".lease").exists() and json.loads((run.path / "run.json").read_text())["status"] == "running"
    saved = run.metrics[:2]

    for cell in longer.cells:
        cell.source = cell.source.replace("HOURS = 3", "HOURS = 5")
    cells = [nbformat.v4.new_code_cell(f"KILLED_AT = None{AS_ON_COLAB}"), *again.cells, *complete.cells, *longer.cells]
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    notebook = nbformat.v4.new_notebook(metadata=again.metadata)
    notebook.cells = cells
    execute(notebook)

    assert "Resuming from step 2." in printed(again.cells) and "3 hours on a T4 buy" in printed(again.cells)
    assert "already complete" in printed(complete.cells)
    first, last = sorted(int(path.name.rpartition("-")[2]) for path in Path("runs").glob("phi4-aha-adapter-*"))
    assert f"Resuming from step {first}." in printed(longer.cells) and 2 < first < last
    assert [line["step"] for line in run.metrics] == list(range(1, last + 1))
    assert run.status == "finished" and run.metrics[:2] == saved


def test_what_the_notebooks_say_of_a_t4_is_what_the_plan_says():
    plan, text = kit.plan("phi4-aha", gpu="t4").as_json(), (NOTEBOOKS / "phi4_aha.ipynb").read_text()
    assert f"**{plan['verdict']}**: the weights take about {plan['weights_gib']:.0f} of" in text
    plan = kit.plan("qwen-gsm8k", gpu="t4").as_json()
    assert (
        plan["verdict"] == "fits"
        and f"take {plan['weights_gib']:.0f} of a T4" in (NOTEBOOKS / "gsm8k.ipynb").read_text()
    )
