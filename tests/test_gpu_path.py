"""What the kit really passes on a GPU, against the installed Unsloth and vLLM."""

import dataclasses
import inspect
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

import kit
from kit.checks import shapes
from kit.checks.budget import GIB, budget
from kit.planning.plan import make_plan
from kit.engine import loading, settings, stack
from kit.support.gpu import GPUS, GPU
from kit.support.listing import recipe_files
from kit.backends.unsloth_tables import mirror
from tests import fake_card, tiny

pytestmark = pytest.mark.fake_card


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

    def plug(card, taken=0.4 * GIB):
        total = int(card.memory_gib * GIB)
        monkeypatch.setattr(vllm_utils, "get_mem_info", lambda: (int(total - taken), total))
        monkeypatch.setattr(vllm_utils, "get_target_device", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda *_: tuple(map(int, str(card.capability).split(".")))
        )
        return vllm_utils

    return plug


def named_in(function):
    return {
        p.name
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


@pytest.mark.parametrize("card", [GPUS["t4"], GPUS["4090"]], ids=["t4", "24gb"])
@pytest.mark.parametrize("name", sorted(set(recipe_files()) - {"t5-summary"}))
def test_a_shipped_recipe_reaches_unsloth_and_vllm_unchanged(name, card, pytestconfig, plug_in, monkeypatch):
    import transformers
    import trl
    import vllm
    from unsloth.models.llama import FastLlamaModel
    from unsloth.models.loader_utils import get_model_name

    recipe = kit.load_recipe(name)
    plan = make_plan(recipe, card)
    assert plan.fits
    setup = plan.budget.setup
    from_pretrained, get_peft_model = pytestconfig.unsloth_loaders
    arguments = loading.loader_arguments(recipe.model, recipe.grpo, setup)
    assert arguments.keys() <= named_in(from_pretrained)
    assert arguments.keys() - {"use_gradient_checkpointing"} <= named_in(FastLlamaModel.from_pretrained)
    assert loading.adapter_arguments(recipe.model.lora, recipe.grpo, setup).keys() <= named_in(get_peft_model)
    loaded = get_model_name(recipe.model.name, load_in_4bit=recipe.model.bits == 4)
    assert loaded.lower() == mirror(recipe.model.name, recipe.model.bits).lower()

    wanted = settings.config_arguments(recipe.grpo, setup, "out")
    assert wanted.keys() <= named_in(trl.GRPOConfig.__init__)
    assert (wanted["fp16"], wanted["bf16"]) == (card.name == "T4", card.name != "T4")
    monkeypatch.setattr(transformers.training_args, "is_torch_bf16_gpu_available", lambda: card.has_bfloat16)
    config = trl.GRPOConfig(**wanted)
    assert hasattr(config, "unsloth_num_chunks")
    assert {key: getattr(config, key) for key in wanted} == wanted | {"report_to": []}

    for variable, value in stack.environment(setup).items():
        monkeypatch.setenv(variable, value)
    Path(loaded).mkdir(parents=True)  # or vLLM would look for it on the hub
    engine = plug_in(card).load_vllm(
        loaded,
        config_of(plan.shape),
        use_bitsandbytes=arguments["load_in_4bit"],
        return_args=True,
        **{key: arguments[key] for key in ("gpu_memory_utilization", "max_seq_length", "dtype", "max_lora_rank")},
    )
    accepted = vllm.EngineArgs(**engine)
    assert accepted.max_model_len == recipe.grpo.context
    assert accepted.enable_sleep_mode and accepted.max_lora_rank >= recipe.model.lora.rank
    assert accepted.gpu_memory_utilization == pytest.approx(setup.memory_share, abs=0.03)


@pytest.mark.parametrize("loss", ["grpo", "dapo", "dr_grpo", "gspo"])
@pytest.mark.parametrize("scale", [None, "none", "group"])
def test_no_loss_type_makes_unsloth_change_the_objective(recipe, loss, scale):
    import trl

    recipe = recipe.replace({"grpo.loss_type": loss, "grpo.scale_rewards": scale})
    wanted = settings.config_arguments(recipe.grpo, make_plan(recipe, GPUS["t4"]).budget.setup, "out")
    config = trl.GRPOConfig(**wanted)
    # The kit scales advantages itself, so Unsloth's overriding scale_rewards for dr_grpo reaches nothing.
    for key in ("beta", "epsilon_high", "mask_truncated_completions", "loss_type", "importance_sampling_level"):
        assert getattr(config, key) == wanted[key]


def test_the_plan_never_fits_where_unsloth_would_cut_the_context(plug_in):
    decoders = [shape for shape in shapes.KNOWN.values() if not shape.encoder_layers]
    cards = [*GPUS.values(), *(GPU("small", gib) for gib in (4.0, 6.0, 8.0, 11.0, 12.0, 13.0, 16.0))]
    verdicts = []
    for shape, bits in itertools.product(decoders, (4, 16)):
        shape = dataclasses.replace(shape, kept_16_bit=0.075 * (bits == 4))
        config = config_of(shape)
        weights = plug_in(cards[0]).vllm_weights_memory_usage(config, load_in_4bit=bits == 4)
        for card, context, rank, share in itertools.product(cards, (512, 2048, 16384), (8, 128), (None, 0.6)):
            model = kit.Model("x", bits=bits, lora=kit.Lora(rank=rank), memory_share=share)
            planned = budget(model, kit.GRPO(max_prompt_tokens=context // 2, max_new_tokens=context // 2), shape, card)
            tokens = plug_in(card).approximate_vllm_memory_usage(
                config, bits == 4, False, context, planned.setup.memory_share, max_lora_rank=rank, weight_bytes=weights
            )[0]
            verdicts.append((planned.verdict != "does not fit", tokens >= context))
    assert (True, False) not in verdicts
    assert verdicts.count((True, True)) > 1000 and verdicts.count((False, False)) > 100


def test_vllm_gets_the_adapter_the_decoding_and_every_stop_token(recipe):
    import trl

    kit.train(recipe.replace({"grpo.top_p": 0.9, "grpo.temperature": 0.7, "grpo.min_p": 0.01}), "run", check=False)
    assert trl.GRPOTrainer.__name__ == "UnslothGRPOTrainer"
    (policy,) = loading._resident.values()
    engine = policy.network.vllm_engine
    assert engine.is_asleep and {request for _, request in engine.calls} == {"the live adapter"}
    assert [parameters.temperature for parameters, _ in engine.calls] == [0, 0.7, 0.7, 0.7, 0]
    parameters = engine.calls[1][0]
    assert (parameters.top_p, parameters.min_p, parameters.max_tokens) == (0.9, 0.01, 8)
    assert {2, 230, 260} <= set(parameters.stop_token_ids)
    assert policy.tokenizer.pad_token == "<|spare|>"


def test_the_stand_in_engine_takes_what_vllm_takes():
    import vllm
    from unsloth_zoo import vllm_utils

    for method in ("generate", "sleep", "wake_up"):
        assert named_in(getattr(fake_card.Engine, method)) <= named_in(getattr(vllm.LLM, method))
    assert "self.model_config = " in inspect.getsource(vllm.LLMEngine.__init__)
    assert {"save_directory", "load_tensors"} <= named_in(vllm_utils.load_lora)
    assert {"max_model_len", "enable_sleep_mode"} <= {
        field.name for field in dataclasses.fields(vllm.config.ModelConfig)
    }


def test_a_second_run_reuses_the_engine_from_the_start_or_says_to_restart(recipe):
    first, second = (kit.train(recipe, out, check=False) for out in ("first", "second"))
    assert (
        tiny.lines(first, "replies/before")
        == tiny.lines(second, "replies/before")
        != tiny.lines(first, "replies/after")
    )
    answer = kit.chat(first, "1 + 1", base=True)
    assert answer.text != answer.base
    with pytest.raises(kit.KitError, match="Restart"):
        kit.train(recipe.replace({"model.lora.rank": 8}), "third", check=False)


def test_vllm_importance_correction_can_be_passed_through(recipe):
    from tests import formulas

    recipe = recipe.replace(formulas.SGD | {"grpo.vllm_importance_sampling_correction": True})
    # The stand-in samples with the trainer's own numbers, so a correction that is aligned right is 1.
    assert formulas.replay(kit.train(recipe, "run", check=False), recipe)[0] < 1e-3


@pytest.mark.parametrize(
    ("fault", "message"),
    [("context", "cut to 50"), ("engine", "without vLLM"), ("patch", "did not patch"), ("bits", "in 4 bits")],
)
def test_what_unsloth_only_prints_is_an_error(recipe, monkeypatch, fault, message):
    import trl
    from unsloth import FastLanguageModel

    def faulty(*arguments, **options):
        network = fake_card.get_peft_model(*arguments, **options)
        if fault == "context":
            network.vllm_engine.llm_engine.model_config.max_model_len = 50
        if fault == "engine":
            del network.vllm_engine
        return network

    monkeypatch.setattr(FastLanguageModel, "get_peft_model", faulty)
    if fault == "patch":
        monkeypatch.setattr(trl, "GRPOTrainer", SimpleNamespace(__name__="GRPOTrainer"))
    with pytest.raises(kit.KitError, match=message):
        kit.train(recipe.replace({"model.bits": 4 if fault == "bits" else 16}), "run", check=False)


@pytest.mark.parametrize("sees_adapter", [True, False])
def test_the_gpu_check_notices_an_engine_that_ignores_the_adapter(model, tmp_path, monkeypatch, sees_adapter):
    from kit.workflow import gpu_check

    generate = fake_card.Engine.generate
    if not sees_adapter:
        monkeypatch.setattr(fake_card.Engine, "generate", lambda *a, lora_request, **k: generate(*a, **k))
    changes = {
        "model.name": model,
        "model.bits": 16,
        "grpo.steps": 3,
        "grpo.learning_rate": 0.02,
        "grpo.max_prompt_tokens": 128,
    }
    items = list(gpu_check.trial(tmp_path / "run", gpu_check._SETTINGS | changes))
    assert [item.status for item in items] == ["ok", "ok", "ok" if sees_adapter else "error"]
