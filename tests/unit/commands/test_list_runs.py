"""`kit runs`."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import kit
from kit.commands.list_runs import list_runs
from kit.runs.folder import RunFolder
from tests.support import counting

pytestmark = pytest.mark.usefixtures("no_charts")
OLD = Path(__file__).parents[2] / "fixtures/run-format-1"


def by_name(folder=None):
    return {Path(run["run"]).name: run for run in list_runs(folder).runs}


def test_runs_are_found_at_any_depth_with_their_status_step_metric_and_age(recipe, monkeypatch, cli):
    counting.install(monkeypatch)
    recipe = recipe.replace(rewards=[counting.steps_taken])
    kit.train(recipe, "runs/sweep/a", check=False)
    kit.train(recipe, "runs/sweep/a/[b]", check=False, parent="runs/sweep/a")
    shutil.copytree(OLD, "runs/old")
    for name in ("run.json", "metrics.jsonl"):
        os.utime(Path("runs/old", name), (0, time.time() - 3.5 * 86_400))
    Path("runs/loop").symlink_to(Path("runs").resolve())

    fork, first, old = json.loads(cli("runs", "--json").out)["runs"]
    shown = [first[key] for key in ("status", "step", "steps", "metric", "before", "value")]
    assert shown == ["finished", 3, 3, "reward", 0, 3] and fork["parent"] == str(Path(first["run"]).resolve())
    assert (old["run"], old["metric"], old["problem"]) == ("runs/old", "strict_accuracy", None)
    out = cli("runs").out
    assert "3 d ago" in out and "a/[b]" in out and "total reward 3.000 -> 6.000" in out
    assert list(by_name("runs/old")) == ["old"]


def test_a_run_is_running_only_while_its_process_lives():
    run = RunFolder(shutil.copytree(OLD, "runs/a"))
    run.eval_file.unlink()
    with run.locked():
        run.update(status="running")
        assert by_name()["a"]["status"] == "running"
    assert (by_name()["a"]["status"], by_name()["a"]["metric"]) == ("crashed", "training_reward")


@pytest.mark.parametrize("name", ["run.json", "eval.json", "metrics.jsonl"])
def test_a_damaged_folder_is_listed_with_its_problem_beside_the_others(name):
    texts = [None, "", "[]", "{}", '{"format_version": 1}', '{"format_version": 99}', '{"step": "x"}', "[" * 100_000]
    for i, text in enumerate(texts):
        file = shutil.copytree(OLD, Path(f"runs/{i}")) / name
        file.unlink() if text is None else file.write_text(text)
    shutil.copytree(OLD, "runs/whole")
    runs = by_name()
    assert runs.pop("whole")["status"] == "finished" and len(runs) == len(texts) and "whole" in str(list_runs())
    assert runs["6"]["problem"] and all(run["status"] == "damaged" for run in runs.values()) == (name == "run.json")


def test_no_runs_is_no_error_but_a_wrong_folder_is(cli):
    assert "no runs in runs" in cli("runs").out and json.loads(cli("runs", "--json").out) == {"runs": []}
    assert cli("runs", "nowhere").code == 2
