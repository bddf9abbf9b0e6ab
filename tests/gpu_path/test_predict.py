"""`kit predict` on the real engine."""

import pytest

import kit
from kit.backends.sampling.vllm_engine import VllmSampler
from tests.support import tiny


@pytest.mark.only_on("4090")
def test_predict_gives_the_runs_own_replies_through_vllm(recipe, policies, monkeypatch):
    run = kit.train(recipe.replace({"model.sampler": "vllm", "grpo.steps": 2}), "run", check=False)
    generate, asked = VllmSampler.generate, []
    monkeypatch.setattr(VllmSampler, "generate", lambda *given: asked.append(given[1]) or generate(*given))
    rows = [row["prompt"][0]["content"] for row in tiny.lines(run, "held_out")]
    before, after = ([reply["text"] for reply in tiny.lines(run, f"replies/{stage}")] for stage in ("before", "after"))
    assert [row["reply"] for row in kit.predict("run", rows)] == after != before
    assert [row["reply"] for row in kit.predict("run", rows, base=True)] == before
    assert len(asked) == 2 * len(rows)
