import json
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.recipe.loading import parse_settings
from tests.support import tiny

ROOT = Path(__file__).parents[2]


def with_settings(name, *settings):
    return kit.load_recipe(name, parse_settings(settings))


def test_set_reads_a_value_as_its_field_needs():
    recipe = with_settings(
        "qwen-gsm8k", "model.bits=4", "model.lora.rank=8", "grpo.learning_rate=1e-4", "data.config=1.0",
        "data.system=a=b", "grpo.scale_rewards=none", "grpo.min_p=0.1", "data.answer=false",
        "grpo.steps_per_sample=auto", "warm_start.steps=3",
    )  # fmt: skip
    assert (recipe.model.bits, recipe.model.lora.rank, recipe.model.lora.alpha) == (4, 8, 64)
    assert (recipe.data.config, recipe.data.system, recipe.data.answer) == ("1.0", "a=b", False)
    assert (recipe.grpo.learning_rate, recipe.grpo.reward_scaling, recipe.grpo.passed_through) == (
        1e-4,
        "none",
        {"min_p": 0.1},
    )
    assert recipe.warm_start.steps == 3
    assert with_settings("qwen-gsm8k", "model.lora=None").model.lora is None


def test_a_file_as_the_source_drops_the_hubs_config_and_splits():
    data = with_settings("t5-summary", "data.source=mine.csv").data
    assert (data.config, data.split, data.held_out_split) == (None, None, None)
    assert with_settings("t5-summary", "data.source=a/mirror").data.config == "3.0.0"


@pytest.mark.parametrize(("setting", "message"), [
    ("grpo.stpes=1", "Did you mean 'steps'"),
    ("grpo.top_entropy_quantil=0.2", "Did you mean 'top_entropy_quantile'"),
    ("model.lora.rnak=1", "Did you mean 'rank'"),
    ("gpro.steps=1", "Did you mean 'grpo'"),
    ("grpo.steps=many", "GRPO.steps should be a valid integer"),
    ("grpo.learning_rate=nan", "finite"),
    ("grpo.group_size=1", "group_size=2 or more"),
    ("grpo.min_p=high", "should be a valid number"),
    ("model.bits=8", "4, 16 or 'auto'"),
    ("grpo.num_generations=4", "set grpo.group_size"),
    ("grpo.warmup_ratio=0.1", "grpo.warmup_steps"),
    ("grpo.hub_token=abc", "HF_TOKEN"),
    ("model.lora=none", "set model.bits=16"),
    ("grpo.steps.x=1", "no fields"),
    ("grpo.steps", "path=value"),
])  # fmt: skip
def test_a_bad_setting(cli, setting, message):
    result = cli("plan", "phi4-aha", "--set", setting)
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize(("text", "message"), [
    ("from kit import *\n\nGRPO(lerning_rate=1)", "line 3: GRPO has no field"),
    ("x = (", "line 1: SyntaxError"),
    ("import nowhere", "ModuleNotFoundError"),
    ("x = 1", "must set `recipe"),
])  # fmt: skip
def test_a_bad_file(cli, text, message):
    Path("bad.py").write_text(text)
    result = cli("data", "bad.py")
    assert result.code == 2 and message in result.err


def test_a_recipe_is_frozen(recipe):
    with pytest.raises(ValueError, match="frozen"):
        recipe.grpo.steps = 1


def test_a_recipes_data_is_found_beside_it_and_its_prints_stay_out_of_json(cli, model):
    Path("task").mkdir()
    tiny.data_file(tiny.ROWS, "task/rows.jsonl")
    file = tiny.recipe_file("task", model, {"data.source": "rows.jsonl"}, "print('hello')")
    assert len(json.loads(cli("data", file, "--all", "--json").out)["rows"]) == 30


@pytest.mark.parametrize("parent", ["qwen-gsm8k", "llama-gsm8k"])
def test_a_new_recipe_is_listed_and_is_a_make_target(cli, parent, monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # it holds the VENV of the make that runs this test
    assert cli("new", "my-task", "--from", parent, "--model", 'odd/"name').code == 0
    assert kit.load_recipe("my-task").model.name == 'odd/"name'
    assert "my-task" in cli("recipes").out
    assert cli("new", "my-task").code == 2
    for name in ("pyproject.toml", "requirements.lock"):
        Path(name).touch()
    plan = subprocess.run(["make", "-n", "-f", ROOT / "Makefile", "my-task"], capture_output=True, text=True).stdout
    assert "kit train my-task" in plan and "-e '.'" in plan
    plan = subprocess.run(["make", "-n", "-f", ROOT / "Makefile", ".venv/gpu.ready"], capture_output=True, text=True)
    assert "unsloth install-kernels xformers" in plan.stdout


def test_the_quick_commands_import_no_torch(model):
    rows = tiny.data_file(tiny.rows_for("gsm8k"))
    program = f"""
import contextlib, sys
from kit.cli.commands import app
for command in ["--help", "recipes", "plan phi4-aha --gpu t4 --set grpo.min_p=0.1",
                "check qwen-gsm8k --no-model --set data.source={rows} --set model.name={model}"]:
    assert not app(command.split(), standalone_mode=False)
assert not {{"torch", "transformers", "unsloth"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_wheel_carries_the_recipes_and_the_report(tmp_path):
    import zipfile

    from hatchling.builders.wheel import WheelBuilder

    zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))).extractall(
        "site"
    )
    assert Path("site/kit/report/report.html.j2").exists()
    done = subprocess.run(
        [sys.executable, "-m", "kit", "recipes", "--json"], env={"PYTHONPATH": "site"}, capture_output=True
    )
    listed = {entry["name"]: entry["file"] for entry in json.loads(done.stdout)["recipes"]}
    assert listed["demo"] == str(tmp_path / "site/kit/_recipes/demo.py")
