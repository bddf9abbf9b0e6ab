"""`model.bits="auto"`: what the plan settles on, and that runs keep it."""

import pytest

import kit
from kit.commands import serve
from kit.runs.folder import RunFolder
from kit.support.gpu import GPU
from tests import scripted

pytestmark = pytest.mark.usefixtures("no_charts")
AUTO = {"model.bits": "auto"}
SERVED = {"model.sampler": "http://127.0.0.1:8123"}


@pytest.mark.parametrize(("name", "gpu", "changes", "bits"), [
    ("Qwen/Qwen2.5-1.5B-Instruct", "t4", {}, 16),
    ("Qwen/Qwen2.5-7B-Instruct", "t4", {}, 4),
    ("Qwen/Qwen2.5-7B-Instruct", "4090", {}, 16),
    ("Qwen/Qwen2.5-7B-Instruct", "4090", {"grpo.max_new_tokens": 2048}, 4),
    ("Qwen/Qwen2.5-7B-Instruct", "t4", {"model.lora": None}, 16),
    ("unsloth/Qwen2.5-7B-Instruct-bnb-4bit", "h100", {}, 4),
    ("openai/gpt-oss-20b", "h100", {}, 4),
    ("google/flan-t5-small", "t4", {}, 16),
])  # fmt: skip
def test_the_plan_takes_16_bits_where_they_leave_room_to_sample(name, gpu, changes, bits):
    recipe = kit.load_recipe("qwen-gsm8k").replace(model=kit.Model(name), grpo=kit.GRPO(prompts_per_step=8))
    plan = kit.plan(recipe.replace(changes), gpu=gpu)
    assert plan.recipe.model.bits == bits and f"Settled: model.bits={bits}, since" in str(plan)
    assert plan.as_json() == kit.plan(recipe.replace(changes | {"model.bits": bits}), gpu=gpu).as_json()


@pytest.mark.parametrize(("gib", "bits"), [(128, 16), (24, 4)])
def test_a_cpu_takes_16_bits_if_they_fit_its_ram(monkeypatch, gib, bits):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Ram", (), {"total": gib * 2**30}))
    recipe = kit.load_recipe("qwen-gsm8k").replace(model=kit.Model("Qwen/Qwen2.5-7B-Instruct", device="cpu"))
    assert kit.plan(recipe).recipe.model.bits == bits


@pytest.mark.parametrize(("name", "bits"), [("Qwen/Qwen2.5-1.5B-Instruct", 16), ("Qwen/Qwen2.5-7B-Instruct", 4)])
def test_a_server_and_its_trainer_agree_on_different_gpus(monkeypatch, name, bits):
    recipe = kit.load_recipe("qwen-gsm8k", AUTO | SERVED | {"model.name": name})
    monkeypatch.setattr(serve, "find_gpu", lambda: GPU("H100", 79, 9.0))
    plan = kit.plan(recipe, gpu="t4")
    assert serve.command_for(recipe).arguments[1] == plan.backend.repository(plan.recipe.model)
    assert plan.recipe.model.bits == bits


def bits_of(run):
    return RunFolder(run).info().recipe.model.bits


def test_a_run_records_its_bits_and_a_resume_and_a_fork_keep_them(recipe, monkeypatch, capsys):
    scripted.install(monkeypatch)
    auto = recipe.replace(AUTO | {"grpo.steps": 1})
    assert bits_of(kit.train(auto, "new", check=False)) == 16 and "model.bits=16" in capsys.readouterr().out
    kit.train(auto.replace({"model.bits": 4}), "small", check=False)
    assert bits_of(kit.train(auto.replace({"grpo.steps": 2}), "small", resume=True, check=False)) == 4
    assert bits_of(kit.train(auto, "fork", parent="small", check=False)) == 4
    assert "may answer otherwise" not in capsys.readouterr().out
