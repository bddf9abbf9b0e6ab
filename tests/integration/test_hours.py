"""`grpo.hours`, on a clock that moves only as the scripted parts work."""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

import kit
from kit.commands.train import command
from kit.commands.train.recorder import Recorder
from kit.commands.train.stop_signals import stopping_when
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted, UsageError
from tests import scripted
from tests.support import counting, tiny

HOUR = 3600


@dataclass
class World:
    """What each piece of work costs, in seconds."""

    now: float = 0
    loading: float = 300
    update: float = 40
    episode: object = lambda updates: 5
    """By how many updates have been made."""
    evaluated: int = 10
    """How many times dearer a held-out episode is."""
    killed_at: int | None = None
    rates: list = field(default_factory=list)
    episodes: int = 0


@pytest.fixture
def world(monkeypatch):
    world = World()
    scripted.install(monkeypatch)
    for module in ("commands.train.command", "commands.train.time_budget", "training.loop", "rollouts.collector"):
        monkeypatch.setattr(f"kit.{module}.time", SimpleNamespace(perf_counter=lambda: world.now))
    monkeypatch.setattr("kit.commands.train.forgetting.time", SimpleNamespace(perf_counter=lambda: world.now))
    load_model, sample, step = command.load_model, scripted.Sampler.sample, scripted.Learner.step

    def loaded(*arguments):
        world.now += world.loading
        return load_model(*arguments)

    def sampled(sampler, request):
        world.now += world.episode(len(world.rates)) * (1 if request.params.temperature else world.evaluated)
        world.episodes += 1
        return sample(sampler, request)

    def stepped(learner, learning_rate):
        if len(world.rates) == world.killed_at:
            raise counting.Killed
        world.now += world.update
        world.rates.append(learning_rate)
        step(learner, learning_rate)

    monkeypatch.setattr(command, "load_model", loaded)
    monkeypatch.setattr(command, "write_report", lambda run: None)
    monkeypatch.setattr(scripted.Sampler, "sample", sampled)
    monkeypatch.setattr(scripted.Learner, "step", stepped)
    return world


@pytest.fixture
def train(recipe, world):
    usual = {"grpo.learning_rate": 0.01, "grpo.warmup_steps": 0.1, "grpo.lr_scheduler_type": "linear"}
    usual |= {"grpo.group_size": 4, "grpo.prompts_per_step": 2, "data.held_out": 8, "grpo.save_every": 5}

    def train(hours=1, changes=None):
        length = {"grpo.hours": hours} if hours else {}
        return kit.train(recipe.replace(usual | length | (changes or {})), "run", resume=True, check=False)

    return train


def info():
    return RunFolder("run").info()


def generated():
    return ({"prompt": f"{i} + 1", "answer": str(i + 1), "tied": False} for i in itertools.count())


@pytest.mark.parametrize("changes", [
    {},
    {"grpo.steps_per_sample": 3},
    {"grpo.num_iterations": 2, "grpo.steps_per_sample": 2},
    {"grpo.select": "learnable"},
    {"eval.every": 4},
    {"eval.every": 5, "eval.patience": 99},
    {"data.held_out": 0},
    {"data.source": generated},
])  # fmt: skip
def test_the_command_ends_on_time_with_its_schedule_run_down(train, world, changes):
    run = train(1, changes)
    assert world.now == pytest.approx(HOUR, rel=0.03)
    steps = len(run.metrics)
    assert (run.status, info().recipe.grpo.steps, info().clock.seconds) == ("finished", steps, world.now)
    assert RunFolder("run").checkpoints.latest() == steps
    assert max(world.rates) > 0.009 and world.rates[-1] < 0.002
    assert ("held_out" in run.metrics[-1]) or "eval.patience" not in changes


def test_the_hours_hold_measuring_what_was_forgotten(train, world):
    world.evaluated, retain = 1, {"eval.retain": True, "grpo.max_prompt_tokens": 128}
    with pytest.raises(UsageError, match="cannot hold measuring what the model forgot"):
        train(0.25, retain)
    world.now = 0
    assert train(1, retain).evaluation.record["retention"]["n"] == 64
    assert 0.85 * HOUR < info().clock.seconds <= HOUR


@pytest.mark.parametrize(
    "episode", [lambda n: 2 + min(n, 30) / 5, lambda n: 8 - min(n, 30) / 5], ids=["grow", "shrink"]
)
def test_the_final_evaluation_is_reserved_for_at_the_length_that_replies_have_come_to(train, world, episode):
    world.episode, world.evaluated = episode, 20  # the evaluation's time changes by 13% of the budget
    train(2)
    assert world.now == pytest.approx(2 * HOUR, rel=0.03)


def test_time_before_a_stop_or_a_kill_counts_and_the_time_between_does_not(train, world):
    with stopping_when(lambda: len(world.rates) == 3), pytest.raises(Interrupted):
        train()
    world.now += 10 * HOUR
    world.killed_at = 13
    with pytest.raises(counting.Killed):
        train()
    assert info().clock.seconds == world.now - 10 * HOUR - 40  # less the sampling of the step that was killed
    world.now += 10 * HOUR
    world.killed_at = None
    train()
    assert world.now - 20 * HOUR == pytest.approx(HOUR, rel=0.03)


def test_a_finished_run_goes_on_only_with_more_hours_or_steps(train, world, capsys):
    steps, ended = len(train().metrics), world.now
    for hours in (1, 0.5):
        train(hours)
        assert "already complete. To go further, raise grpo.hours above 1." in capsys.readouterr().out
    assert world.now == ended
    more = len(train(1.5).metrics)
    assert more > steps and world.now == pytest.approx(1.5 * HOUR, rel=0.03)
    with pytest.raises(UsageError, match=f"grpo.steps: {more} -> 3"):
        train(None, {"grpo.steps": 3})
    assert len(train(None, {"grpo.steps": more + 2}).metrics) == more + 2


def test_a_run_by_steps_may_go_on_by_hours(train, world):
    train(None, {"grpo.steps": 3})
    train()
    assert world.now == pytest.approx(HOUR, rel=0.03)


@pytest.mark.parametrize(("killed_at", "saved"), [(7, 5), (3, 0)])
def test_a_run_whose_hours_are_spent_evaluates_and_ends(train, world, capsys, killed_at, saved):
    world.killed_at = killed_at
    with pytest.raises(counting.Killed):
        train()
    world.killed_at = None
    run = train(0.2)
    assert (run.status, len(run.metrics), len(world.rates)) == ("finished", saved, killed_at) and run.evaluation
    assert f"no time to train after step {saved}. To go further, raise grpo.hours." in capsys.readouterr().out
    assert len(train().metrics) > saved


def test_a_lost_verdict_is_made_again_without_training(train, world):
    steps = len(train().metrics)
    RunFolder("run").eval_file.unlink()
    run = train()
    assert run.evaluation and len(run.metrics) == len(world.rates) == steps


def test_a_reward_that_reads_max_steps_does_not_stop_a_resume(train):
    def scheduled(completion_ids, trainer_state):
        return [len(ids) / max(trainer_state.max_steps, 1) for ids in completion_ids]

    steps = len(train(0.5, {"rewards": [scheduled]}).metrics)
    assert len(train(0.8, {"rewards": [scheduled]}).metrics) > steps


def test_evaluations_that_cannot_fit_are_refused_early_and_the_run_starts_afresh(train, world, monkeypatch):
    def one_at_a_time(sampler, batch):
        for request, sample in batch:
            sample.set_result(sampler.sample(request))
            yield

    monkeypatch.setattr(scripted.Sampler, "_decode", one_at_a_time)
    many = {"data.source": generated, "data.held_out": 400}
    with pytest.raises(UsageError, match=r"cannot hold the evaluations.*Raise grpo.hours, or lower data.held_out"):
        train(1, many)
    assert world.episodes < 100
    world.now = 0
    train(1, many | {"data.held_out": 8})
    assert world.now == pytest.approx(HOUR, rel=0.03)


def test_a_budget_that_just_holds_the_evaluations_is_not_refused(train, world):
    assert len(train(1200 / HOUR).metrics) == 1


def test_a_budget_that_the_set_up_has_spent_is_refused_before_loading(train, world):
    with pytest.raises(UsageError, match=r"no time to train\. Raise grpo\.hours"):
        train(1 / HOUR)
    assert world.now == 0


def test_a_fixed_warm_start_that_cannot_fit_is_refused_after_a_few_steps(train, world):
    rows = [row | {"steps": "Add."} for row in tiny.ROWS]
    changes = {"data.source": rows, "rewards": kit.rewards.aha(), "grpo.max_new_tokens": 200}
    with pytest.raises(UsageError, match=r"100 steps take about 67 min.*warm_start\.steps"):
        train(1, changes | {"grpo.max_prompt_tokens": 512, "warm_start": kit.WarmStart(working="steps", steps=100)})
    assert len(world.rates) == 3


def test_an_automatic_warm_start_leaves_two_fifths_of_the_hours(train, world, monkeypatch):
    monkeypatch.setattr("kit.training.cold_start.why_enough", lambda probes: None)
    world.episode, world.evaluated, taught_until = lambda updates: 1, 20, []
    log = Recorder.log_warm_start
    monkeypatch.setattr(Recorder, "log_warm_start", lambda *given: (log(*given), taught_until.append(world.now)))
    run = train(
        1,
        {
            "warm_start": "auto",
            "rewards": kit.rewards.correctness(),
            "grpo.max_prompt_tokens": 512,
            "grpo.max_new_tokens": 64,
        },
    )
    assert 0.5 * HOUR < taught_until[-1] <= 0.6 * HOUR and "grpo.hours" in info().auto_warm_start.ending
    assert run.metrics and world.now == pytest.approx(HOUR, rel=0.03)


def test_the_live_view_the_list_and_the_report_tell_the_hours(train, capsys):
    run = train()
    steps, out = len(run.metrics), capsys.readouterr().out
    assert f"step 10/{steps}" in out and "0:35:00 left" in out  # 1,500 of 3,600 seconds are gone
    assert f"{steps}, 0.99/1 h" in str(kit.list_runs("."))
    assert f"{steps} steps in 0.99 of 1 hours" in run.report().read_text()


def test_a_run_by_hours_is_evaluated_compared_and_forked_from_its_folder(world, model, tmp_path):
    file = tiny.recipe_file(tmp_path, model)
    run = kit.train(kit.load_recipe(file, {"grpo.hours": 0.5}), "run", check=False)
    assert kit.evaluate("run").record["overall"] == run.evaluation.record["overall"]
    kit.train(file, "fork", check=False, parent="run")
    assert RunFolder("fork").info().parent.step == len(run.metrics)
    world.update = 20
    seed = kit.train(kit.load_recipe(file, {"grpo.hours": 0.5, "grpo.seed": 1}), "seed", check=False)
    assert len(seed.metrics) > len(run.metrics) and len(kit.compare(run, seed).as_json()["groups"]) == 1


def test_hours_take_the_place_of_steps_and_epochs(recipe):
    for other in ({"steps": 7}, {"epochs": 2}):
        with pytest.raises(UsageError, match="Set only one"):
            kit.GRPO(hours=1, **other)
        assert kit.GRPO(**other).replace(hours=1) == kit.GRPO(hours=1)
        assert kit.GRPO(hours=1).replace(other) == kit.GRPO(**other)
    with pytest.raises(UsageError, match="Set only one"):
        kit.GRPO().replace(hours=1, steps=250)
    for hours in (0, -1, 10_001, float("inf"), True):
        with pytest.raises(UsageError, match="hours"):
            kit.GRPO(hours=hours)
    with pytest.raises(UsageError, match="Leave out --halving"):
        kit.sweep(recipe, {"grpo.hours": [1, 2]}, halving=True)


@pytest.mark.parametrize("name", ["max_time", "max_hours", "time_limit", "minutes", "max_runtime", "time_budget"])
def test_other_names_for_a_time_limit_suggest_hours(name):
    with pytest.raises(UsageError, match="Did you mean 'hours'"):
        kit.GRPO(**{name: 3})
