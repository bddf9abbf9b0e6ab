"""Whole runs on Unsloth's loader, kernels and loss, against the formulas."""

import contextlib
import shutil
from pathlib import Path

import pytest

import kit
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.training.rate import target_kl
from tests import formulas, scripted
from tests.support import advantages, tiny
from tests.support.marks import slow, slow_but
from tests.support.workers import ModuleWorker

t4 = pytest.mark.only_on("t4")  # float16 rounds the least, so it tells a fault from rounding best
TWO_STEPS = formulas.SGD | {"grpo.steps": 2}


@pytest.fixture
def close(gpu):
    """How far rounding alone takes an update from the formulas', as a share of the update."""
    return 0.04 if gpu.has_bfloat16 else 0.01


def train(recipe, changes, out="run"):
    recipe = recipe.replace(TWO_STEPS | changes)
    return kit.train(recipe, out, check=False), recipe


@pytest.mark.parametrize("bits", slow_but([4, 16], 4))
def test_with_kl_on_each_sampler_in_4_and_16_bits(sampling, replay, close, gpu, policies, bits):
    run, recipe = train(sampling, {"model.bits": bits, "grpo.beta": 2.0, "grpo.micro_batch": 5})
    info = RunFolder(run.path).info()
    assert info.device.precision == ("bfloat16" if gpu.has_bfloat16 else "float16")
    assert hasattr(policies[0].model, "vllm_engine") == (recipe.model.sampler == "vllm")
    assert replay(run, recipe)[0] < close and all(0 < line["sampler_gap"] < close for line in run.metrics)
    assert replay(run, recipe.replace({"grpo.beta": 0}))[0] > 2 * close  # the KL term matters


@pytest.mark.parametrize("bits", slow_but([4, 16], 16))
def test_a_steered_step_is_the_formulas_at_the_rate_that_it_records(recipe, replay, close, bits):
    changes = {"model.sampler": "transformers", "model.bits": bits, "grpo.learning_rate": "auto"}
    run, recipe = train(recipe, changes)
    assert replay(run, recipe)[0] < 2 * close and all(line["step_kl"] > 0 for line in run.metrics)
    assert run.metrics[0]["step_kl"] == pytest.approx(target_kl(run.metrics[0]["length"], 2))


@t4
@pytest.mark.parametrize(("loss", "sampler"), [
    ("dapo", "vllm"),
    *slow(("grpo", "transformers"), ("dr_grpo", "transformers"), ("gspo", "vllm"), ("cispo", "vllm")),
])  # fmt: skip
def test_clipping_over_reused_and_presampled_batches(recipe, replay, loss, sampler):
    changes = {"model.sampler": sampler, "grpo.loss_type": loss, "grpo.steps": 4, "grpo.temperature": 0.8}
    changes |= {"grpo.num_iterations": 2, "grpo.steps_per_sample": 2, "grpo.micro_batch": 5}
    changes |= {"grpo.epsilon": 0.05, "grpo.epsilon_high": 0.08, "grpo.mask_truncated_completions": loss == "grpo"}
    run, recipe = train(recipe, changes)
    error, clipped = replay(run, recipe)
    unclipped, _ = replay(run, recipe.replace({"grpo.epsilon": 9, "grpo.epsilon_high": 9}))
    assert clipped > 0 and any(line["clipped"] > 0 for line in run.metrics)
    assert error < min(0.1, unclipped / 3)  # rounding can move a token across the bound


def test_replies_that_are_carried_over_keep_the_probabilities_that_vllm_gave_them(recipe, replay, close):
    run, recipe = train(recipe, scripted.CARRYING | {"grpo.steps": 4, "grpo.prompts_per_step": 2})
    lines = tiny.lines(run, "rollouts")
    assert scripted.spans_updates(run) and len(lines) == sum(line["sampled_completions"] for line in run.metrics)
    error = replay(run, recipe)[0]
    files.write_lines(run.path / "rollouts.jsonl", [line | {"ages": []} for line in lines])
    assert error < 2 * close < replay(run, recipe)[0]


@pytest.mark.slow
def test_the_warm_start_is_cross_entropy_and_becomes_the_reference(recipe, replay, close, capsys):
    examples = [{"prompt": "hi", "solution": "yo"}, {"prompt": "a longer one", "solution": "so be"}]
    stage = kit.WarmStart(data=kit.Data(examples, answer=False), steps=1, batch_size=2, learning_rate=0.5)
    run, recipe = train(recipe, {"warm_start": stage, "grpo.beta": 0.5})
    distance, loss = replay(run, recipe, "replay_warm_start")
    shown = capsys.readouterr().out.partition("step 1/1  loss ")[2].split()[0]
    assert distance < close and float(shown) == pytest.approx(loss, rel=0.01)
    assert replay(run, recipe, start=run.path / "warm_start/weights")[0] < close


@pytest.mark.slow
@t4
def test_a_pad_token_in_the_template_is_trained_on_like_any_other(recipe, replay, close, policies):
    model = shutil.copytree(recipe.model.name, Path("model").resolve())
    tiny.tokenizer(model, "<|endoftext|><|spare|><s>" + tiny.CHATML)
    run, recipe = train(recipe, {"model.name": model, "grpo.beta": 0.5})
    (policy,) = policies
    assert policy.tokenizer.pad_token_id in policy.chat.encode([{"role": "user", "content": "hi"}])
    assert replay(run, recipe)[0] < close


@t4
def test_only_the_models_own_tokens_are_in_the_loss(sampling, replay, close, monkeypatch):
    run, recipe = train(sampling, scripted.IN_TWO_TURNS | {"grpo.beta": 0.5})
    assert any(0 in line["logged"]["mask"] for line in tiny.lines(run, "rollouts"))
    assert replay(run, recipe)[0] < close


@pytest.mark.slow
@t4
@pytest.mark.parametrize("explicit", [{}, {"grpo.vllm_importance_sampling_correction": True}])
def test_the_importance_correction_is_made_once_for_vllms_top_k(recipe, replay, explicit):
    run, recipe = train(recipe, explicit | {"grpo.top_k": 100, "grpo.temperature": 0.8})
    assert replay(run, recipe, differs="top_k")[0] < 0.02
    assert replay(run, recipe)[0] > 0.2


@t4
def test_the_default_correction_and_the_gap_take_no_forward_pass_of_their_own(recipe, replay, close, monkeypatch):
    from kit.backends.learning.trl_loss import TrlLoss
    from kit.backends.sampling.vllm_engine import VllmSampler

    scripted.differ_from_the_learner(VllmSampler, monkeypatch)
    monkeypatch.delattr(TrlLoss, "_log_probs")
    run, recipe = train(recipe, scripted.IN_TWO_TURNS | {"grpo.micro_batch": 5})
    assert replay(run, recipe, differs="mismatch")[0] < close < 0.1 < replay(run, recipe)[0]
    for metrics in run.metrics:
        lines = [line for line in tiny.lines(run, "rollouts") if line["step"] == metrics["step"]]
        assert metrics["sampler_gap"] == pytest.approx(formulas.mean_mismatch(lines), abs=0.01)


@pytest.mark.slow
@t4
def test_screened_samples_and_truncated_importance_sampling_without_vllm(recipe, replay, close, monkeypatch):
    from kit.backends.sampling.unsloth_generate import GenerateSampler

    scripted.differ_from_the_learner(GenerateSampler, monkeypatch)
    changes = {"correction": True, "mode": "token_truncate", "clip_max": 1.5}
    changes = {f"grpo.vllm_importance_sampling_{name}": value for name, value in changes.items()}
    run, recipe = train(recipe, changes | scripted.learnable() | {"model.sampler": "transformers"})
    assert any(line["logged"]["sampled_at"] < line["step"] - 1 for line in tiny.lines(run, "rollouts"))
    assert replay(run, recipe, differs="mismatch")[0] < 2 * close
    assert replay(run, recipe.replace({"grpo.vllm_importance_sampling_clip_max": 9.0}), differs="mismatch")[0] > 0.1


@pytest.mark.slow
@t4
def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(recipe, replay, close, monkeypatch):
    import torch

    from kit.backends.learning.trl_loss import TrlLoss

    loss, sizes = TrlLoss._loss, []

    def failing_twice(learner, episodes):
        sizes.append(len(episodes))
        if len(sizes) in (2, 4):  # after a partial gradient. The first only switches checkpointing on
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss(learner, episodes)

    monkeypatch.setattr(TrlLoss, "_loss", failing_twice)
    run, recipe = train(recipe, {"model.sampler": "transformers", "grpo.micro_batch": 4})
    assert [line["micro_batch"] for line in run.metrics] == [2, 2] and replay(run, recipe)[0] < close


@pytest.mark.slow
@t4
def test_float16s_scaler_skips_steps_that_overflow_and_a_tied_first_step_is_no_error(recipe, monkeypatch):
    weights = scripted.overflow_in_steps(range(2, 8), monkeypatch)
    rows = [row | {"tied": i < 2} for i, row in enumerate(tiny.ROWS)]
    changes = {"model.sampler": "transformers", "data.source": rows, "data.shuffle": False, "grpo.steps": 10}
    changes |= {"grpo.prompts_per_step": 2, "grpo.max_new_tokens": 2, "grpo.learning_rate": "auto"}
    run, _ = train(recipe, changes)
    assert [line["step_kl"] is None for line in run.metrics] == [True, False, *[True] * 6, False, False]
    assert [line["grad_norm"] is None for line in run.metrics] == [False, False, *[True] * 6, False, False]
    assert run.metrics[0]["trained"] == 0 and weights[1] != weights[2] == weights[8] != weights[9]
    assert not any("finite" in event["message"] for event in RunFolder("run").events("warning"))


def test_a_groups_prompt_is_computed_once_with_or_without_checkpointing(recipe, replay, close, monkeypatch):
    import torch

    from kit.backends.learning.shared_prompts import SharedPromptLearner

    backward, passes = SharedPromptLearner.backward, []

    def counted(learner, episodes, share):
        def hook(_, __, output):
            tokens.append(output[0].shape[1])
            if len(passes) == 2:  # the second step
                raise torch.OutOfMemoryError("CUDA out of memory")

        tokens, prompts = [], {tuple(episode.prompt_ids) for episode in episodes}
        passes.append((tokens, sum(map(len, prompts)) + sum(len(e.completion_ids) - 1 for e in episodes)))
        with learner._policy.model.get_base_model().model.layers[0].self_attn.register_forward_hook(hook):
            return backward(learner, episodes, share)

    monkeypatch.setattr(SharedPromptLearner, "backward", counted)
    run, recipe = train(recipe, {})
    # Memory ran out once, and from then on each layer runs again for the backward pass.
    assert [tokens.count(least) for tokens, least in passes] == [1, 1, 2]
    assert run.metrics[0]["micro_batch"] == run.metrics[1]["micro_batch"] and replay(run, recipe)[0] < close


@t4
def test_a_model_that_cannot_share_prompts_gets_the_same_gradient_from_unsloths_loss(recipe, replay, monkeypatch):
    monkeypatch.setattr("kit.backends.learning.shared_prompts.SHARE_PROMPTS", ())
    advantages.vary_by_token(monkeypatch)
    run, recipe = train(recipe, scripted.IN_TWO_TURNS | {"model.sampler": "transformers", "grpo.beta": 0.5})
    assert replay(run, recipe, bonus="own")[0] < 0.01


@pytest.mark.slow
@pytest.mark.only_on("4090")
def test_offloaded_checkpoints_give_the_same_gradient(recipe, replay, close, monkeypatch):
    from unsloth_zoo import gradient_checkpointing as offloading

    initialise, offloads = offloading.initialize_unsloth_gradient_checkpointing, []

    def for_any_size(*arguments, **options):
        initialise(*arguments, **options)
        offloading.MINIMUM_SIZE = 0

    monkeypatch.setattr(offloading, "MINIMUM_SIZE", 0, raising=False)
    monkeypatch.setattr(offloading, "initialize_unsloth_gradient_checkpointing", for_any_size)
    ensure = offloading._ensure_device_buffers
    monkeypatch.setattr(offloading, "_ensure_device_buffers", lambda index: offloads.append(ensure(index)))
    monkeypatch.setattr("kit.backends.sizing.estimates.without_checkpointing", lambda *_: None)
    changes = {"model.sampler": "transformers", "grpo.max_prompt_tokens": 600}  # it offloads from a context of 512
    assert replay(*train(recipe, changes))[0] < close and offloads


@pytest.mark.slow
@t4
def test_qwen3_trains_in_float16_once_the_scaler_has_found_its_level(recipe, replay):
    with contextlib.closing(ModuleWorker("tests.support.families")) as builder:
        model = builder.call("build", Path("model").resolve(), "qwen3")
    changes = {"model.name": model, "model.sampler": "transformers", "grpo.steps": 8, "grpo.learning_rate": 0.05}
    run, recipe = train(recipe, changes | {"grpo.max_new_tokens": 4})
    assert run.metrics[-1]["grad_norm"], [line["grad_norm"] for line in run.metrics]
    assert replay(run, recipe)[0] < 0.1
