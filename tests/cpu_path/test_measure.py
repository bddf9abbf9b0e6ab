"""`kit plan --measure`, on the CPU."""

import json
from pathlib import Path

import pytest

import kit
from tests.support import servers, tiny

IN_4_BITS = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "load_in_8bit": False,
    "bnb_4bit_compute_dtype": "bfloat16",
    "bnb_4bit_quant_storage": "uint8",
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "llm_int8_enable_fp32_cpu_offload": False,
    "llm_int8_has_fp16_weight": False,
    "llm_int8_threshold": 6.0,
    "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"],
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("kit.commands.plan_measure.cache_folder", lambda: tmp_path / "cache")
    yield
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.slow
def test_a_step_is_measured_from_a_config_alone_and_held_to_the_memory_given(cli):
    """Sixteen completions at once take over 3 GiB, and the libraries about 1.5. The limit is far from both."""
    Path("model").mkdir()
    config = {"model_type": "t5", "d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    config |= {"vocab_size": 100_000, "is_encoder_decoder": True, "decoder_start_token_id": 0}
    Path("model/config.json").write_text(json.dumps(config))
    changes = {"grpo.max_new_tokens": 140, "grpo.group_size": 16, "grpo.prompts_per_step": 1, "grpo.micro_batch": 16}
    result = cli("plan", tiny.recipe_file(".", "model", changes), "--vram", "2.5", "--measure", "--json")
    assert result.out, result.err
    measured = json.loads(result.out)["measured"]
    assert measured["ran_out"] is None and measured["limit_gib"] == 2.5
    assert 0.3 < measured["peak_gib"] <= 2.5 < measured["estimated_peak_gib"]
    assert measured["micro_batch"] < measured["planned_micro_batch"] == 16
    assert measured["sampled_tokens"] > 1600 and measured["update_seconds"] > 0


def test_what_cannot_be_measured_is_refused_before_any_weights_are_written(recipe):
    for config, vram, message in [
        ({"model_type": "from_next_year"}, None, "cannot be measured"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "stored as awq"),
        ({}, 1e-4, "the weights alone take"),
    ]:
        with pytest.raises(kit.KitError, match=message):
            kit.plan(recipe.replace({"model.name": tiny.weightless("other", **config)}), vram=vram, measure=True)


@pytest.mark.parametrize("config", [
    {"tie_word_embeddings": True},
    {"quantization_config": IN_4_BITS},
    {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
])  # fmt: skip
def test_the_random_checkpoint_loads_whole(config, tmp_path, monkeypatch):
    import torch
    import transformers

    from kit.backends.sizing import random_checkpoint

    monkeypatch.setattr(random_checkpoint, "_SHARD_BYTES", 20_000)
    random_checkpoint.write(tmp_path, {"model_type": "llama"} | tiny.CONFIG | config, None)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and len(list(tmp_path.glob("*.safetensors"))) > 1
    logits = model(torch.tensor([[5, 6, 7]])).logits
    assert logits.isfinite().all() and logits.std() > 0
    quantised = [layer for layer in model.modules() if type(layer).__name__ == "Linear4bit"]
    assert len(quantised) == (11 if "quantization_config" in config else 0)


@pytest.mark.slow
def test_with_a_server_the_update_alone_is_measured(recipe):
    measured = kit.plan(recipe.replace({"model.sampler": servers.free_url()}), measure=True).measured
    assert (measured.sequences, measured.sampled_tokens) == (0, 0) and measured.update_seconds > 0
