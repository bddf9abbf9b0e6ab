"""Sweeps whose trials run in threads of this process. test_sweep_processes.py has the real ones."""

import json
import sqlite3
import threading
from pathlib import Path

import pytest

import kit
from kit.evaluation.halves import prompts_of
from kit.evaluation.ranking import Scores
from kit.evaluation.selection import Halves, clear_losers
from kit.planning import planner
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import UsageError
from kit.sweeps import launcher, trial_worker
from kit.sweeps.grid import parse_tries, settings_of
from tests.support import climbing, tiny
from tests.support.marks import slow_but

RATE = "grpo.learning_rate"


@pytest.fixture
def recipe(model):
    return climbing.recipe(model)


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The name and the rung of each trial that was given a process."""
    climbing.install(monkeypatch)
    monkeypatch.setattr("kit.sweeps.sweep_result.write_report", lambda run: None)
    calls = []

    def run(process, sent, changes, out, check, rung):
        calls.append((out.name, rung))
        return trial_worker.run_trial(sent, changes, out, False, rung)

    monkeypatch.setattr(launcher._Process, "run", run)
    return calls


def test_the_command_picks_the_best_and_a_second_time_trains_nothing(cli, model, started):
    Path("task.py").write_text(f"from tests.support import climbing\nrecipe = climbing.recipe({model!r})")
    command = ["sweep", "task.py", "--try", f"{RATE}=1e-3,20,5", "--seeds", 2, "--set", "grpo.steps=3", "--out", "s"]
    result = json.loads(cli(*command, "--json").out)
    assert result["best"] == {RATE: 20} and result["is_clear"]
    assert result["result"]["gain"] == pytest.approx(0.4, abs=0.01)  # 20 * (1 + 2/3 + 1/3) tokens of 100
    assert [group["settings"][RATE] for group in result["groups"]] == [20, 5, 0.001]
    assert {(trial["seed"], trial["steps"]) for trial in result["trials"]} == {(0, 3), (1, 3)}
    assert len({Path(trial["run"], "held_out.jsonl").read_text() for trial in result["trials"]}) == 1

    assert "The best, learning_rate=20.0, is clearly ahead" in cli(*command).out and len(started) == 6

    compared = json.loads(cli("compare", "s", "--json").out)
    assert len(compared["runs"]) == 6 and [group["seeds"] for group in compared["groups"]] == [2, 2, 2]


def test_it_picks_on_some_prompts_and_reports_on_the_others(recipe):
    first, second = kit.sweep(recipe, {RATE: [1, 2]}, "s").runs
    picking = Halves.of(prompts_of(tiny.lines(first, "held_out"))).picking
    for run, on_picking, on_the_rest in ((first, 0.6, 0.25), (second, 0.5, 1.0)):
        replies = tiny.lines(run, "replies/after")
        for prompt, reply in zip(prompts_of(replies), replies, strict=True):
            reply["reward"] = on_picking if prompt in picking else on_the_rest
        files.write_lines(run.path / "replies/after.jsonl", replies)
    result = kit.sweep(recipe, {RATE: [1, 2]}, "s").as_json()
    assert result["best"] == {RATE: 1} and result["result"]["after"] == 0.25 and not result["is_clear"]
    assert (result["picked_on"], result["reported_on"]) == (len(picking), 24 - len(picking))
    assert result["groups"][1]["against_best"]["gain"] == 0.75
    for own in (first.evaluation, kit.evaluate(first)):
        assert (own.record["n"], own.record["set_aside"]) == (24 - len(picking), len(picking))
    assert first.evaluation.record["overall"]["reward"]["after"] == 0.25


def test_a_setting_that_changes_nothing_cannot_be_told_from_the_best(recipe):
    said = " ".join(str(kit.sweep(recipe, {"grpo.epsilon": [0.2, 0.3]})).split())
    assert "cannot be told from epsilon=0.3" in said and "not that seed's luck" in said
    assert Path("runs/recipe-sweep/sweep.json").exists()


@pytest.mark.slow
def test_halving_stops_losers_and_leaves_every_trial_as_it_would_have_been(recipe, started):
    grid = {RATE: [0.01, 30, 15, 0.02]}
    halved = kit.sweep(recipe, grid, "halved", halving=True)
    ends = [(trial["status"], trial["steps"]) for trial in halved.as_json()["trials"]]
    assert ends == [("stopped", 1), ("finished", 4), ("stopped", 2), ("stopped", 1)]
    count = len(started)
    assert kit.sweep(recipe, grid, "halved", halving=True).as_json() == halved.as_json() and len(started) == count

    straight = kit.sweep(recipe, grid, "straight")
    assert tiny.weights(halved.run) == tiny.weights(straight.run)
    for ours, theirs in zip(kit.sweep(recipe, grid, "halved").runs, straight.runs, strict=True):
        assert tiny.weights(ours) == tiny.weights(theirs)
        assert tiny.lines(ours, "rollouts") == tiny.lines(theirs, "rollouts")


def test_only_a_clear_loser_is_stopped_and_only_by_the_picking_half():
    halves = Halves.of([f"{i:02x}" for i in range(0, 256, 6)])

    def seed(level, on_the_rest=None):
        after = {prompt: level + int(prompt, 16) % 7 / 100 for prompt in halves.picking}
        after |= dict.fromkeys(halves.reporting, level if on_the_rest is None else on_the_rest)
        replies = {prompt: {"rewards": {"r": score}} for prompt, score in after.items()}
        return Scores(replies, replies, "r", {})

    assert clear_losers({0: [seed(0.1, 1.0)], 1: [seed(0.8, 0.0)]}, halves) == [0]
    assert clear_losers({0: [seed(0.8)], 1: [seed(0.8)]}, halves) == []
    assert clear_losers({0: [seed(0.0), seed(0.9)], 1: [seed(0.8), seed(0.8)]}, halves) == []
    assert clear_losers({place: [seed(level)] for place, level in enumerate([0.9, 0.2, 0.1])}, halves) == [2]


@pytest.mark.parametrize("halving", slow_but([False, True], True))
def test_a_failure_costs_its_own_trial_which_is_tried_again(recipe, started, halving):
    grid = {"grpo.weight_decay": [0.1, 0], "grpo.max_prompt_tokens": [96, 2]}
    result = kit.sweep(recipe, grid, "s", halving=halving)
    broken, unfit, sound, _ = result.as_json()["trials"]
    assert result.best == {"grpo.weight_decay": 0, "grpo.max_prompt_tokens": 96} and sound["status"] == "finished"
    assert "weight decay breaks it" in broken["error"] and "To go on" not in broken["error"]
    assert "prompt too long" in unfit["error"] and not Path(unfit["run"]).exists()
    started.clear()
    kit.sweep(recipe, grid, "s")
    assert started == [(Path(broken["run"]).name, None)]
    with pytest.raises(kit.KitError, match=r"No trial has a result.*weight decay breaks it"):
        kit.sweep(recipe, {"grpo.weight_decay": [0.1]}, "s")


@pytest.mark.slow
def test_a_leader_that_fails_later_does_not_keep_the_others_stopped(recipe):
    def diverges(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 2 and completion_ids[0][0] > 40:
            raise SystemExit("diverged")
        return climbing.height(completion_ids)

    result = kit.sweep(recipe.replace(rewards=[diverges]), {RATE: [30, 1]}, "s", halving=True)
    assert [trial["status"] for trial in result.as_json()["trials"]] == ["failed", "finished"]


@pytest.mark.slow
def test_episodes_that_share_a_prompt_are_told_apart(recipe):
    class Game:
        def reset(self, seed, **_):
            return f"level {seed}"

        def step(self, reply):
            return None

    game = recipe.replace(environment=Game, data=kit.Data([{"prompt": ""}], held_out=6))
    result = kit.sweep(game, {RATE: [1, 20]}, "s", halving=True).as_json()
    assert (result["best"], result["picked_on"] + result["reported_on"]) == ({RATE: 20}, 6)


def test_a_grid_may_change_but_the_recipe_may_not(recipe, started, capsys):
    kit.sweep(recipe, {RATE: [1, 20]}, "s")
    started.clear()
    assert kit.sweep(recipe, {RATE: [1.0, 5]}, "s").best == {RATE: 5}
    assert started == [("learning_rate=5.0_seed=0", None)] and "earlier grid" in capsys.readouterr().out
    assert len(kit.compare("s").runs) == 2
    for changes, words in [
        ({"grpo.steps": 5}, "grpo.steps: 4 -> 5"),
        ({"grpo.beta": 0.1}, "grpo.beta"),
        ({"data.source": climbing.ROWS[1:]}, "the data's prompts"),
        ({"rewards": [climbing.brevity]}, "rewards.height"),
    ]:
        with pytest.raises(UsageError, match=words):
            kit.sweep(recipe.replace(changes), {RATE: [1, 7]}, "s")
    assert len(started) == 1


@pytest.mark.parametrize(("grid", "options", "words"), [
    ({RATE: [1, "fast"]}, {}, "got 'fast'"),
    ({"grpo.learning_rat": [1]}, {}, "Did you mean 'learning_rate'"),
    ({RATE: [1, 1.0]}, {}, "twice"),
    ({RATE: 1}, {}, "Give a list"),
    ({RATE: []}, {}, "Give a list"),
    ({}, {}, "nothing to sweep"),
    ({"grpo.seed": [1, 2]}, {}, "Use --seeds"),
    ({RATE: [1]}, {"seeds": 0}, "1 or more"),
    ({RATE: range(1, 10**12)}, {}, "up to 1,000 trials"),
    ({RATE: [1]}, {"changes": {RATE: 2}}, "both set and tried"),
    ({"data.map": [dict]}, {}, "got a type"),
    ({RATE: [1]}, {"changes": {"data.held_out": 1}}, "Raise data.held_out"),
    ({"data.template": ["{prompt}?", "Say: {prompt}"]}, {}, "share only 0 of 24"),
    ({"rewards.brevity.weight": [0.1, 1]}, {}, "totals would not compare"),
    ({"eval.metric": ["height", "brevity"]}, {}, "different measures"),
    ({"grpo.max_prompt_tokens": [1, 2]}, {}, "prompt too long"),
])  # fmt: skip
def test_bad_input_is_refused_before_anything_is_written(recipe, grid, options, words):
    with pytest.raises(UsageError, match=words):
        kit.sweep(recipe.replace(rewards=[climbing.height, climbing.brevity]), grid, "s", **options)
    assert not Path("s").exists()


@pytest.mark.slow
def test_weights_and_system_prompts_compare_under_a_metric(recipe):
    recipe = recipe.replace({"rewards": [climbing.height, climbing.brevity], "eval.metric": "height"})
    result = kit.sweep(recipe, {"rewards.brevity.weight": [0.1, 9], "data.system": ["A/../b", "a/../b"]}, "s").as_json()
    assert result["measure"] == "height" and result["left_out"] == 0 and len(list(Path("s").glob("*/run.json"))) == 4
    assert len({group["score"] for group in result["groups"]}) == 1


def test_what_cannot_be_sent_or_written_over_is_refused(recipe):
    connection = sqlite3.connect(":memory:")
    with pytest.raises(UsageError, match="put the recipe in a file"):
        kit.sweep(recipe.replace(rewards=[lambda completion: connection.total_changes]), {RATE: [1]}, "s")
    Path("notes.txt").touch()
    for out in (".", "notes.txt"):
        with pytest.raises(UsageError, match="something other than a sweep"):
            kit.sweep(recipe, {RATE: [1]}, out)


@pytest.mark.parametrize(("text", "values"), [
    (f"{RATE}=1e-5, 2", [1e-5, 2]),
    ('grpo.stop=["a,b","c"],[],END', [["a,b", "c"], [], ["END"]]),
    ('data.system="Yes, please","none",none,"",Be brief', ["Yes, please", "none", None, "", "Be brief"]),
    ("data.template={prompt} now,1 {prompt}", ["{prompt} now", "1 {prompt}"]),
    ("grpo.min_p=0.1,null", [0.1, None]),
    ("model.lora.rank=4,8", [4, 8]),
])  # fmt: skip
def test_values_are_read_as_their_field_takes_them(recipe, text, values):
    settings = settings_of(recipe, parse_tries([text]), 1, {})
    assert [setting.values[text.partition("=")[0]] for setting in settings] == values


@pytest.mark.parametrize("tries", [["a"], ["a="], ["a=1,"], ["a=1,,2"], ["a=[b,c]"], ["a=(b,c)"], ["a=1", "a=2"]])
def test_a_doubtful_list_of_values_is_refused(tries):
    with pytest.raises(UsageError, match="--try"):
        parse_tries(tries)


@pytest.mark.parametrize(("visible", "names"), [
    ("2, 0", ["2", "0"]), ("GPU-8f6a,MIG-11c2", ["GPU-8f6a", "MIG-11c2"]), ("1,-1,2", ["1"]), (None, ["0", "1", "2"]),
])  # fmt: skip
def test_each_visible_gpu_is_a_slot(monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetCount"):
        monkeypatch.setattr(launcher.pynvml, name, lambda: 3)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in launcher.gpu_slots()] == names


def test_every_gpu_works_and_none_has_two_trials(recipe, monkeypatch):
    slots, busy, together = [{"CUDA_VISIBLE_DEVICES": name} for name in "01"], [], threading.Barrier(2, timeout=30)

    def run(process, *_):
        busy.append(process.slot)
        together.wait()
        error = None if busy.count(process.slot) == 1 else "shared a GPU"
        together.wait()
        busy.remove(process.slot)
        return error

    monkeypatch.setattr(launcher._Process, "run", run)
    (setting,) = settings_of(recipe, {}, 6, {})
    assert launcher.Launcher(None, launcher.SweepFolder("s"), slots, False, print).run(setting.trials) == {}


def test_trials_share_one_number_of_bits_and_later_ones_keep_it(recipe, monkeypatch):
    def settled(recipe, gpu, gpus):
        return planner.make_plan(recipe.replace({"model.bits": 4 if recipe.model.lora.rank > 8 else 16}), gpu, gpus)

    monkeypatch.setattr(planner, "_with_settled_bits", settled)
    auto = recipe.replace({"model.bits": "auto", "grpo.steps": 1})
    for ranks in ([4, 16], [2, 4]):
        runs = kit.sweep(auto, {"model.lora.rank": ranks}, "s").runs
        assert [RunFolder(run.path).info().recipe.model.bits for run in runs] == [4, 4]
