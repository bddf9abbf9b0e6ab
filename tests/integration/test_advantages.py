"""The objective's advantages: GRPO's, GDPO's and a recipe's own."""

import functools
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kit
from kit.core.episodes import Episode, Group, Interaction
from kit.recipe.bundle import Member
from kit.runs.episode_records import episode_from, record_of
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted, UsageError
from kit.sweeps import trial_worker
from kit.training import progress_file
from kit.training.objective import Objective
from tests import scripted
from tests.support import advantages, climbing, tiny

GDPO = Objective(
    kit.GRPO(group_size=3, multi_objective_aggregation="normalize_then_sum"), [Member("a", len, 2), Member("b", len, 1)]
)
VOID = Episode([1]).failed("down")


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


def train(recipe, changes):
    return kit.train(recipe.replace({"data.held_out": 0, "data.shuffle": False} | changes), "run", resume=True)


def episode(reward=0.0, **fields):
    return Episode([1], [2, 3, 4], [1, 0, 1], reward=reward, **fields)


def scored(*pairs):
    return [episode(2 * (a or 0) + (b or 0), scores={"a": a, "b": b}) for a, b in pairs]


def values(objective, *groups):
    batch = objective.with_advantages([Group({}, list(group)) for group in groups])
    return [each.advantage for group in batch for each in group.episodes]


def test_only_the_models_tokens_get_an_advantage_and_rounding_gives_none():
    (group,) = Objective(kit.GRPO(scale_rewards="none")).with_advantages([Group({}, [episode(1), episode(3), VOID])])
    assert [each.advantages for each in group.episodes] == [[-1, 0, -1], [1, 0, 1], []]
    assert values(Objective(kit.GRPO()), map(episode, [0.1 + 0.2, 0.3, 0.3])) == [0, 0, 0]


def test_gdpo_standardises_each_reward_then_the_batch_without_abstentions():
    first, second = scored((0, 100), (1, 0), (None, None)), scored((5, None), (5, 7), (5, None))
    # Each reward of the first group is 0.707 from its mean, so its sums are too, and the five sums' std is 0.5.
    assert values(GDPO, first, [*second, VOID]) == pytest.approx([-math.sqrt(2), math.sqrt(2), 0, 0, 0, 0, 0], abs=1e-3)


def test_under_gdpo_a_crash_ranks_last_and_moves_no_other_group():
    *others, crashed = scored((0, 0), (1, 0), (None, 9))
    found = values(GDPO, [*others, replace(crashed, faults=("a",))], scored((1, 1), (1, 1)))
    assert found[2] == found[0] < 0 < found[1] and found[3:] == [0, 0]


def test_under_gdpo_equal_totals_are_no_tie_if_their_parts_differ():
    assert not GDPO.is_tied(Group({}, scored((0, 2), (1, 0))))
    assert GDPO.is_tied(Group({}, scored((1, 2), (1, 2))))


@pytest.mark.parametrize("wrap", [list, tuple, iter, np.float32, lambda r: list(np.float32(r))])
def test_a_function_gets_the_rewards_that_are_not_void(wrap):
    objective = Objective(kit.GRPO(), advantage=lambda rewards: wrap(rewards[::-1]))
    assert values(objective, [episode(1), VOID, episode(2)], [episode(5), VOID]) == [2, 0, 1, 0, 0]


@pytest.mark.parametrize("result", [
    None, 1.0, [1.0], [1, 2, 3], [1, math.nan], np.array([1, np.inf]), [1, None], "12", {0: 1, 1: 2}, np.ones((2, 1)),
])  # fmt: skip
def test_a_bad_result_is_refused_by_the_functions_name(result):
    def mine(rewards):
        return result

    with pytest.raises(UsageError, match=r"(?s)function mine, given the rewards \[0, 1\], returned .* 2 finite"):
        values(Objective(kit.GRPO(), advantage=mine), [episode(0), episode(1)])


@pytest.mark.parametrize("changes", [
    {"advantage": advantages.maxrl, "grpo.scale_rewards": "batch"},
    advantages.GDPO | {"grpo.scale_rewards": "none"},
    advantages.GDPO | {"advantage": advantages.maxrl},
])  # fmt: skip
def test_two_rules_for_the_advantage_are_refused(recipe, changes):
    with pytest.raises(UsageError, match="does nothing beside"):
        recipe.replace(changes)


@pytest.mark.parametrize("selection", [{}, {"grpo.resample_tied": 2}, {"grpo.select": "learnable"}])
def test_a_tied_group_that_gets_advantages_is_trained_on(recipe, script, selection):
    sizes = set()

    def reinforce(rewards):
        sizes.add(len(rewards))
        return rewards

    run = train(recipe, selection | {"advantage": reinforce, "grpo.steps": 2})
    assert {(m["trained"], m["tied"], m["tied_tokens"], m["replaced_groups"]) for m in run.metrics} == {(1, 0, 0, 0)}
    lines = tiny.lines(run, "rollouts")
    assert all(line["advantage"] == line["reward"] for line in lines) and sizes == {4}
    assert any(line["columns"]["tied"] for line in lines[::4])


def test_a_function_that_raises_stops_the_run_with_its_steps_saved(recipe, script):
    def zero_later(completions, trainer_state):
        return [(trainer_state.global_step < 2) * (1.0 + i) for i in range(len(completions))]

    with pytest.raises(UsageError, match=r"(?s)maxrl, given the rewards \[0.0, .*ZeroDivisionError.*Step 2 is saved"):
        train(recipe, {"advantage": advantages.maxrl, "rewards": [zero_later]})


def above(rewards, baseline):
    return [reward - baseline for reward in rewards]


def test_the_function_is_recorded_without_its_values_and_only_the_same_one_resumes(recipe, script):
    own = {"advantage": functools.partial(above, baseline=0.123456), "grpo.num_iterations": 2}
    script.interrupts_at = 1
    with pytest.raises(Interrupted):
        train(recipe, own)
    text = RunFolder("run").info_file.read_text()
    assert json.loads(text)["recipe"]["advantage"]["above"].startswith("above (source ") and "0.123456" not in text
    for other in (functools.partial(above, baseline=0.5), advantages.maxrl, None):
        with pytest.raises(UsageError, match=r"(?s)cannot be resumed.*advantage\.above"):
            train(recipe, own | {"advantage": other})
    assert train(recipe, own).status == "finished"


def test_a_run_with_a_function_is_swept_and_evaluated(model, monkeypatch):
    climbing.install(monkeypatch)
    monkeypatch.setattr("kit.sweeps.sweep_result.write_report", lambda run: None)
    monkeypatch.setattr("kit.sweeps.launcher._Process.run", lambda _, *given: trial_worker.run_trial(*given))
    recipe = climbing.recipe(model).replace({"grpo.steps": 1}, advantage=lambda rewards: [7] * len(rewards))
    first, _ = kit.sweep(recipe, {"grpo.learning_rate": [1, 2]}, "s", check=False).runs
    assert {line["advantage"] for line in tiny.lines(first, "rollouts")} == {7}
    assert kit.evaluate(first).record["overall"] == first.evaluation.record["overall"]


def test_an_episode_comes_back_whole_from_its_record():
    fields = {"advantages": [0.5, 0.0, -1.0], "faults": ("a",), "images": ("x.png",), "old_log_probs": [-1.0] * 3}
    given = episode(2.0, interaction=Interaction("Go.", 2, ["no"]), stop_reason="max_turns", **fields)
    assert episode_from(json.loads(json.dumps(record_of(given, whole=True)))) == given


def test_an_old_checkpoints_round_gets_an_advantage_for_each_token():
    folder = Path(__file__).parents[1] / "fixtures/run-format-1-stopped/run/checkpoints/step-5"
    saved = json.loads((folder / "progress.json").read_text())["feed"]["round"]
    old = [each for batch in saved for group in batch for each in group["rollouts"]]
    now = [each for batch in progress_file.read(folder)[0].batches for group in batch for each in group.episodes]
    assert [each.advantages for each in now] == [[each["advantage"]] * len(each["ids"]) for each in old]
    assert any(each.advantage for each in now)
