"""What the kit really passes on a GPU, against the installed Unsloth and vLLM."""

import dataclasses
import inspect
import itertools
from pathlib import Path

import pytest

import kit
from kit.backends import unsloth_gpu
from kit.backends.learning.grpo_config import config_arguments
from kit.backends.loading import unsloth_tables
from kit.core.budget import GIB
from kit.planning import shapes
from kit.planning.planner import make_plan
from kit.support.gpu import GPU, GPUS
from kit.support.listing import recipe_files
from tests.support.rehearsal.nvml import capability_of


def config_of(shape):
    import transformers

    kept = round(shape.kept_16_bit * shape.linear_weights / (3 * shape.hidden * shape.mlp) - 0.49)
    config = transformers.LlamaConfig(
        hidden_size=shape.hidden, intermediate_size=shape.mlp, num_hidden_layers=shape.layers, head_dim=shape.head_dim,
        num_attention_heads=shape.heads, num_key_value_heads=shape.kv_heads, vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied, max_position_embeddings=16384,
    )  # fmt: skip
    if kept:
        config.quantization_config = {
            "quant_method": "bitsandbytes",
            "llm_int8_skip_modules": [f"model.layers.{i}.mlp" for i in range(kept)],
        }
    return config


@pytest.fixture
def plug_in(monkeypatch):
    import torch
    from unsloth_zoo import vllm_utils

    def plug(gpu, taken=0.4 * GIB):
        total = int(gpu.memory_gib * GIB)
        monkeypatch.setattr(vllm_utils, "get_mem_info", lambda: (int(total - taken), total))
        monkeypatch.setattr(vllm_utils, "get_target_device", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability_of(gpu))
        return vllm_utils

    return plug


def named_in(function):
    return {
        p.name
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


@pytest.mark.parametrize("name", sorted(set(recipe_files()) - {"t5-summary"}))
def test_a_shipped_recipe_reaches_trl_and_vllm_unchanged(name, gpu, plug_in):
    import torch
    import trl
    import vllm

    recipe = kit.load_recipe(name)
    plan = make_plan(recipe, gpu)
    goes_without = name == "gpt-oss-2048" or (name, gpu.name) == ("gemma-gsm8k", "T4")
    assert plan.fits and plan.sampler == ("transformers" if goes_without else "vllm")
    setup = plan.budget.setup

    wanted = config_arguments(recipe.grpo, setup, "out", on_gpu=True)
    assert wanted.keys() <= named_in(trl.GRPOConfig.__init__)
    assert (wanted["fp16"], wanted["bf16"]) == (gpu.name == "T4", gpu.name != "T4")
    config = trl.GRPOConfig(**wanted)
    assert {key: getattr(config, key) for key in wanted} == wanted | {"report_to": []}
    if goes_without:
        return

    loaded, options = plan.backend.repository(recipe.model), plan.backend.loader_options(recipe.model, setup)
    del options["fast_inference"]
    Path(loaded).mkdir(parents=True)  # or vLLM would look for it on the hub
    engine = plug_in(gpu).load_vllm(
        loaded,
        config_of(plan.shape),
        use_bitsandbytes=recipe.model.bits == 4,
        max_seq_length=recipe.grpo.context,
        dtype=getattr(torch, setup.precision),
        return_args=True,
        **options,
    )
    accepted = vllm.EngineArgs(**engine)
    assert accepted.max_model_len == recipe.grpo.context
    assert accepted.enable_sleep_mode and accepted.max_lora_rank >= recipe.model.lora.rank
    assert accepted.gpu_memory_utilization == pytest.approx(setup.memory_share, abs=0.03)
    assert accepted.max_num_seqs >= plan.recipe.grpo.completions_per_step  # one wave


@pytest.mark.only_on("t4")
@pytest.mark.parametrize("bits", [4, 16])
def test_the_plan_knows_which_repository_unsloth_loads_for_every_name(bits):
    from unsloth.models.loader_utils import get_model_name
    from unsloth.models.mapper import FLOAT_TO_INT_MAPPER, INT_TO_FLOAT_MAPPER

    names = sorted({*FLOAT_TO_INT_MAPPER, *INT_TO_FLOAT_MAPPER})
    ours = {name: unsloth_tables.mirror(name, bits).lower() for name in names}
    assert len(names) > 500
    assert ours == {name: get_model_name(name, load_in_4bit=bits == 4).lower() for name in names}


@pytest.mark.only_on("t4")
def test_the_plan_knows_what_a_t4_cannot_run_under_vllm():
    from unsloth.models import loader
    from vllm.config import model

    assert model._FLOAT16_NOT_SUPPORTED_MODELS.keys() == unsloth_gpu.NO_FLOAT16_IN_VLLM
    assert all(unsloth_tables.needs_bfloat16([name]) for name in loader.VLLM_NEEDS_SM80_MODEL_TYPES)


@pytest.mark.only_on("t4")
@pytest.mark.parametrize("loss", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
@pytest.mark.parametrize("scale", [None, "none", "group"])
def test_no_loss_type_makes_unsloth_change_the_objective(recipe, loss, scale):
    import trl

    recipe = recipe.replace({"grpo.loss_type": loss, "grpo.scale_rewards": scale})
    wanted = config_arguments(recipe.grpo, make_plan(recipe, GPUS["t4"]).budget.setup, "out", on_gpu=True)
    config = trl.GRPOConfig(**wanted)
    # The kit scales advantages itself, so Unsloth's overriding scale_rewards for dr_grpo reaches nothing.
    for key in ("beta", "epsilon_high", "mask_truncated_completions", "loss_type", "importance_sampling_level"):
        assert getattr(config, key) == wanted[key]


@pytest.mark.only_on("t4")
def test_the_plan_never_fits_where_unsloth_would_cut_the_context(plug_in):
    decoders = [shape for shape in shapes.KNOWN.values() if not shape.encoder_layers]
    gpus = [*GPUS.values(), *(GPU("small", gib) for gib in (4.0, 6.0, 8.0, 11.0, 12.0, 13.0, 16.0))]
    verdicts = []
    for shape, bits in itertools.product(decoders, (4, 16)):
        shape = dataclasses.replace(shape, kept_16_bit=0.075 * (bits == 4))
        config = config_of(shape)
        weights = plug_in(gpus[0]).vllm_weights_memory_usage(config, load_in_4bit=bits == 4)
        for gpu, context, rank, share in itertools.product(gpus, (512, 2048, 16384), (8, 128), (None, 0.6)):
            model = kit.Model("x", bits=bits, lora=kit.Lora(rank=rank), memory_share=share)
            grpo = kit.GRPO(prompts_per_step=2, max_prompt_tokens=context // 2, max_new_tokens=context // 2)
            planned = unsloth_gpu.UnslothVllm(gpu).budget(model, grpo, shape)
            tokens = plug_in(gpu).approximate_vllm_memory_usage(
                config, bits == 4, False, context, planned.setup.memory_share, max_lora_rank=rank, weight_bytes=weights
            )[0]
            verdicts.append((planned.verdict != "does not fit", tokens >= context))
    assert (True, False) not in verdicts
    assert verdicts.count((True, True)) > 1000 and verdicts.count((False, False)) > 100
