"""Whole runs against the formulas."""

import pytest
import torch
import transformers

import kit
from kit.backends.sampling.in_process import InProcessSampler
from kit.runs import files
from kit.training import rate
from kit.training.schedule import share_of_peak
from tests import formulas, scripted
from tests.support import tiny
from tests.support.marks import slow_but

LOSSES = ["grpo", "dapo", "dr_grpo", "gspo", "cispo"]
CLOSE = 2e-4
pytestmark = pytest.mark.usefixtures("no_charts")


def train(recipe, changes, out="run"):
    recipe = recipe.replace(formulas.SGD | changes)
    return kit.train(recipe, out, check=False), recipe


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("skip", slow_but([True, False], True))
def test_on_policy_with_and_without_skipping_tied_groups(recipe, loss, skip):
    run, recipe = train(recipe, {"grpo.loss_type": loss, "grpo.skip_zero_advantage": skip, "grpo.micro_batch": 5})
    assert formulas.replay(run, recipe)[0] < CLOSE
    assert (min(line["trained"] for line in run.metrics) < 1) == skip


@pytest.mark.parametrize("changes", [{}, {"model.lora": None}, {"model.lora.rank": 64, "model.lora.alpha": 1}])
def test_a_steered_step_is_the_formulas_at_the_rate_that_it_records(recipe, changes):
    run, recipe = train(recipe, changes | {"grpo.learning_rate": "auto", "grpo.micro_batch": 5})
    assert formulas.replay(run, recipe)[0] < 10 * CLOSE
    first = run.metrics[0]
    assert first["step_kl"] == pytest.approx(rate.target_kl(first["length"], recipe.grpo.steps))


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("warmup", [0, 0.1, 3])
def test_the_schedule_is_that_of_transformers(kind, warmup):
    optimizer, grpo = torch.optim.SGD([torch.zeros(1)], 1.0), kit.GRPO(lr_scheduler_type=kind, warmup_steps=warmup)
    steps = transformers.TrainingArguments.get_warmup_steps(grpo, 25)
    (theirs,) = transformers.get_scheduler(
        kind.replace("constant", "constant_with_warmup"), optimizer, steps, 25
    ).lr_lambdas
    assert [share_of_peak(grpo, step, 25) for step in range(25)] == pytest.approx(list(map(theirs, range(25))))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("beta", slow_but([0, 0.5], 0.5))
def test_clipping_and_kl_over_reused_and_presampled_batches(recipe, loss, beta):
    changes = {
        "grpo.loss_type": loss,
        "grpo.beta": beta,
        "grpo.steps": 4,
        "grpo.num_iterations": 2,
        "grpo.micro_batch": 5,
    }
    changes |= {"grpo.steps_per_sample": 2, "grpo.epsilon": 0.01, "grpo.epsilon_high": 0.02, "grpo.temperature": 0.8}
    run, recipe = train(recipe, changes)
    error, clipped = formulas.replay(run, recipe)
    assert error < CLOSE and clipped > 0
    assert any(line["clipped"] > 0 for line in run.metrics)
    if beta:
        assert all(line["trained"] == 1 for line in run.metrics)
        assert formulas.replay(run, recipe.replace({"grpo.beta": 0}))[0] > 5 * CLOSE  # the KL term matters


@pytest.mark.parametrize("changes", [
    {"grpo.mask_truncated_completions": True},
    {"grpo.mask_truncated_completions": True, "grpo.loss_type": "grpo"},
    {"grpo.scale_rewards": "batch"},
    {"grpo.resample_tied": 3},
    {"grpo.beta": 0.5, "grpo.learning_rate": 3.0},  # far enough for some tokens' KL to reach the cap
    {"grpo.beta": 0.5, "grpo.refresh_reference_every": 2, "grpo.steps": 4},
])  # fmt: skip
def test_options(recipe, changes):
    assert formulas.replay(*train(recipe, changes))[0] < 10 * CLOSE


@pytest.mark.parametrize(("is_exact", "changes"), [
    (True, "learnable"), (False, "learnable"), (True, scripted.CARRYING), (False, scripted.CARRYING),
])  # fmt: skip
def test_stale_tokens_get_the_ratio_to_the_policy_that_sampled_them(recipe, monkeypatch, is_exact, changes):
    changes = scripted.learnable() if changes == "learnable" else changes
    monkeypatch.setattr(InProcessSampler, "is_exact", property(lambda _: is_exact, lambda *_: None))
    run, recipe = train(recipe, changes | {"grpo.steps": 4, "grpo.micro_batch": 5})
    assert changes is not scripted.CARRYING or scripted.spans_updates(run)
    assert formulas.replay(run, recipe)[0] < CLOSE

    as_if_fresh = [line | {"ages": []} for line in tiny.lines(run, "rollouts")]
    files.write_lines(run.path / "rollouts.jsonl", as_if_fresh)
    assert formulas.replay(run, recipe)[0] > 10 * CLOSE


@pytest.mark.parametrize(("mode", "loss"), [
    ("token_truncate", "dapo"), ("token_truncate", "cispo"), ("sequence_mask", "grpo"),
])  # fmt: skip
def test_importance_sampling_against_a_sampler_that_differs(recipe, monkeypatch, mode, loss):
    scripted.differ_from_the_learner(InProcessSampler, monkeypatch)
    changes = {"correction": True, "mode": mode, "clip_max": 1.5}
    changes = {f"grpo.vllm_importance_sampling_{name}": value for name, value in changes.items()}
    run, recipe = train(recipe, changes | {"grpo.loss_type": loss, "grpo.micro_batch": 5})
    assert formulas.replay(run, recipe, differs="mismatch")[0] < CLOSE
    uncapped = recipe.replace({"grpo.vllm_importance_sampling_clip_max": 9.0})
    assert formulas.replay(run, uncapped, differs="mismatch")[0] > 0.1


@pytest.mark.parametrize("changes", [
    scripted.IN_TWO_TURNS,
    {"grpo.steps_per_sample": 2, "grpo.loss_type": "gspo"},
    {"grpo.vllm_importance_sampling_correction": False},
])  # fmt: skip
def test_the_sampler_gap_is_recorded_and_corrected_unless_that_is_turned_off(recipe, monkeypatch, changes):
    scripted.differ_from_the_learner(InProcessSampler, monkeypatch)
    run, recipe = train(recipe, changes | {"grpo.steps": 2, "grpo.micro_batch": 5})
    assert formulas.replay(run, recipe, differs="mismatch")[0] < CLOSE
    for metrics in run.metrics:
        lines = [line for line in tiny.lines(run, "rollouts") if line["step"] == metrics["step"]]
        assert metrics["sampler_gap"] == pytest.approx(formulas.mean_mismatch(lines), abs=1e-4)


def test_an_existing_adapter_is_the_start_and_the_kl_reference(recipe):
    first, _ = train(recipe, {"grpo.learning_rate": 1.0}, "first")
    run, recipe = train(recipe, {"model.adapter": first.path / "adapter", "grpo.beta": 0.5})
    assert run.metrics[0]["kl"] < 1e-8 < run.metrics[1]["kl"]
    assert formulas.replay(run, recipe, first.path / "adapter")[0] < CLOSE


def test_the_warm_start_is_cross_entropy_on_the_reply_and_becomes_the_reference(recipe, capsys):
    examples = [{"prompt": "hi", "solution": "yo"}, {"prompt": "a longer one", "solution": "so be"}]
    stage = kit.WarmStart(data=kit.Data(examples, answer=False), steps=1, batch_size=2, learning_rate=0.5)
    run, recipe = train(recipe, {"warm_start": stage, "grpo.beta": 0.5})
    distance, loss = formulas.replay_warm_start(run, recipe)
    assert distance < CLOSE and f"step 1/1  loss {loss:.3f}" in capsys.readouterr().out
    assert formulas.replay(run, recipe, run.path / "warm_start/weights")[0] < CLOSE


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(recipe, trained, monkeypatch, where):
    from kit.backends.learning.learner import TrainerLearner

    backward, calls = TrainerLearner.backward, []

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def hook(layer, inputs, output):
        if len(calls) == 2 and output.requires_grad:  # the first micro-batch has left a partial gradient
            fail() if where == "forward" else output.register_hook(fail)

    def counted(learner, episodes, share):
        calls.append(len(episodes))
        with learner._policy.model.get_base_model().model.layers[0].mlp.register_forward_hook(hook):
            return backward(learner, episodes, share)

    monkeypatch.setattr(TrainerLearner, "backward", counted)
    run, recipe = train(recipe, {"grpo.micro_batch": 4, "grpo.skip_zero_advantage": False, "grpo.loss_type": "grpo"})
    assert [line["micro_batch"] for line in run.metrics] == [2, 2, 2]
    assert len(tiny.lines(run, "rollouts")) == 36
    assert formulas.replay(run, recipe)[0] < CLOSE


def test_a_step_with_every_group_tied_still_moves_adam(recipe):
    rows = [row | {"tied": i >= 3} for i, row in enumerate(tiny.ROWS)]
    recipe = recipe.replace({"data.source": rows, "data.shuffle": False, "data.held_out": 0})
    runs = [
        kit.train(recipe.replace({"grpo.skip_zero_advantage": skip}), str(skip), check=False) for skip in (True, False)
    ]
    assert [line["trained"] for line in runs[0].metrics] == [1, 0, 0]
    model, _ = formulas.start(recipe, runs[1].path / "adapter")
    assert (
        formulas.distance(runs[0].path / "adapter/adapter_model.safetensors", model, formulas.start(recipe)[0]) < CLOSE
    )


@pytest.mark.parametrize("loss", ["dapo", "gspo"])
def test_only_the_models_own_tokens_are_in_the_loss(recipe, monkeypatch, loss):
    changes = scripted.IN_TWO_TURNS | {"grpo.loss_type": loss, "grpo.beta": 0.5, "grpo.num_iterations": 3}
    run, recipe = train(recipe, changes)
    assert any(0 in line["logged"]["mask"] for line in tiny.lines(run, "rollouts"))
    assert formulas.replay(run, recipe)[0] < 5 * CLOSE


def test_a_cpu_run_after_a_gpu_run_is_on_the_cpu():
    from kit.backends import distributed

    assert [distributed.join(on_gpu=on_gpu).device.type for on_gpu in (True, False)] == ["cuda", "cpu"]


def test_full_tuning_with_a_refreshed_reference(recipe):
    changes = {
        "model.lora": None,
        "grpo.beta": 0.5,
        "grpo.refresh_reference_every": 2,
        "grpo.steps": 4,
        "grpo.learning_rate": 0.05,
    }
    run, recipe = train(recipe, changes)
    assert formulas.replay(run, recipe)[0] < CLOSE
    assert [line["kl"] > 1e-8 for line in run.metrics] == [False, True, False, True]


@pytest.mark.parametrize("kind", slow_but(["t5", "bart"], "t5"))
@pytest.mark.parametrize("lora", [kit.Lora(rank=4, alpha=8), None])
def test_encoder_decoder(recipe, request, kind, lora):
    changes = {"model.name": request.getfixturevalue(kind), "model.lora": lora, "grpo.beta": 0.3, "grpo.steps": 4}
    changes |= {"grpo.num_iterations": 2, "grpo.epsilon": 0.01, "grpo.learning_rate": 0.3 if lora else 0.05}
    error, clipped = formulas.replay(*train(recipe, changes))
    assert error < 5 * CLOSE and clipped > 0


def test_gradient_checkpointing_changes_nothing(recipe, monkeypatch):
    monkeypatch.setattr("kit.backends.sizing.estimates._MOST_ACTIVATIONS", 0)
    assert kit.plan(recipe).budget.setup.gradient_checkpointing
    assert formulas.replay(*train(recipe, {"grpo.beta": 0.1}))[0] < CLOSE


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "changes"), [
    ("qwen2", {}),
    ("granite", {"logits_scaling": 4.0}),
    ("mistral", {"sliding_window": 8}),
    ("gpt2", {"n_inner": 128}),
])  # fmt: skip
def test_other_architectures(recipe, tmp_path, kind, changes):
    name = tiny.decoder(tmp_path / kind, kind, **changes)
    recipe = recipe.replace({"model.lora.targets": ["c_attn", "c_fc"] if kind == "gpt2" else None})
    assert (
        formulas.replay(*train(recipe, {"model.name": name, "grpo.num_iterations": 3, "grpo.learning_rate": 0.05}))[0]
        < 5 * CLOSE
    )


def test_an_exact_samplers_rounding_reaches_no_weight(recipe, monkeypatch):
    changes = scripted.IN_TWO_TURNS | {"grpo.steps": 1}
    train(recipe, changes, "first")
    scripted.differ_from_the_learner(InProcessSampler, monkeypatch)
    monkeypatch.setattr(InProcessSampler, "is_exact", property(lambda _: True, lambda *_: None))
    train(recipe, changes, "second")
    assert tiny.weights("first") == tiny.weights("second")
