"""Other advantages than GRPO's, on Unsloth's loss, against the formulas."""

import pytest

from tests import scripted
from tests.gpu_path.test_updates import train
from tests.support import advantages


@pytest.mark.only_on("t4")
@pytest.mark.parametrize(("changes", "rule"), [
    (scripted.IN_TWO_TURNS | {"advantage": advantages.maxrl}, "maxrl"),
    (advantages.GDPO | {"grpo.loss_type": "gspo", "grpo.num_iterations": 2}, advantages.WEIGHTS),
])  # fmt: skip
def test_each_token_keeps_its_own_advantage(recipe, replay, monkeypatch, changes, rule):
    advantages.vary_by_token(monkeypatch)
    run, recipe = train(recipe, changes | {"model.sampler": "transformers", "grpo.micro_batch": 5})
    assert replay(run, recipe, rule=rule, bonus="own")[0] < 0.01
    assert replay(run, recipe, rule=rule, bonus="mean")[0] > 0.1
