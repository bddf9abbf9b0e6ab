import json
import os
import sys
from pathlib import Path

import pynvml
import pytest

import kit
from kit.backends.loading.unsloth_tables import mirror
from kit.planning import doctor
from kit.support.gpu import GPU, GPUS, find_gpu
from tests.support import tiny
from tests.support.rehearsal import nvml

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


@pytest.mark.torch
@pytest.mark.parametrize("name", LOGGED)
def test_weights_and_kv_bytes_are_within_a_tenth_of_what_vllm_logged(name):
    sizes, bits, rank, kept, weights, cache, blocks = LOGGED[name]
    skipped = ["lm_head", *(f"model.layers.{i}.mlp" for i in kept)]
    stored = {"quant_method": "bitsandbytes", "llm_int8_skip_modules": skipped} if bits == 4 else None
    Path("model").mkdir()
    Path("model/config.json").write_text(
        json.dumps(dict(zip(SIZES, sizes, strict=True)) | {"model_type": "llama", "quantization_config": stored})
    )
    plan = kit.plan(
        kit.load_recipe("phi4-aha", {"model.name": "model", "model.bits": bits, "model.lora.rank": rank}), gpu="t4"
    ).as_json()
    assert plan["weights_gib"] == pytest.approx(weights, rel=0.1)
    assert plan["kv_bytes_per_token"] == pytest.approx(cache * 2**30 / (16 * blocks), rel=0.1)


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["model", "t5", "bart"])
def test_the_count_of_weights_is_the_models_own(recipe, request, kind):
    from tests import formulas

    recipe = recipe.replace({"model.name": request.getfixturevalue(kind), "model.lora": None})
    assert kit.plan(recipe).shape.weights == formulas.start(recipe)[0].num_parameters()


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


def test_a_hopeless_gpu_and_a_large_one():
    assert "No setting" in kit.plan("phi4-aha", vram=6).advice
    small, large = (kit.plan("phi4-aha", gpu=gpu).budget.setup for gpu in ("t4", "h100"))
    assert small.micro_batch < large.micro_batch
    assert (small.precision, large.precision) == ("float16", "bfloat16")


@pytest.mark.parametrize(("gpu", "changes", "steps"), [
    ("t4", {}, 3), ("t4", {"grpo.prompts_per_step": 8}, 1), ("h100", {"grpo.prompts_per_step": 20}, 2),
    ("h100", {"grpo.max_new_tokens": 64}, 1), ("h100", {"grpo.select": "learnable"}, 1),
    ("t4", {"grpo.steps_per_sample": 5}, 5),
])  # fmt: skip
def test_long_replies_are_carried_over_where_the_sampler_has_room(gpu, changes, steps):
    assert kit.plan(kit.load_recipe("phi4-aha", changes), gpu=gpu).budget.setup.steps_per_sample == steps


VISION = {"vision_config": {}}
EXPERTS = {"num_experts": 8}


@pytest.mark.torch
@pytest.mark.parametrize(("config", "changes", "gpu", "reason"), [
    ({}, {}, "t4", None),
    ({"model_type": "gemma2"}, {}, "4090", None),
    ({"model_type": "gemma2"}, {}, "t4", "gemma2 models in float16"),
    ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}} | VISION, {}, "t4", "in float16"),
    ({"model_type": "gemma3"} | VISION, {}, "4090", None),
    ({"model_type": "gemma4_text"}, {}, "t4", "in float16"),
    ({"model_type": "gpt_oss"}, {}, "h100", "does not run gpt_oss"),
    ({"model_type": "llava"} | VISION, {}, "h100", "does not run llava"),
    ({"model_type": "qwen3_moe"} | EXPERTS, {"model.bits": 4}, "h100", "experts in 4 bits"),
    ({"model_type": "qwen3_moe"} | EXPERTS, {}, "h100", None),
    ({}, {"model.revision": "v1"}, "h100", "vLLM ignores model.revision"),
    ({}, {"model.trust_remote_code": True}, "h100", "own code"),
    ({}, {"model.lora.rank": 1024}, "h100", "ranks up to 512"),
    ({}, {"model.lora": None}, "h100", "only with LoRA"),
])  # fmt: skip
def test_auto_takes_vllm_where_it_runs_and_otherwise_says_why(recipe, config, changes, gpu, reason):
    recipe = recipe.replace({"model.name": tiny.weightless("other", **config)} | changes)
    plan, insisting = kit.plan(recipe, gpu=gpu), recipe.replace({"model.sampler": "vllm"})
    assert plan.as_json()["sampler"] == ("transformers" if reason else "vllm")
    if reason:
        assert reason in " ".join(str(plan).split())
        with pytest.raises(kit.KitError, match=reason):
            kit.plan(insisting, gpu=gpu)
    else:
        assert plan.why_not_vllm is None and kit.plan(insisting, gpu=gpu).sampler == "vllm"


def test_the_memory_follows_the_sampler():
    with_vllm, without = (
        kit.plan(kit.load_recipe("qwen-gsm8k", {"model.sampler": sampler}), gpu="h100").as_json()
        for sampler in ("vllm", "transformers")
    )
    assert with_vllm["peak_gib"] > 60 and with_vllm["memory_share"] == 0.87
    assert without["weights_gib"] + without["kv_cache_gib"] < 15
    assert without["peak_gib"] == without["update_peak_gib"]  # which takes the room for its activations
    assert without["memory_share"] is without["why_not_vllm"] is None


def test_vllm_is_missed_only_on_this_machines_gpu(recipe, plug_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_bnb_plugin", None)
    plug_in([GPUS["t4"]])
    assert "vllm_bnb_plugin is not installed" in kit.plan(recipe).why_not_vllm
    assert kit.plan(recipe, gpu="t4").sampler == "vllm"


def test_phi_4_on_a_t4_samples_a_step_in_one_wave():
    plan = kit.plan("phi4-aha", gpu="t4").as_json()
    assert plan["device_gib"] == 14.56 and plan["max_sequences"] >= 12
    assert plan["memory_share"] > 0.76 and plan["verdict"] == "tight"  # above Unsloth's own cap


@pytest.mark.parametrize(("name", "changes", "gpu", "checkpoints"), [
    ("qwen-gsm8k", {}, "h100", False),
    ("qwen-gsm8k", {"grpo.micro_batch": 64}, "4090", True),
    ("phi4-aha", {}, "t4", True),
])  # fmt: skip
def test_gradients_are_checkpointed_only_where_memory_needs_it(name, changes, gpu, checkpoints):
    budget = kit.plan(kit.load_recipe(name, changes), gpu=gpu).budget
    assert budget.setup.gradient_checkpointing == checkpoints
    assert budget.setup.micro_batch == 64 if changes else budget.update_peak < 0.93 * budget.capacity


@pytest.mark.parametrize(("name", "changes", "gpu", "message"), [
    ("t5-summary", {"model.bits": 4}, "h100", "encoder-decoder"),
    ("demo", {"model.sampler": "vllm"}, None, "vLLM needs a GPU"),
])  # fmt: skip
def test_what_the_libraries_cannot_run_is_refused(name, changes, gpu, message):
    with pytest.raises(kit.KitError, match=message):
        kit.plan(kit.load_recipe(name, changes), gpu=gpu)


def test_the_repository_is_the_one_that_unsloth_loads():
    assert mirror("microsoft/phi-4", 4) == "unsloth/phi-4-unsloth-bnb-4bit"
    assert mirror("unsloth/phi-4-unsloth-bnb-4bit", 16) == "unsloth/phi-4"
    assert mirror("unsloth/phi-4-bnb-4bit", 4) == "unsloth/phi-4-bnb-4bit"
    assert mirror("Qwen/Qwen3-32B", 4) == "unsloth/Qwen3-32B-bnb-4bit"  # it passes over the dynamic one
    assert mirror("someone/else", 4) == "someone/else"


@pytest.mark.parametrize("arguments", [["phi4-aha"], ["llama-gsm8k"], ["demo", "--set", "model.name=new/Model-8B-it"]])
def test_a_big_recipe_on_a_cpu_points_to_the_demo(cli, arguments):
    result = cli("train", *arguments)
    assert result.code == 1 and "kit train demo" in result.err and not Path("runs").exists()


@pytest.fixture
def plug_in(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return lambda gpus, driver="580.82": nvml.install(gpus, driver, monkeypatch.setattr)


def test_the_visible_gpu_is_the_one_planned_for(plug_in, monkeypatch):
    plug_in([GPU("Tesla T4", 14.56, 7.5), GPUS["5090"]])
    assert (find_gpu().name, round(find_gpu().memory_gib, 2)) == ("Tesla T4", 14.56)
    for visible in ("1", "GPU-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert find_gpu().capability == 12
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(kit.KitError, match="Process 1 has no GPU"):
        find_gpu()


@pytest.mark.torch
@pytest.mark.parametrize("is_driver_broken", [False, True])
def test_a_gpu_that_cannot_be_used_is_never_a_cpu_run(recipe, plug_in, monkeypatch, is_driver_broken):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    plug_in([GPUS["t4"]], "550.1")
    if is_driver_broken:
        monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    with pytest.raises(kit.KitError, match=r"model\.device=cpu"):
        kit.train(recipe, "run", check=False)
    assert not Path("run/metrics.jsonl").exists()
    assert kit.train(recipe.replace({"model.device": "cpu"}), "on-cpu", check=False).status == "finished"


def import_unsloth(gpu):
    """What the doctor's worker calls, in the two tests below."""
    if gpu.driver == "550.54":
        os.abort()
    return False


def test_the_doctor_gives_each_problem_its_command_and_survives_a_crashing_import(plug_in, monkeypatch):
    plug_in([GPUS["t4"]], "550.54")
    real = doctor.installed
    monkeypatch.setattr(doctor, "installed", lambda name: {"trl": "0.9", "vllm-bnb-plugin": None}.get(name, real(name)))
    monkeypatch.setattr(doctor, "_import_unsloth", import_unsloth)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: "/nowhere")
    items = kit.doctor().items
    fixes = {item.name: item.fix for item in items if item.status == "error"}
    assert fixes.keys() == {"driver", "C compiler", "Python.h", "trl", "import unsloth"}
    assert "nvidia-driver-580" in fixes["driver"] and fixes["trl"] == "pip install trl==1.15.0"
    assert "build-essential" in fixes["C compiler"] and fixes["Python.h"].endswith("-dev")
    assert any(item.name == "vllm-bnb-plugin" and "without vLLM" in item.found for item in items)


def test_the_doctor_says_how_to_get_an_xformers_that_loads(plug_in, monkeypatch):
    plug_in([GPUS["t4"]])
    monkeypatch.setattr(doctor, "_import_unsloth", import_unsloth)
    last = kit.doctor().items[-1]
    assert (last.name, last.status, last.fix) == ("xformers", "warning", "unsloth install-kernels xformers")


def test_the_gpu_check_says_when_it_did_not_run(cli):
    result = cli("doctor", "--train")
    assert result.code == 1 and "did not run" in result.out


def test_training_takes_its_micro_batch_from_the_plan_and_records_the_peak(trained):
    info = json.loads((trained.path / "run.json").read_text())
    assert {line["micro_batch"] for line in tiny.lines(trained, "metrics")} == {
        kit.plan(trained.recipe).as_json()["micro_batch"]
    }
    assert info["memory"]["measured_peak_gib"] == max(line["memory_gib"] for line in trained.metrics)
