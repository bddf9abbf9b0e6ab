"""The plan's figures for a model, against the model itself."""

import dataclasses
import json
from pathlib import Path

import pytest

import kit
from kit.planning import descriptions, known, shapes
from kit.planning.measurement import Measurement
from kit.planning.planner import plan_to_run
from tests.support import tiny

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = {
    "llama": {},
    "phi3": {},
    "qwen3_moe": EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "deepseek_v3": {
        "num_key_value_heads": 4, "head_dim": 8, "qk_rope_head_dim": 8, "kv_lora_rank": 16, "q_lora_rank": 16,
        "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}  # fmt: skip
UNKNOWN = {"model_type": "from_next_year"}


def planned(recipe, changes=None, gpu="t4", **config):
    return kit.plan(recipe.replace({"model.name": tiny.weightless("other", **config)} | (changes or {})), gpu=gpu)


def cached_bytes(model, tokens):
    import torch

    output = model(input_ids=torch.ones((1, tokens), dtype=torch.long), use_cache=True)
    tensors = []
    for layer in output.get("past_key_values", output.get("cache_params")).layers:
        tensors += [getattr(layer, "keys", None), getattr(layer, "values", None)]
        tensors += [*getattr(layer, "conv_states", {}).values(), *getattr(layer, "recurrent_states", {}).values()]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@pytest.mark.torch
@pytest.mark.parametrize("kind", KINDS)
def test_parameters_and_cache_are_those_of_the_loaded_model(recipe, kind):
    import transformers

    folder = tiny.decoder("model", kind, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    shape = kit.plan(recipe.replace({"model.name": folder})).shape
    assert shape.why_rough is None and shape.weights == model.num_parameters()
    assert shape.cache.of_sequence(5) == cached_bytes(model, 5)
    # A full window also holds the token that is being decoded.
    assert shape.cache.of_sequence(40) == cached_bytes(model, 40) + shape.cache.sliding


@pytest.mark.slow
@pytest.mark.torch
def test_the_known_models_are_counted_as_transformers_counts_them_today():
    assert json.loads(known.COUNTED.read_bytes()) == known.count(), "run: python -m kit.planning.known"


@pytest.mark.parametrize(("name", "published"), [
    ("microsoft/phi-4", 14_659_507_200),
    ("Qwen/Qwen2.5-1.5B-Instruct", 1_543_714_304),
    ("google/flan-t5-small", 76_961_152),
    ("google/gemma-3-1b-it", 999_885_952),
    ("openai/gpt-oss-20b", 20_914_757_184),
    ("Qwen/Qwen3-VL-4B-Instruct", 4_437_815_808),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", 256_484_928),
])  # fmt: skip
def test_a_known_model_needs_neither_the_network_nor_a_worker(recipe, monkeypatch, name, published):
    monkeypatch.delattr(shapes, "describe")
    plan = kit.plan(recipe.replace({"model.name": name, "model.bits": 16}), gpu="h100").as_json()
    assert (plan["parameters"], plan["verdict"]) == (published, "fits")
    assert bool(plan["vision_parameters"]) == ("VL" in name)


def test_an_answer_is_kept_on_disk_until_what_it_rests_on_changes(recipe, monkeypatch, tmp_path):
    asked, ask = [], descriptions.ask
    monkeypatch.setattr(descriptions, "ask", lambda *arguments: asked.append(1) or ask(*arguments))
    monkeypatch.setattr(descriptions, "cache_folder", lambda: tmp_path / "cache")

    def is_asked(changes=None, **config):
        monkeypatch.setattr(descriptions, "_remembered", {})  # as in a new process
        asked.clear()
        planned(recipe, changes, **config)
        return bool(asked)

    assert is_asked() and not is_asked() and not is_asked({"model.lora.rank": 32, "model.bits": 4})
    assert is_asked(intermediate_size=96) and is_asked({"model.lora.targets": ("q_proj",)})
    for file in tmp_path.glob("cache/shapes/*"):
        file.write_text("{")
    assert is_asked() and not is_asked()
    monkeypatch.setattr(descriptions, "_versions", lambda: ["newer"])
    assert is_asked()


def test_the_plan_shows_the_share_that_lora_covers(recipe):
    assert planned(recipe).as_json()["lora_coverage"] == 1
    some = planned(recipe, {"model.lora.targets": ("q_proj", "v_proj")})
    assert some.as_json()["lora_coverage"] == pytest.approx((64 + 32) / (2 * 64 + 2 * 32 + 3 * 128), abs=1e-4)
    assert "LoRA adapts 17%" in str(some)
    assert some.shape.adapter_weights(4) == 2 * 4 * ((64 + 64) + (64 + 32))
    assert planned(recipe, {"model.lora": None}).as_json()["lora_coverage"] is None


@pytest.mark.parametrize("command", ["plan", "train"])
def test_a_target_that_matches_nothing_is_refused_before_any_download(cli, command):
    result = cli(command, "demo", "--set", 'model.lora.targets=["q_proj", "v_prog"]')
    assert result.code == 2 and "Did you mean 'v_proj'?" in result.err and not Path("runs").exists()


@pytest.mark.parametrize(("skipped", "quantised"), [
    (None, 2 * 9 * 64 * 64),
    (["lm_head", "model.layers.1.mlp"], 12 * 64 * 64),
    (["self_attn", "down_proj"], 2 * 4 * 64 * 64),
])  # fmt: skip
def test_a_4_bit_repository_keeps_its_own_layers_in_16_bits(recipe, skipped, quantised):
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": skipped}
    plan = planned(recipe, {"model.bits": 16}, quantization_config=stored)
    assert plan.budget.weights == pytest.approx(0.516 * quantised + 2 * (plan.shape.weights - quantised), rel=1e-3)


def test_a_model_that_transformers_does_not_know_is_rough_and_never_refused(recipe):
    small = planned(recipe, **UNKNOWN)
    assert small.verdict == "may fit" and small.fits and small.as_json()["lora_coverage"] is None
    assert "rough" in str(small) and "from_next_year" in small.as_json()["why_rough"]
    huge = planned(recipe, hidden_size=2**17, intermediate_size=2**20, **UNKNOWN)
    assert huge.verdict == "may not fit" and not huge.fits
    assert plan_to_run(huge.recipe).verdict == "may not fit"


def test_another_stored_format_is_rough_unless_the_model_is_hopeless(recipe):
    stored = {"quantization_config": {"quant_method": "awq"}}
    assert planned(recipe, **stored).verdict == "may fit"
    assert planned(recipe, intermediate_size=2**27, **stored).verdict == "does not fit"


def test_a_models_own_code_runs_only_if_the_recipe_trusts_it(recipe, tmp_path):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = tiny.weightless(tmp_path / "own", auto_map=classes, **UNKNOWN)
    Path(folder, "own.py").write_text(f"""
from transformers import LlamaConfig, LlamaForCausalLM
open({str(tmp_path / "ran")!r}, "w").close()

class OwnConfig(LlamaConfig):
    model_type = "from_next_year"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
""")
    recipe = recipe.replace({"model.name": folder})
    assert "trust_remote_code" in kit.plan(recipe).shape.why_rough and not Path("ran").exists()
    trusted = kit.plan(recipe.replace({"model.trust_remote_code": True}))
    assert Path("ran").exists() and trusted.verdict == "fits"
    assert trusted.shape.weights == planned(recipe).shape.weights


@pytest.mark.parametrize(("config", "message"), [
    ([1], "not a model's config"),
    ({"model_type": "llama", "text_config": 3}, "not a model's config"),
    ({"model_type": "llama", "num_hidden_layers": 10**9}, "the plan takes 1,000"),
    ({"model_type": "resnet"}, "Is it a transformer language model"),
])  # fmt: skip
def test_a_config_of_no_language_model_is_refused(recipe, config, message):
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(kit.KitError, match=message):
        kit.plan(recipe.replace({"model.name": "."}))


@pytest.mark.parametrize(("on_gpu", "verdict"), [(True, "does not fit"), (False, "fits")])
def test_running_out_in_a_measured_step_decides_only_for_that_kind_of_device(on_gpu, verdict):
    measured = Measurement("a device", on_gpu, 14.56, 11.0, 16, 16, ran_out="Ran out of memory while sampling.")
    plan = dataclasses.replace(kit.plan("qwen-gsm8k", gpu="t4"), measured=measured)
    assert plan.verdict == verdict and plan.fits != on_gpu
    assert "while sampling." in str(plan) and "No setting" not in plan.advice


def test_without_standby_the_update_fits_beside_the_whole_engine(monkeypatch):
    recipe = kit.load_recipe("qwen-gsm8k", {"model.name": "Qwen/Qwen3-VL-4B-Instruct"})
    plan = kit.plan(recipe, gpu="4090")
    budget = plan.budget
    assert plan.sampler == "vllm" and plan.verdict == "fits" and "standby is off" in " ".join(str(plan).split())
    assert budget.weights + budget.kv_cache + budget.activations + budget.logits < budget.peak < budget.capacity
    monkeypatch.setenv("UNSLOTH_VLLM_STANDBY_VISION", "1")
    assert kit.plan(recipe, gpu="4090").budget.kv_cache > budget.kv_cache


def test_gpt_oss_fits_a_t4_with_its_embedding_in_ram(monkeypatch):
    changes = {"model.name": "openai/gpt-oss-20b", "model.bits": 4, "model.lora.rank": 4, "grpo.group_size": 2}
    recipe = kit.load_recipe("qwen-gsm8k", changes | {"grpo.max_prompt_tokens": 256, "grpo.max_new_tokens": 512})
    small, large = (kit.plan(recipe, gpu=gpu) for gpu in ("t4", "h100"))
    assert small.verdict == "fits" and small.budget.setup.offload_embedding
    assert not large.budget.setup.offload_embedding
    assert large.budget.weights - small.budget.weights == pytest.approx(2 * 201088 * 2880)
    monkeypatch.setenv("WORLD_SIZE", "2")  # Unsloth then declines
    assert not kit.plan(recipe, gpu="t4").budget.setup.offload_embedding
