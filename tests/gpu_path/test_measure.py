"""`kit plan --measure`, and what the plan says that a GPU quantises, through Unsloth's real loader."""

import pytest

import kit
from kit.commands import plan_measure
from tests.cpu_path.test_measure import IN_4_BITS
from tests.support import tiny
from tests.support.workers import InProcess

EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPT_OSS = {
    "model_type": "gpt_oss",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "quantization_config": IN_4_BITS | {"llm_int8_skip_modules": ["lm_head", "router"]},
}


@pytest.mark.only_on("4090")
def test_a_step_is_measured_in_4_bits_under_vllm_as_on_a_smaller_gpu(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_measure, "cache_folder", lambda: tmp_path)
    # In this process, to save importing Unsloth and vLLM again. tests/cpu_path has the real worker.
    monkeypatch.setattr(plan_measure, "Worker", InProcess)
    folder = tiny.weightless("model", quantization_config=IN_4_BITS)
    plan = kit.plan(recipe.replace({"model.name": folder, "model.bits": 4}), gpu="t4", measure=True)
    measured = plan.measured
    assert plan.fits and plan.sampler == "vllm" and (measured.device, measured.limit_gib) == ("RTX 4090", 14.56)
    assert measured.estimated_peak_gib == plan.as_json()["peak_gib"]
    assert measured.sequences == 12 and 48 < measured.sampled_tokens <= 96
    assert "peak, GiB" in str(plan)


@pytest.mark.only_on("t4")
@pytest.mark.parametrize("config", [{}, {"quantization_config": IN_4_BITS}, EXPERTS, GPT_OSS])
def test_the_plan_counts_what_unsloth_quantises_and_adapts(recipe, tmp_path, config):
    changes = {"model.name": tiny.weightless("model", **config), "model.bits": 4, "model.sampler": "transformers"}
    plan = kit.plan(recipe.replace(changes))
    (tmp_path / "scratch").mkdir()
    folder = plan_measure._stand_in(plan, tmp_path / "scratch")
    chat = plan_measure.ChatFormat.load(str(folder))
    policy = plan.backend.load(plan.recipe.model.replace({"name": str(folder)}), recipe.grpo, plan.budget.setup, chat)
    packed = [weight for weight in policy.model.parameters() if type(weight).__name__ == "Params4bit"]
    assert sum(2 * weight.nbytes for weight in packed) == plan.shape.quantised_weights(on_gpu=True)
    assert sum(weight.numel() for weight in policy.parameters) == plan.shape.adapter_weights(4)
