"""An agent, on the real engine."""

import pytest

import kit
from tests.integration.test_agents import forking


@pytest.mark.only_on("4090")
def test_an_agent_that_forks_trains_under_vllm(recipe):
    changes = {"model.sampler": "vllm", "grpo.steps": 2, "grpo.max_new_tokens": 16, "data.held_out": 0}
    run = kit.train(recipe.replace(changes, agent=forking), "run", check=False)
    assert [(line["forked"], line["turns"]) for line in run.metrics] == [(1, 2)] * 2
    assert any(line["grad_norm"] for line in run.metrics)
    assert all((line["sampler_gap"] or 0) < 0.1 for line in run.metrics)  # the learner saw what the sampler did
