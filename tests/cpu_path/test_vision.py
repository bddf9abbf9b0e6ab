"""Training on images, against plain transformers."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import transformers

import kit
from kit.backends.learning.learner import TrainerLearner
from kit.commands.loaded_model import load_base_of
from kit.rendering import image_files
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from tests import formulas
from tests.support import families, tiny
from tests.support.workers import InProcess


@pytest.fixture(autouse=True)
def workers_in_this_process(monkeypatch, no_charts):
    monkeypatch.setattr("kit.commands.export.Worker", lambda module: families.Exporter())
    monkeypatch.setattr("kit.rendering.vision.WORKER", InProcess())


def recipe_of(name, most=1):
    return families.with_images(families.recipe(families.build(Path("model").resolve(), name)), most)


@pytest.mark.parametrize("name", families.WITH_VISION)
def test_the_samples_and_the_gradient_are_those_of_plain_transformers(name):
    recipe = recipe_of(name, most=2)
    run = kit.train(recipe, "run", check=False)
    model = load_base_of(RunFolder(run.path), recipe)
    model.policy.save(Path("initial"))
    assert formulas.replay(run, recipe, "initial")[0] < 2e-3

    first_step = [line for line in tiny.lines(run, "rollouts") if line["step"] == 1]
    assert -run.metrics[0]["entropy"] == pytest.approx(formulas.of_rollouts(recipe, "initial", first_step), abs=2e-5)
    counted = [row["tokens"] for row in kit.preview(recipe).rows]
    assert counted == [len(model.policy.chat.encode(line["prompt"])) for line in first_step[::2]]


@pytest.mark.parametrize(
    ("name", "tower"), [("idefics3", "Idefics3VisionTransformer"), ("gemma3", "SiglipVisionModel")]
)
def test_an_image_is_encoded_once_for_its_groups_samples_and_once_for_their_update(name, tower, monkeypatch):
    kind, encoded = getattr(transformers, tower), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, **k: encoded.append(len(k["pixel_values"])) or forward(self, **k))
    kit.train(recipe_of(name).replace({"grpo.steps": 1, "grpo.group_size": 4}), "run", check=False)
    assert 2 <= sum(encoded) <= 4  # of two images


def test_a_run_resumes_moves_and_is_evaluated_chatted_with_and_exported(cli, monkeypatch, capfd):
    changes = {"data.held_out": 2, "grpo.num_iterations": 2, "data.system": "Count."}
    changes["model.processor_options"] = {"size": {"shortest_edge": 256, "longest_edge": 1024}}
    recipe = recipe_of("qwen3_vl").replace(changes)
    unbroken, step = kit.train(recipe, "unbroken", check=False), TrainerLearner.step
    with monkeypatch.context() as patched, pytest.raises(Interrupted):
        patched.setattr(TrainerLearner, "step", lambda *args: step(*args) or signal.raise_signal(signal.SIGINT))
        kit.train(recipe, "run", check=False)
    assert tiny.weights(kit.train(recipe, "run", check=False, resume=True)) == tiny.weights(unbroken)

    shutil.move("run", "moved")
    shutil.rmtree(image_files.path_of("a").parent)
    assert kit.evaluate("moved", recipe=recipe).record["metrics"] == unbroken.evaluation.record["metrics"]
    assert '<img src="data:image/jpeg;base64,' in kit.Run("moved").report().read_text()

    families.picture(1, (64, 48)).save("picture.png")
    answer = json.loads(cli("chat", "moved", "--image", "picture.png", "--prompt", "...", "--json").out)["text"]
    assert answer != kit.chat("moved", "...").text
    assert "image is missing" in cli("chat", "moved", "--image", "none.png", "--prompt", "...").err
    Path("pictures.csv").write_text("prompt,image\n...,picture.png\n...,none.png\n")
    seen, unseen = kit.predict("moved", "pictures.csv", temperature=0)
    assert (seen["reply"], seen["image"], unseen["error"]) == (answer, "picture.png", image_files.MISSING)

    out = kit.export("moved", "adapter")
    merged = transformers.AutoProcessor.from_pretrained(kit.export("moved", "merged", format="merged"))
    assert merged.image_processor.size["longest_edge"] == 1024
    shutil.copy("picture.png", out)
    monkeypatch.chdir(out)
    capfd.readouterr()
    exec(re.search(r"(?s)```python\n(.*?)```", Path("README.md").read_text())[1], {})
    assert capfd.readouterr().out == answer + "\n"


def test_a_processor_option_that_does_not_exist_is_refused():
    with pytest.raises(kit.KitError, match="Did you mean 'do_image_splitting'"):
        kit.preview(recipe_of("idefics3").replace({"model.processor_options": {"do_image_spliting": False}}))
