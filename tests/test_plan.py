import json
import os
from pathlib import Path

import pytest

import kit
from kit.checks import doctor
from kit.support.gpu import find_gpu
from tests import tiny

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
# vLLM's start-up logs, from the saved outputs in unslothai/notebooks: the shape, bits, rank and the layers
# whose MLP stays in 16 bits; then the weights in GiB, the KV cache in GiB, and its blocks of 16 tokens.
LOGGED = {
    "phi-4": ((5120, 17920, 40, 40, 10, 100352, False), 4, 16, [], 8.49, 1.24, 406),
    "qwen2.5-3b": ((2048, 11008, 36, 16, 2, 151936, True), 4, 64, [2, 3, 30], 2.22, 4.01, 7300),
    "llama-3.1-8b": ((4096, 14336, 32, 32, 8, 128256, False), 4, 32, [1], 5.6, 2.39, 1224),
    "llama-3.2-3b on a T4": ((3072, 8192, 28, 24, 8, 128256, True), 16, 64, [], 6.25, 1.74, 1017),
    "llama-3.2-3b on an A100": ((3072, 8192, 28, 24, 8, 128256, True), 16, 64, [], 6.25, 23.46, 13724),
}


@pytest.mark.parametrize("name", LOGGED)
def test_weights_and_kv_bytes_are_within_a_tenth_of_what_vllm_logged(name):
    sizes, bits, rank, kept, weights, cache, blocks = LOGGED[name]
    skipped = {"llm_int8_skip_modules": ["lm_head", *(f"model.layers.{i}.mlp" for i in kept)]}
    Path("model").mkdir()
    Path("model/config.json").write_text(
        json.dumps(dict(zip(SIZES, sizes, strict=True)) | {"quantization_config": skipped if bits == 4 else None})
    )
    plan = kit.plan(
        kit.load_recipe("phi4-aha", {"model.name": "model", "model.bits": bits, "model.lora.rank": rank}), gpu="t4"
    ).as_json()
    assert plan["weights_gib"] == pytest.approx(weights, rel=0.1)
    assert plan["kv_bytes_per_token"] == pytest.approx(cache * 2**30 / (16 * blocks), rel=0.1)


@pytest.mark.parametrize("kind", ["model", "t5", "bart"])
def test_the_count_of_weights_is_the_models_own(recipe, request, kind):
    from tests import formulas

    recipe = recipe.replace({"model.name": request.getfixturevalue(kind), "model.lora": None})
    real = sum(
        p.numel() for name, p in formulas.start(recipe)[0].named_parameters() if p.ndim == 2 and "positions" not in name
    )
    assert kit.plan(recipe).shape.weights == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize(("name", "settings"), [
    ("phi4-aha", ["--vram", "12"]),
    ("phi4-aha", ["--gpu", "4090", "--set", "model.bits=16"]),
    ("phi4-aha", ["--gpu", "t4", "--set", "model.memory_share=0.6"]),
    ("qwen-gsm8k", ["--gpu", "t4", "--set", "model.lora=none"]),
])  # fmt: skip
def test_the_changes_offered_make_it_fit_and_none_is_spare(cli, name, settings):
    result = cli("plan", name, *settings, "--json")
    plan = json.loads(result.out)
    assert result.code == 1 and not plan["fits"]
    changes = [f"--set={path}={value}" for path, value in plan["changes"].items()]
    assert cli("plan", name, *settings, *changes).code == 0
    for spare in changes:
        assert cli("plan", name, *settings, *(change for change in changes if change != spare)).code == 1


def test_a_hopeless_card_and_a_large_one():
    assert "No setting" in kit.plan("phi4-aha", vram=6).advice
    small, large = (
        kit.plan(kit.load_recipe("phi4-aha", {"grpo.steps_per_sample": "auto"}), gpu=gpu).budget.setup
        for gpu in ("t4", "h100")
    )
    assert (small.steps_per_sample, large.steps_per_sample) == (1, 4) and small.micro_batch < large.micro_batch
    assert (small.precision, large.precision) == ("float16", "bfloat16")


@pytest.mark.parametrize(("name", "changes", "message"), [
    ("demo", {"model.revision": "v1"}, "vLLM ignores model.revision"),
    ("t5-summary", {"model.bits": 4}, "encoder-decoder"),
    ("demo", {"model.lora.rank": 1024}, "ranks up to 512"),
])  # fmt: skip
def test_what_the_libraries_cannot_run_is_refused(name, changes, message):
    with pytest.raises(kit.KitError, match=message):
        kit.plan(kit.load_recipe(name, changes), gpu="h100")


@pytest.mark.parametrize("arguments", [["phi4-aha"], ["llama-gsm8k"], ["demo", "--set", "model.name=new/Model-8B-it"]])
def test_a_big_recipe_on_a_cpu_points_to_the_demo(cli, arguments):
    result = cli("train", *arguments)
    assert result.code == 1 and "make demo" in result.err and not Path("runs").exists()


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(output, code=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit {code}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return install


def test_the_visible_card_is_the_one_planned_for(nvidia_smi, monkeypatch):
    nvidia_smi("Tesla T4, 15360, 7.5, 580.1, GPU-aa\nNVIDIA GeForce RTX 5090, 32607, 12.0, 580.1, GPU-bb")
    assert (find_gpu().name, round(find_gpu().memory_gib, 2)) == ("Tesla T4", 14.74)
    for visible in ("1", "GPU-bb"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert find_gpu().capability == 12


@pytest.mark.parametrize(
    ("output", "code"), [("Tesla T4, 15360, 7.5, 550.1, GPU-aa", 0), ("Driver/library version mismatch", 18)]
)
def test_a_card_that_cannot_be_used_is_never_a_cpu_run(recipe, nvidia_smi, monkeypatch, output, code):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    nvidia_smi(output, code)
    with pytest.raises(kit.KitError, match=r"model\.device=cpu"):
        kit.train(recipe, "run", check=False)
    assert not Path("run/metrics.jsonl").exists()
    assert kit.train(recipe.replace({"model.device": "cpu"}), "on-cpu", check=False).status == "finished"


def test_the_doctor_gives_each_problem_its_command_and_survives_a_crashing_import(nvidia_smi, monkeypatch):
    nvidia_smi("Tesla T4, 15360, 7.5, 550.54, GPU-aa")
    real = doctor.installed
    monkeypatch.setattr(doctor, "installed", lambda name: {"trl": "0.9", "vllm-bnb-plugin": None}.get(name, real(name)))
    monkeypatch.setattr(doctor, "_TRY_IMPORT", "import os; os.abort()")
    fixes = {item.name: item.fix for item in kit.doctor().items if item.status == "error"}
    assert fixes.keys() == {"driver", "trl", "vllm-bnb-plugin", "import unsloth"}
    assert "nvidia-driver-580" in fixes["driver"] and fixes["trl"] == "pip install trl==1.15.0"


def test_the_gpu_check_says_when_it_did_not_run(cli):
    result = cli("doctor", "--train")
    assert result.code == 1 and "did not run" in result.out


def test_training_takes_its_micro_batch_from_the_plan_and_records_the_peak(trained):
    info = json.loads((trained.path / "run.json").read_text())
    assert {line["micro_batch"] for line in tiny.lines(trained, "metrics")} == {
        kit.plan(trained.recipe).as_json()["micro_batch"]
    }
    assert info["memory"]["measured_peak_gib"] == max(line["memory_gib"] for line in trained.metrics)
