"""The training loop, through `kit.train`, on a scripted Sampler and Learner."""

import itertools
from collections import Counter

import pytest

import kit
from kit.core.ranks import Ranks
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow_but

pytestmark = pytest.mark.usefixtures("no_charts")
ROUNDS = {"grpo.steps": 7, "grpo.steps_per_sample": 2, "grpo.num_iterations": 2, "grpo.beta": 0.1}


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


def train(recipe, changes, out="run"):
    return kit.train(recipe.replace({"data.held_out": 0} | changes), out, resume=True, check=False)


def episodes_in(step):
    return [episode for episodes, _ in step for episode in episodes]


def test_a_round_feeds_its_batches_in_turn_and_the_last_is_no_larger_than_needed(recipe, script):
    run = train(recipe, ROUNDS | {"grpo.steps": 6})
    assert [[request.copies for request in call] for call in script.requests] == [[4] * 6, [4] * 3]
    batches = [[episode.completion_ids for episode in episodes_in(step)] for step in script.backwards]
    assert [batches.index(batch) for batch in batches] == [0, 1, 0, 1, 4, 4]
    assert sorted({line["step"] for line in tiny.lines(run, "rollouts")}) == [1, 2, 5]
    assert [line["tokens_per_second"] is not None for line in run.metrics] == [True, False, False, False, True, False]
    assert [metrics["rewards/low_tokens"] for metrics in script.reported] == [line["reward"] for line in run.metrics]


def test_a_batch_that_is_used_again_is_clipped_about_its_first_update(recipe, script):
    train(recipe, ROUNDS | {"grpo.steps": 4})
    first, second, first_again, second_again = map(episodes_in, script.backwards)
    assert all(episode.old_log_probs is None for episode in first + second)
    assert {value for episode in first_again for value in episode.old_log_probs} == {0}
    assert len({value for episode in second_again for value in episode.old_log_probs} - {0}) == 1
    assert [{age for e in batch for age in e.ages} for batch in (first_again, second_again)] == [set(), {1}]


def test_the_reference_is_refreshed_on_time(recipe, script):
    train(recipe, {"grpo.steps": 5, "grpo.beta": 0.1, "grpo.refresh_reference_every": 2})
    references = [episodes_in(step)[0].reference_log_probs[0] for step in script.backwards]
    assert 0 == references[0] == references[1] < references[2] == references[3] < references[4]


@pytest.mark.parametrize("loss", ["dapo", "grpo"])
def test_shares_are_of_the_whole_batch_though_tied_groups_are_skipped(recipe, script, loss):
    run = train(recipe, {"grpo.steps": 1, "grpo.loss_type": loss, "grpo.micro_batch": 3, "data.shuffle": False})
    lengths = [line["length"] for line in tiny.lines(run, "rollouts")]
    (step,) = script.backwards
    assert [len(episodes) for episodes, _ in step] == [3, 3, 2]
    assert sum(share for _, share in step) == pytest.approx(
        sum(lengths[4:]) / sum(lengths) if loss == "dapo" else 2 / 3
    )


def test_the_sampler_gap_is_a_mean_over_the_trained_tokens_and_a_large_one_is_warned_of(recipe, script):
    script.gap = lambda episode: episode.length / 10
    rows = [row | {"tied": i < 3} for i, row in enumerate(tiny.ROWS)]
    run = train(recipe, {"grpo.steps": 10, "grpo.micro_batch": 5, "data.source": rows, "data.shuffle": False})
    lengths = [episode.length for episode in episodes_in(script.backwards[1])]
    expected = sum(length**2 / 10 for length in lengths) / sum(lengths)
    assert [line["sampler_gap"] for line in run.metrics[:2]] == [None, pytest.approx(expected)]
    assert sum("from the learner's" in event["message"] for event in RunFolder("run").events("warning")) == 1


def test_tied_groups_are_replaced_with_fresh_prompts(recipe, script):
    run = train(recipe, {"grpo.steps": 2, "grpo.resample_tied": 3, "data.shuffle": False})
    assert [(line["tied"], line["replaced_groups"]) for line in run.metrics] == [(0, 2), (0, 1)]
    assert [line["answer"] for line in tiny.lines(run, "rollouts")[::4]] == ["5", "2", "3", "6", "9", "8"]


def test_epochs_are_passes_over_the_prompts_and_more_can_follow(recipe, script, capsys):
    recipe = recipe.replace(data=kit.Data(tiny.ROWS[:6]))
    run = train(recipe, {"grpo.epochs": 2})
    assert "\nSettled: grpo.steps=4\n" in capsys.readouterr().out
    assert Counter(line["answer"] for line in tiny.lines(run, "rollouts")[::4]) == dict.fromkeys("123456", 2)
    assert RunFolder(run.path).info().recipe.grpo.steps == len(run.metrics) == 4
    assert len(train(recipe, {"grpo.epochs": 2.1}).metrics) == 5
    assert len(train(recipe, {"grpo.epochs": 1, "grpo.num_iterations": 2}, "reused").metrics) == 4
    assert recipe.replace({"grpo.epochs": 2}).replace({"grpo.steps": 7}).grpo.epochs is None
    assert kit.plan(recipe.replace({"grpo.epochs": 3, "data.held_out": 0})).recipe.grpo.steps == 6


def test_epochs_need_data_that_ends_and_no_steps(recipe, script):
    endless = kit.Data(lambda: ({"prompt": str(i), "tied": False} for i in itertools.count()))
    with pytest.raises(kit.KitError, match=r"Set data\.limit"):
        train(recipe.replace(data=endless), {"grpo.epochs": 1})
    with pytest.raises(kit.KitError, match="only one of them"):
        kit.GRPO(steps=10, epochs=1)


def test_out_of_memory_halves_the_micro_batch_and_loses_no_episode(recipe, script):
    script.fits = 3
    run = train(recipe, {"grpo.skip_zero_advantage": False})
    assert [line["micro_batch"] for line in run.metrics] == [3, 3, 3]
    assert [sum(share for _, share in step) for step in script.backwards] == pytest.approx([1, 1, 1])
    script.fits = 0
    with pytest.raises(kit.KitError, match="one completion at a time"):
        train(recipe, {}, "hopeless")


def test_overflows_stop_the_run_unless_they_are_the_scalers(recipe, script):
    script.overflows = range(1, 8)
    with pytest.raises(kit.KitError, match=r"(?s)not finite 5 steps in a row.*Step 5 is saved"):
        train(recipe, {"grpo.steps": 9})
    script.may_overflow = True
    assert train(recipe, {"grpo.steps": 9}, "float16").status == "finished"


def test_weights_that_an_error_left_half_changed_are_not_saved(recipe, script, monkeypatch):
    step = scripted.Learner.step

    def failing(learner, rate):
        if learner.steps_taken == 3:
            learner.steps_taken = None
            raise RuntimeError("in the optimiser")
        step(learner, rate)

    monkeypatch.setattr(scripted.Learner, "step", failing)
    with pytest.raises(kit.KitError, match="in the optimiser"):
        train(recipe, {"grpo.steps": 5, "grpo.save_every": 2})
    assert RunFolder("run").checkpoints.steps() == [2]


@pytest.mark.parametrize("turns", [1, 2])
@pytest.mark.parametrize("stop_after", slow_but(range(1, 9), 5))
def test_a_run_stopped_after_any_step_resumes_to_the_same_weights(recipe, script, stop_after, turns):
    changes = ROUNDS | {"grpo.resample_tied": 1, "grpo.refresh_reference_every": 3}
    changes |= {"warm_start": kit.WarmStart(working="answer", steps=2, batch_size=3)}
    changes |= scripted.IN_TWO_TURNS if turns == 2 else {}
    unbroken = train(recipe, changes, "unbroken")
    before = len(script.backwards)
    script.interrupts_at = before + stop_after
    with pytest.raises(Interrupted):
        train(recipe, changes)
    run = train(recipe, changes)
    assert script.backwards[before:] == script.backwards[:before]
    assert tiny.weights(run) == tiny.weights(unbroken)
    assert tiny.lines(run, "rollouts") == tiny.lines(unbroken, "rollouts")


def test_turns_are_sampled_together_tokens_are_only_appended_and_the_budget_holds(recipe, script, monkeypatch):
    changes = scripted.IN_TWO_TURNS | {"grpo.steps": 1, "grpo.skip_zero_advantage": False}
    script.linger_seconds = 60
    run = train(recipe, changes)
    first_turns, second_turns = script.requests
    episodes = episodes_in(script.backwards[0])
    assert len(first_turns) == 3 and len(second_turns) == 12
    for request in second_turns:
        (episode,) = (e for e in episodes if e.token_ids[: len(request.token_ids)] == request.token_ids)
        assert episode.loss_mask.count(0) == len("\n<user\n<|im_end|>>\n<assistant\n")
    assert max(len(episode.completion_ids) for episode in episodes) == 44
    assert {episode.stop_reason for episode in episodes} == {"finished", "truncated"}
    assert [line["length"] for line in tiny.lines(run, "rollouts")] == [sum(e.loss_mask) for e in episodes]


def test_shards_come_back_in_order():
    class OfThree(Ranks):
        world_size = 3

        def __init__(self, rank):
            self.rank = rank

        def all_gather(self, value):
            return [OfThree(rank).shard("abcdefg") for rank in range(3)]

    assert OfThree(1).shard("abcdefg") == ["b", "e"] and OfThree(1).unshard(["b", "e"]) == list("abcdefg")
    assert len({OfThree(rank).seed_for(7, 0) for rank in range(3)}) == 3
