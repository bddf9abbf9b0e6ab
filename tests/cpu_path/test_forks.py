"""Starting from another run's real weights."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import kit
from tests import formulas
from tests.support import families, tiny

pytestmark = pytest.mark.usefixtures("no_charts")


def texts(run, stage):
    return [reply["text"] for reply in tiny.lines(run, f"replies/{stage}")]


def test_a_fork_has_its_parents_layers_and_its_gradient_is_taken_from_the_parents_weights(recipe, monkeypatch):
    monkeypatch.setattr("kit.commands.export.Worker", lambda module: families.Exporter())
    parent = kit.train(recipe.replace({"model.lora.targets": ["q_proj", "down_proj"]}), "a", check=False)
    changes = formulas.SGD | {"model.lora": kit.Lora(rank=2), "grpo.beta": 0.5, "grpo.seed": 1, "data.held_out": 4}
    run = kit.train(recipe.replace(changes), "b", check=False, parent=parent)
    assert texts(run, "before") == texts(parent, "after") != texts(parent, "before")
    assert formulas.replay(run, run.recipe, Path("a/adapter"))[0] < 2e-4

    shutil.rmtree("a")
    assert kit.evaluate(run).record["overall"] == run.evaluation.record["overall"]
    assert kit.chat(run, tiny.lines(run, "held_out")[0]["prompt"][0]["content"]).text == texts(run, "after")[0]
    assert '"Before" is step 3 of a,' in (kit.export(run, "out") / "README.md").read_text()


def test_full_tuning_forks_from_a_checkpoint_without_its_optimiser(recipe):
    recipe = recipe.replace({"model.lora": None, "grpo.steps": 2})
    parent = kit.train(recipe, "a", check=False)
    run = kit.train(recipe, "b", check=False, parent=parent, checkpoint="last")
    assert texts(run, "before") == texts(parent, "after") != texts(parent, "before")
    assert {path.name for path in Path("b/parent/weights").iterdir()} == {
        path.name for path in Path("a/model").iterdir()
    }


def test_a_run_of_format_1_is_a_parent():
    fixture = Path(__file__).parents[1] / "fixtures/run-format-1-stopped"
    cached = Path(os.environ["HF_HOME"], "hub/models--fixtures--tiny-llama")
    shutil.copytree(fixture / "model", cached / "snapshots" / ("0" * 40), dirs_exist_ok=True)
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs/main").write_text("0" * 40)
    shutil.copytree(fixture / "run", "old")
    recipe = kit.load_recipe("old/recipe.py", {"grpo.steps": 1, "grpo.learning_rate": 1e-9, "model.lora.rank": 8})
    try:
        kit.train(recipe, "new", check=False, parent="old", checkpoint="last")
    finally:
        shutil.rmtree(cached)
    old, new = (load_file(f"{name}/adapter_model.safetensors") for name in ("old/checkpoints/step-5", "new/adapter"))
    assert old.keys() == new.keys() and all(new[name] == pytest.approx(old[name], abs=1e-6) for name in old)
