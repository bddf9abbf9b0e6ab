"""Other advantages than GRPO's, on TRL's loss, against the formulas."""

from pathlib import Path

import pytest
import torch

import kit
from kit.backends.sampling.in_process import InProcessSampler
from kit.core.episodes import Episode, Group
from kit.training.objective import Objective
from tests import formulas, scripted
from tests.cpu_path.test_gradient import CLOSE, train
from tests.support import advantages
from tests.support.workers import InProcess

SHORT = {"grpo.steps": 2, "grpo.micro_batch": 5}


@pytest.mark.parametrize(("changes", "rule"), [
    ({"advantage": advantages.maxrl}, "maxrl"), (advantages.GDPO, advantages.WEIGHTS),
])  # fmt: skip
def test_maxrl_and_gdpo(recipe, monkeypatch, changes, rule):
    run, recipe = train(recipe, SHORT | changes)
    assert formulas.replay(run, recipe, rule=rule)[0] < CLOSE
    with pytest.raises(AssertionError):
        formulas.replay(run, recipe)

    monkeypatch.setattr("kit.commands.export.Worker", InProcess)
    kit.export(run, format="adapter", out="adapter")
    named = "advantage.maxrl = 'maxrl (source" if rule == "maxrl" else "'normalize_then_sum'"
    assert named in Path("adapter/README.md").read_text()


@pytest.mark.parametrize("loss", ["dapo", "gspo"])
def test_each_token_is_trained_on_its_own_advantage(recipe, monkeypatch, loss):
    advantages.vary_by_token(monkeypatch)
    scripted.differ_from_the_learner(InProcessSampler, monkeypatch)
    changes = {"grpo.loss_type": loss, "grpo.num_iterations": 2, "grpo.epsilon": 0.01}
    run, recipe = train(recipe, SHORT | scripted.IN_TWO_TURNS | changes)
    error, clipped = formulas.replay(run, recipe, differs="mismatch", bonus="own")
    assert error < CLOSE and clipped > 0
    assert formulas.replay(run, recipe, differs="mismatch", bonus="mean")[0] > 0.1


@pytest.mark.parametrize("function", [lambda r: torch.tensor(r) - 1, lambda r: list(torch.tensor(r) - 1)])
def test_an_advantage_function_may_return_tensors(recipe, function):
    group = Group({}, [Episode([], [7], [1], reward=reward) for reward in (0.0, 3.0)])
    (group,) = Objective(recipe.grpo, advantage=function).with_advantages([group])
    assert repr([episode.advantages for episode in group.episodes]) == "[[-1.0], [2.0]]"
