"""The plan for several training processes. tests/cpu_path/test_processes.py runs two."""

import json

import pytest

import kit
from kit.support.errors import UsageError

FULL = {"model.lora": None, "model.bits": 16, "grpo.optim": "adamw_torch", "grpo.prompts_per_step": 64}


def test_full_tuning_shards_the_optimisers_state_and_nothing_else(cli, monkeypatch):
    recipe = kit.load_recipe("qwen-gsm8k", FULL)
    one, two, many = (kit.plan(recipe, gpu="h100", gpus=gpus).as_json() for gpus in (None, 2, 64))
    assert (one["gpus"], two["gpus"]) == (1, 2) and two["weights_gib"] == one["weights_gib"]
    assert two["optimiser_gib"] == pytest.approx(one["optimiser_gib"] / 2, abs=1e-3)
    shape = kit.plan(recipe, gpu="h100").shape
    assert many["optimiser_gib"] == pytest.approx(8 * shape.vocabulary * shape.hidden / 2**30, abs=1e-3)

    settings = [f"--set={path}={value}" for path, value in FULL.items()]
    assert json.loads(cli("plan", "qwen-gsm8k", "--gpu=h100", "--gpus=2", "--json", *settings).out) == two
    said = cli("plan", "qwen-gsm8k", "--gpu=h100", "--gpus=64", *settings).out
    assert "64 x H100" in said and "sharded over 64" in said
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert kit.plan(recipe, gpu="h100").as_json() == two


def test_an_adapters_state_stays_whole():
    one, two = (kit.plan("qwen-gsm8k", gpu="h100", gpus=gpus).as_json() for gpus in (1, 2))
    assert two["optimiser_gib"] == one["optimiser_gib"] and two["peak_gib"] == one["peak_gib"]
    assert two["hours"][1] < one["hours"][1]
    with pytest.raises(UsageError, match="prompts_per_step=4 or more"):
        kit.plan("qwen-gsm8k", gpu="h100", gpus=4)


@pytest.mark.parametrize("options", [{"gpus": 0}, {"gpus": 10**6}, {"gpus": 1.5}, {"gpus": 2, "measure": True}])
def test_a_number_of_gpus_that_cannot_be_planned_is_refused(options):
    with pytest.raises(UsageError, match="--gpus"):
        kit.plan("qwen-gsm8k", gpu="h100", **options)


@pytest.mark.parametrize("name", ["fsdp", "deepspeed"])
def test_other_sharding_is_refused_with_the_kits_own(name):
    with pytest.raises(UsageError, match="shards the optimiser's state"):
        kit.GRPO(**{name: "x"})
