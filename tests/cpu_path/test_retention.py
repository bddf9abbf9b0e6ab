"""Retention with real weights."""

import pytest

from kit.commands.loaded_model import load_model
from kit.commands.preflight import prepare
from kit.commands.retention import RetentionProbe
from kit.planning.planner import plan_to_run
from tests.support import retention
from tests.support.marks import slow


@pytest.mark.parametrize("changes", [{}, *slow({"model.lora": None})])
def test_likelihood_tells_how_far_a_model_moved(recipe, changes):
    retention.check(recipe.replace(changes))


@pytest.mark.slow
def test_an_encoder_decoders_replies_have_a_likelihood(recipe, t5):
    prepared = prepare(plan_to_run(recipe.replace({"model.name": t5, "eval.retain": retention.ROWS[:2]})))
    model = load_model(prepared.plan, prepared.chat)
    probe = RetentionProbe(model, prepared.retain, pytest.fail)
    before = probe.before()
    assert probe._log_ratios(before, model.policy.initial) == [0, 0]
    model.policy.perturb(1.0)
    assert max(probe._log_ratios(before, model.policy.initial)) < 0
