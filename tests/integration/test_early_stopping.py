"""`eval.patience`, on a model whose held-out score at each step is given."""

import json
import shutil
from pathlib import Path

import pytest

import kit
from kit.commands.train.early_stopping import has_stalled
from kit.runs import files
from kit.runs.folder import RunFolder
from tests.support import counting, tiny

pytestmark = pytest.mark.usefixtures("no_charts")
CURVE = [0.1, 0.2, 0.3, 0.4, 0.6, 0.5, 0.5, 0.4, 0.3, 0.5, 0.9, 0.8, 0.7, 0.95]


def score(completion):
    return CURVE[int(completion)]


@pytest.fixture
def train(recipe, monkeypatch):
    counting.install(monkeypatch)
    monkeypatch.setattr("kit.commands.train.command.write_report", lambda run: None)
    usual = {"rewards": [score], "grpo.steps": 12, "eval.every": 2, "eval.patience": 2, "grpo.keep_checkpoints": 1}
    return lambda changes=None, out="run": kit.train(
        recipe.replace(usual | (changes or {})), out, resume=True, check=False
    )


def result(run):
    """How many steps were taken, and how many the final weights hold."""
    weights = tiny.weights(run)
    folder = RunFolder(run.path)
    step = folder.step_of(folder.final_weights)
    assert weights == (folder.checkpoints.path(step) / "weight.safetensors").read_bytes()
    assert run.status == "finished" and counting.before_and_after(run.evaluation) == (CURVE[0], CURVE[step])
    assert [line["step"] for line in run.metrics] == list(range(1, len(run.metrics) + 1))
    return len(run.metrics), step


@pytest.mark.parametrize(("scores", "stalled"), [
    ([], False), ([3, 2], False), ([3, 2, 1], True), ([3, 3, 3], True), ([1, 3, 2], False), ([3, 1, 2], True),
    ([3, 2, 1, 4], False), ([0.3, 0.1 + 0.2, 0], True),
])  # fmt: skip
def test_only_a_new_best_starts_the_count_again(scores, stalled):
    assert has_stalled(scores, 2) == stalled and not has_stalled(scores, None)


def test_a_run_ends_early_keeps_the_best_and_says_so_everywhere(train, capsys):
    run = train()
    assert result(run) == (8, 4)
    picked = {"step": 4, "last_step": 8, "evaluations": 4, "stalled": True, "steps": 12}
    assert run.evaluation.record["picked"] == picked
    for text in (capsys.readouterr().out, run.report().read_text(), str(kit.evaluate(run))):
        assert "ended at step 8 of 12" in text and "2 held-out prompts are kept for picking" in " ".join(text.split())
    for other in ({"data": [{"prompt": "new"}]}, {"checkpoint": "last"}):
        assert "picked" not in json.dumps(kit.evaluate(run, **other).record)
    assert kit.evaluate(run, data=tiny.ROWS).record["dropped"]["prompt was used to pick these weights"] == 2
    train()
    assert "already complete. To go further, raise eval.patience." in capsys.readouterr().out


@pytest.mark.parametrize(("steps", "kept"), [(12, 10), (13, 13)])
def test_a_run_that_reaches_its_end_keeps_the_best_of_which_the_last_step_is_one(train, steps, kept):
    run = train({"eval.patience": 3, "grpo.steps": steps})
    assert result(run) == (steps, kept) and "ended at" not in str(run.evaluation)


@pytest.mark.slow
def test_patience_may_be_raised_removed_and_put_back(train):
    assert result(train({"eval.patience": 1})) == (6, 4)
    assert result(train({"eval.patience": 1, "grpo.steps": 13})) == (6, 4)
    assert result(train({"grpo.steps": 13})) == (8, 4)
    assert result(train({"eval.patience": 1, "grpo.steps": 13})) == (8, 4)

    assert result(train(out="other")) == (8, 4)
    run = train({"eval.patience": None}, "other")
    assert result(run) == (12, 12) and "picked" not in run.evaluation.record
    assert tiny.lines(run, "rollouts") == tiny.lines(train({"eval.patience": None}, "unbroken"), "rollouts")
    assert result(train(out="other")) == (12, 10)
    assert result(train({"eval.patience": None}, "other")) == (12, 12)


@pytest.mark.slow
@pytest.mark.parametrize("first", [None, {"eval.patience": 1}])
def test_a_kill_at_any_moment_changes_nothing(train, monkeypatch, first):
    quick = {"eval.every": 1, "grpo.steps": 8, "grpo.prompts_per_step": 1, "grpo.group_size": 2}
    if first:
        train(quick | first, "start")

    def attempt(count):
        shutil.rmtree("run", ignore_errors=True)
        if first:
            shutil.copytree("start", "run")
        with monkeypatch.context() as patch:
            moments = counting.kill_at(patch, count)
            train(quick)
        return len(moments)

    total = attempt(0)
    for count in range(max(total - 12, 1), total + 1):
        with pytest.raises(counting.Killed):
            attempt(count)
        assert result(train(quick)) == (6, 4)


def test_a_damaged_best_gives_way_to_the_next_best(train):
    train({"grpo.keep_checkpoints": 9})
    Path("run/checkpoints/step-4/weight.safetensors").write_text("")
    shutil.rmtree("run/adapter")
    assert result(train()) == (8, 6)


def test_without_checkpoints_the_result_is_kept_and_other_patience_is_refused(train):
    weights = tiny.weights(train())
    shutil.rmtree("run/checkpoints")
    Path("run/eval.json").unlink()
    assert train().evaluation.record["picked"]["step"] == 4
    with pytest.raises(kit.KitError, match="no whole checkpoint"):
        train({"eval.patience": None})
    assert tiny.weights("run") == weights and json.loads(Path("run/run.json").read_text())["status"] == "finished"


def test_patience_added_to_a_run_with_no_scores_keeps_its_last_step(train):
    train({"eval.patience": None, "eval.every": None})
    run = train()
    assert result(run) == (12, 12) and "picking" not in str(run.evaluation)


def test_picked_weights_are_judged_on_half_however_they_are_named_and_others_on_all(train):
    run = train({"eval.patience": None, "grpo.keep_checkpoints": 9})
    sizes = {name: kit.evaluate(run, checkpoint=name).record["n"] for name in (None, "last", "best", 10)}
    assert sizes == {None: 4, "last": 4, "best": 2, 10: 2} and run.evaluation.record["n"] == 4
    assert train({"grpo.keep_checkpoints": 9}).evaluation.record["n"] == 2
    assert train({"eval.patience": None, "grpo.keep_checkpoints": 9}).evaluation.record["n"] == 4


def test_weights_that_an_earlier_release_picked_on_every_prompt_get_no_verdict_on_those(train):
    run = train({"data.held_out": 20})
    assert run.evaluation.verdict == "better"
    earlier = [{key: value for key, value in line.items() if key != "held_out_prompts"} for line in run.metrics]
    files.write_lines(run.path / "metrics.jsonl", earlier)
    assert "No verdict: these weights were picked on these same" in str(kit.evaluate(run))
    assert kit.compare(run).groups[0]["is_optimistic"]
    with pytest.raises(kit.KitError, match="used to pick these weights"):
        kit.evaluate(run, data=tiny.ROWS)
    assert kit.evaluate(run, data=[{"prompt": f"new {i}"} for i in range(20)]).verdict == "better"
    assert train({"data.held_out": 20, "eval.patience": 3}).evaluation.verdict == "no verdict"


def test_patience_needs_held_out_prompts(train):
    with pytest.raises(kit.KitError, match=r"Set data\.held_out"):
        train({"data.held_out": 0})
    assert not Path("run").exists()
