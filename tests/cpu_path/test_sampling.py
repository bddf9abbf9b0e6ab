import dataclasses

import numpy as np
import pytest
import torch

import kit
from kit.backends.learning.small_update import push_towards
from kit.backends.sampling.in_process import InProcessSampler
from kit.commands.loaded_model import load_model
from kit.commands.preflight import prepare
from kit.core.episodes import Episode
from kit.core.protocols import SamplingParams
from kit.planning import toy_model
from kit.planning.planner import plan_to_run
from kit.rollouts.collector import sample_all
from tests import formulas
from tests.support import stop_cases, stream_cases, tiny


@pytest.fixture
def load(trained):
    def loaded(recipe, adapter=None):
        prepared = prepare(plan_to_run(recipe))
        model = load_model(prepared.plan, prepared.chat)
        if adapter:
            model.policy.load(adapter)
        return model, [model.policy.chat.encode(row["prompt"]) for row in prepared.prompts.first(6)]

    return loaded


def sampled(model, prompts, copies, params):
    return sample_all(model.sampler, [prompt for prompt in prompts for _ in range(copies)], params, 0)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_output_is_that_of_generate(recipe, trained, load, penalty):
    model, prompts = load(recipe, trained.path / "adapter")
    samples = sampled(model, prompts, 2, SamplingParams(50, 0, repetition_penalty=penalty))
    plain, _ = formulas.start(recipe, trained.path / "adapter")
    for i, sample in enumerate(samples):
        prompt = prompts[i // 2]
        expected = plain.generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=50, do_sample=False, repetition_penalty=penalty
        )
        assert sample.ids == expected[0, len(prompt) :].tolist()


def test_in_bfloat16_the_sampler_keeps_an_update_that_a_merge_would_round_away(recipe, load, tmp_path, monkeypatch):
    monkeypatch.setattr("kit.backends.loading.cpu_linear._is_available", lambda: False)  # a GPU has no oneDNN
    model, prompts = load(recipe.replace({"model.name": toy_model.build(tmp_path / "toy", 128), "model.bits": 16}))
    policy, setup = model.policy, model.plan.budget.setup
    samplers = model.sampler, InProcessSampler(policy, dataclasses.replace(setup, precision="bfloat16"))

    def greedy():
        return [sample_all(sampler, prompts[:1], SamplingParams(1, 0), 0)[0] for sampler in samplers]

    before = greedy()
    episode = Episode(prompts[0]).with_model_turn(before[0].ids, before[0].log_probs, {}).with_advantage(1.0)
    push_towards([episode], policy, model.learner(recipe.grpo, policy.initial, tmp_path), "bfloat16", 1 / 16)
    exact, rounded = (now.log_probs[0] - then.log_probs[0] for then, now in zip(before, greedy(), strict=True))
    assert exact > 0.1 and rounded == pytest.approx(exact, rel=0.3)
    assert [sampler.is_exact for sampler in samplers] == [True, False]


def test_greedy_output_of_an_encoder_decoder_is_that_of_generate(recipe, t5, load):
    recipe = recipe.replace({"model.name": t5})
    model, prompts = load(recipe)
    for prompt, sample in zip(prompts, sampled(model, prompts, 1, SamplingParams(10, 0)), strict=True):
        expected = formulas.start(recipe)[0].generate(input_ids=torch.tensor([prompt]), max_new_tokens=10)
        assert sample.ids == expected[0, 1:].tolist()


@pytest.mark.parametrize("kind", ["model", "t5"])
def test_a_stop_string_ends_a_sample_at_the_token_that_completes_it(recipe, load, request, kind):
    model, _ = load(recipe.replace({"model.name": request.getfixturevalue(kind)}))
    stop_cases.agree_with_cutting_afterwards(model, prompts=40, tokens=12)


def test_late_requests_join_in_and_decoding_goes_on_while_a_reward_waits(recipe, trained, load):
    model, _ = load(recipe, trained.path / "adapter")
    stream_cases.draws_do_not_depend_on_arrival(model.sampler, tolerance=1e-4)


def test_draws_follow_their_weights_across_blocks_and_bear_rounding():
    from kit.backends.sampling.tokens import draw

    def drawn(weights):
        return draw(weights.expand(4000, -1), [np.random.default_rng(seed) for seed in range(4000)])

    weights = torch.zeros(700).index_put((torch.tensor([0, 255, 256, 699]),), torch.tensor([0.1, 0.2, 0.3, 0.4]))
    assert (drawn(weights).bincount(minlength=700) / 4000 - weights).abs().max() < 0.025
    flat = torch.rand(5000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(drawn(flat), drawn(flat * (1 + 1e-6 * flat.flip(0))))


def test_each_prompt_is_read_once_finished_rows_leave_and_the_base_is_untouched(recipe, trained, load):
    model, prompts = load(recipe, trained.path / "adapter")
    before = {name: value.clone() for name, value in model.policy.model.state_dict().items()}
    shapes = []
    model.policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: shapes.append(inputs[0].shape)
    )
    samples = sampled(model, prompts, 8, SamplingParams(40))
    assert shapes[0][0] == len(prompts)
    assert sum(rows for rows, _ in shapes[1:]) == sum(len(sample.ids) - 1 for sample in samples)
    assert all(torch.equal(before[name], value) for name, value in model.policy.model.state_dict().items())

    from kit.backends.learning.prefix_tree import LogProbs, Pair

    tree = LogProbs(model.policy.model, model.policy.images)
    shapes.clear()
    tree([Pair(prompts[0], sample.ids) for sample in samples[:8]], 1.0)
    assert shapes[0][1] <= len(prompts[0]) + sum(len(sample.ids) for sample in samples[:8])


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.3}])
def test_tokens_are_drawn_with_the_models_probabilities(recipe, load, options):
    model, prompts = load(recipe)
    drawn = torch.tensor([s.ids[0] for s in sampled(model, prompts[:1], 4000, SamplingParams(1, 0.5, **options))])
    with torch.no_grad():
        chances = (formulas.start(recipe)[0](torch.tensor(prompts[:1])).logits[0, -1] / 0.5).softmax(0)
    ranked = chances.sort(descending=True)
    kept = options.get("top_k") or int((ranked.values.cumsum(0) < options.get("top_p", 2)).sum()) + 1
    chances[ranked.indices[kept:]] = 0
    assert (drawn.bincount(minlength=tiny.VOCABULARY) / 4000 - chances / chances.sum()).abs().max() < 0.025


def test_four_bits_learn_and_keep_the_adapter_in_float32(recipe):
    from safetensors.torch import load_file

    rows = [row | {"tied": False} for row in tiny.ROWS]
    run = kit.train(recipe.replace({"model.bits": 4, "grpo.steps": 25, "data.source": rows}), "run", check=False)
    rewards = [line["reward"] for line in run.metrics]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.08
    assert {value.dtype for value in load_file(run.path / "adapter/adapter_model.safetensors").values()} == {
        torch.float32
    }
