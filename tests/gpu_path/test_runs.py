"""Sampling, evaluating, stopping and chatting, on the real engine and on Unsloth's own generation."""

import contextlib
import json
import os
import runpy
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

import kit
from benchmarks import prefill
from kit.backends.unsloth_gpu import UnslothVllm
from kit.commands import gpu_check
from kit.commands.loaded_model import load_model
from kit.commands.preflight import prepare
from kit.core.protocols import SamplingParams
from kit.planning import toy_model
from kit.planning.planner import plan_to_run
from kit.rollouts.collector import sample_all
from kit.support.errors import Interrupted
from tests.support import stop_cases, stream_cases, tiny
from tests.support.marks import slow_but

t4 = pytest.mark.only_on("t4")
not_t4 = pytest.mark.only_on("4090")
trouble = {}


def troubled(completion_ids, tied, log_extra, trainer_state):
    trouble.pop(trainer_state.global_step, lambda: None)()
    return tiny.low_tokens(completion_ids, tied, log_extra)


def loaded(recipe):
    prepared = prepare(plan_to_run(recipe))
    return load_model(prepared.plan, prepared.chat)


@pytest.mark.parametrize("sampling", slow_but(["vllm", "transformers"], "vllm"), indirect=True)
def test_resuming_in_the_middle_of_a_round_is_exact(sampling, monkeypatch):
    changes = {"rewards": [troubled], "grpo.steps": 5, "grpo.num_iterations": 2, "grpo.beta": 0.1, "data.held_out": 0}
    recipe = sampling.replace(changes | {"grpo.prompts_per_step": 2, "grpo.max_new_tokens": 4})
    unbroken = kit.train(recipe, "unbroken", check=False)
    monkeypatch.setitem(trouble, 2, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted, match="Step 3 is saved"):
        kit.train(recipe, "run", check=False)
    run = kit.train(recipe, "run", resume=True, check=False)
    assert tiny.lines(run, "rollouts") == tiny.lines(unbroken, "rollouts")
    assert tiny.weights(run) == tiny.weights(unbroken)


@pytest.mark.slow
@t4
def test_evaluation_chat_and_a_second_run_in_one_process(sampling, plain, policies):
    recipe, before = sampling.replace({"grpo.steps": 2}), dict(os.environ)
    first, second = (kit.train(recipe, out, check=False) for out in ("first", "second"))
    assert tiny.weights(first) == tiny.weights(second)
    assert (
        tiny.lines(first, "replies/before")
        == tiny.lines(second, "replies/before")
        != tiny.lines(first, "replies/after")
    )
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & (
        os.environ.keys() - before.keys()
    )  # or it would be wrapped in DDP
    assert kit.evaluate(first).record["metrics"] == first.evaluation.record["metrics"]

    answer, messages = kit.chat(first, "1 + 1", base=True), [{"role": "user", "content": "1 + 1"}]
    expected = [plain.call("greedy", recipe, adapter, messages) for adapter in (first.path.resolve() / "adapter", None)]
    assert [answer.text, answer.base] == [
        policies[0].chat.decode(ids) for ids in expected
    ] and answer.text != answer.base
    if recipe.model.sampler == "vllm":
        assert len(policies) == 1
        with pytest.raises(kit.KitError, match="Restart"):
            kit.train(recipe.replace({"model.lora.rank": 8}), "third", check=False)
        with pytest.raises(kit.KitError, match="this run's context is 104"):
            kit.chat(first, "1 + " * 50)


@not_t4
def test_the_seed_decides_the_samples_and_leaves_numpy_alone(sampling):
    import numpy as np

    model = loaded(sampling)
    np.random.seed(1)
    first, same, other = (sample_all(model.sampler, [[5, 6, 7]] * 8, SamplingParams(6), seed) for seed in (1, 1, 2))
    assert [sample.ids for sample in first] == [sample.ids for sample in same] != [sample.ids for sample in other]
    assert len({tuple(sample.ids) for sample in first}) == 8
    assert np.random.random() == np.random.RandomState(1).random_sample()
    assert all(sample.is_finished == (sample.ids[-1] in {2, *range(230, 261)}) for sample in first + other)


@pytest.mark.slow
@not_t4
def test_a_stop_string_ends_a_sample_at_the_token_that_completes_it(sampling, monkeypatch):
    from vllm import LLMEngine

    model, steps = loaded(sampling), []
    step = LLMEngine.step
    monkeypatch.setattr(LLMEngine, "step", lambda engine: steps.append(None) or step(engine))
    stop_cases.agree_with_cutting_afterwards(model, prompts=12, tokens=10)

    # The work stops too: here, any ASCII character is a stop string.
    model.policy.model.get_input_embeddings().register_forward_pre_hook(lambda *_: steps.append(None))
    work = []
    for stop in ((), tuple(map(chr, range(128)))):
        steps.clear()
        sample_all(model.sampler, [[5, 6, token] for token in range(40, 44)], SamplingParams(16, 0, stop=stop), 0)
        work.append(len(steps))
    assert work[1] < work[0]


@not_t4
def test_late_requests_join_in_and_decoding_goes_on_while_a_reward_waits(sampling):
    stream_cases.draws_do_not_depend_on_arrival(loaded(sampling).sampler, tolerance=0.05)


@pytest.mark.slow
@t4
def test_the_recipe_decides_the_decoding_and_the_models_generation_config_does_not(sampling, plain):
    folder = shutil.copytree(sampling.model.name, Path("model").resolve())
    shipped = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(shipped | {"repetition_penalty": 50.0}))
    recipe, messages = sampling.replace({"model.name": folder}), [{"role": "user", "content": tiny.CHATML[:60]}]
    model = loaded(recipe)
    expected, prompt = plain.call("greedy", recipe, None, messages), model.policy.chat.encode(messages)

    def ids(**settings):
        return sample_all(model.sampler, [prompt], SamplingParams(8, **settings), 0)[0].ids

    assert ids(temperature=0) == ids(top_k=1) == ids(top_p=1e-3) == ids(min_p=1.0) == expected != ids()
    assert ids(temperature=0, repetition_penalty=50.0) != expected


@pytest.mark.slow
@not_t4
@pytest.mark.parametrize("held_out", [4, 0], ids=["in held-out scoring", "in a step"])
def test_after_ctrl_c_in_the_engine_the_next_call_works(recipe, monkeypatch, held_out):
    from vllm import LLMEngine

    step, calls = LLMEngine.step, []

    def interrupted(engine):
        calls.append(engine.engine_core.engine_core.scheduler.has_requests())
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        assert any(calls[-100:]), "vLLM would wait for ever"
        return step(engine)

    recipe = recipe.replace({"grpo.steps": 1, "data.held_out": held_out})
    unbroken = kit.train(recipe, "unbroken", check=False)
    monkeypatch.setattr(LLMEngine, "step", interrupted)
    with pytest.raises(Interrupted):
        kit.train(recipe, "run", check=False)
    assert tiny.weights(kit.train(recipe, "run", resume=True, check=False)) == tiny.weights(unbroken)


@not_t4
def test_a_round_is_one_wave_and_the_engine_sleeps_after_it(recipe, monkeypatch, policies):
    from vllm import LLMEngine

    step, calls = LLMEngine.step, []
    monkeypatch.setattr(LLMEngine, "step", lambda engine: calls.append(None) or step(engine))
    model = loaded(recipe.replace({"grpo.group_size": 20, "grpo.prompts_per_step": 7}))
    sample_all(model.sampler, [[5, 6, 7]] * 140, SamplingParams(1), 0)
    scheduler = policies[0].model.vllm_engine.llm_engine.vllm_config.scheduler_config
    assert scheduler.max_num_batched_tokens == model.plan.budget.setup.max_batched_tokens
    assert len(calls) == model.sampler.iterations == 1 and policies[0].model.vllm_engine.llm_engine.is_sleeping()


@pytest.mark.slow
@not_t4
def test_the_check_samples_from_the_model(sampling):
    sampled = kit.check(sampling, groups=2).sampled
    assert sampled["best"]["reward"] > sampled["worst"]["reward"]


@pytest.mark.slow
@not_t4
@pytest.mark.parametrize(("fault", "message"), [
    ({"max_seq_length": 50}, "cut to 50"),
    ({"fast_inference": False}, "without vLLM"),
    ({"load_in_4bit": False}, "in 4 bits"),
])  # fmt: skip
def test_what_unsloth_only_prints_is_an_error(recipe, monkeypatch, fault, message):
    from unsloth import FastLanguageModel

    load = FastLanguageModel.from_pretrained

    def faulty(**arguments):
        if fault.get("fast_inference") is False:
            del arguments["max_num_seqs"], arguments["max_num_batched_tokens"]
        return load(**arguments | fault)

    monkeypatch.setattr(FastLanguageModel, "from_pretrained", faulty)
    with pytest.raises(kit.KitError, match=message):
        loaded(recipe.replace({"model.bits": 4}))


@not_t4
def test_a_process_that_unsloth_has_not_patched_or_has_is_an_error(recipe, monkeypatch):
    import trl

    with pytest.raises(kit.KitError, match="needs plain transformers"):
        loaded(recipe.replace({"model.device": "cpu"}))
    monkeypatch.setattr(trl, "GRPOTrainer", type("GRPOTrainer", (), {}))
    with pytest.raises(kit.KitError, match="did not patch"):
        loaded(recipe)


@pytest.mark.slow
@pytest.mark.parametrize(("sampler", "bits", "fault", "failing"), [
    pytest.param("vllm", 4, None, [], marks=t4),
    pytest.param("vllm", 16, None, [], marks=not_t4),
    pytest.param("transformers", 16, None, [], marks=not_t4),
    pytest.param("vllm", 16, "folds", ["with a small update"], marks=not_t4),
    pytest.param("vllm", 16, "ignores", ["with an adapter", "with a small update"], marks=not_t4),
    pytest.param("transformers", 16, "halves", ["gradient"], marks=not_t4),
])  # fmt: skip
def test_the_gpu_check_tells_whether_the_sampler_sees_the_adapter(tmp_path, monkeypatch, sampler, bits, fault, failing):
    from unsloth_zoo import vllm_utils

    from kit.backends.learning.learner import TrainerLearner
    from kit.backends.sampling.vllm_engine import VllmSampler

    session = VllmSampler.session

    @contextlib.contextmanager
    def folded(engine):
        with session(engine), vllm_utils.merged_rollout(engine._adapter.state):
            engine._adapter = None
            engine._llm.reset_prefix_cache()
            yield

    monkeypatch.setattr(gpu_check, "_PROMPT_TOKENS", 40)
    monkeypatch.setattr(gpu_check, "_STEPS", 1)
    if fault == "folds":  # Unsloth's own round(W + sBA)
        monkeypatch.setattr(vllm_utils, "_merged_rollout_mode", lambda: "all")
        monkeypatch.setattr(VllmSampler, "session", folded)
    if fault == "halves":
        backward = TrainerLearner.backward
        monkeypatch.setattr(TrainerLearner, "backward", lambda self, rows, share: backward(self, rows, share / 2))
    if fault == "ignores":
        monkeypatch.setattr(vllm_utils, "load_lora", lambda *_, **__: None)
    items = gpu_check.trial(str(toy_model.build(tmp_path / "toy", 128)), sampler, bits, tmp_path / "run").items
    assert len(items) == 6 and {item.name: item.status for item in items if item.status != "ok"} == dict.fromkeys(
        failing, "error"
    ), items


@t4
def test_a_servers_4_bit_layers_compute_in_float16(monkeypatch):
    import bitsandbytes
    import torch
    from vllm_bnb_plugin.quantization import linear

    method, seen = linear.BitsAndBytesLinearMethod, []
    monkeypatch.setattr(method, "_apply_4bit_weight", method._apply_4bit_weight)  # so that it is put back
    monkeypatch.setattr(linear, "apply_bnb_4bit", lambda *a: (seen.append(a[0].dtype), linear._apply_bnb_4bit(*a)))
    runpy.run_module("kit.backends.served_float16")
    weight, state = bitsandbytes.functional.quantize_4bit(torch.randn(64, 128).bfloat16(), quant_type="nf4")
    weight.bnb_quant_state, weight.bnb_shard_offsets = {0: state}, [0, len(weight)]
    x, bias = torch.randn(2, 3, 128).half(), torch.randn(64).half()
    out = method._apply_4bit_weight(None, SimpleNamespace(weight=weight), x, bias)
    wanted = x.float() @ bitsandbytes.functional.dequantize_4bit(weight, state).float().T + bias
    assert seen == [out.dtype] == [torch.float16] and (out - wanted).norm() < 0.01 * wanted.norm()


@t4
@pytest.mark.parametrize("switch", ["", "1"])
def test_unsloth_does_not_fold_the_adapter_in_though_it_was_imported_first(gpu, monkeypatch, switch):
    from unsloth_zoo import vllm_utils

    monkeypatch.setenv("UNSLOTH_VLLM_MERGED_ROLLOUT", switch)
    monkeypatch.setattr(vllm_utils, "_merged_rollout_auto_platform", lambda: None)  # as on a real GPU
    assert vllm_utils._merged_rollout_enabled()
    UnslothVllm(gpu).start()
    assert not vllm_utils._merged_rollout_enabled()


@pytest.mark.slow
@not_t4
def test_an_episodes_history_is_computed_once_under_one_waking(recipe):
    counted = prefill.measure(prefill.recipe_for(recipe.model.replace(bits=16), words=16))
    assert counted["turns"] == prefill.TURNS and counted["sleeps"] == 1
    assert 1 <= counted["ratio"] <= 1.3
