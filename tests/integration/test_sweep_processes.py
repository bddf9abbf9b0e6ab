"""A sweep's real processes, from a script with no __main__ guard."""

import inspect
import json
import linecache
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import kit
from kit.execution.worker import Worker
from kit.runs.snapshot import snapshot
from kit.sweeps.serialise import SentFile, SentObject
from tests.support import climbing, tiny

SCRIPT = """
import glob, os, time, pytest, kit
from tests.support import climbing

def scripted():
    climbing.install(pytest.MonkeyPatch())

class Height:
    def __call__(self, completion_ids, trainer_state, **_):
        WHEREVER_IT_GOES
        is_training = any(len(open(log).readlines()) == 2 for log in glob.glob("s/*/metrics.jsonl"))  # not rescoring
        if trainer_state.global_step == 2 and is_training and os.path.exists("hold"):
            open("held", "w").write(str(os.getpid()))
            while os.path.exists("hold"):
                time.sleep(0.05)
        return climbing.height(completion_ids)

class Backend:
    def __reduce__(self):
        return scripted, ()

WHEREVER_IT_GOES = Backend()
scripted()
print("the script runs")
recipe = climbing.recipe(MODEL).replace(rewards=[Height()])
try:
    print(kit.sweep(recipe, {"grpo.learning_rate": [1, 20]}, "s", check=False).best)
except kit.KitError as error:
    print(error)
"""


def start():
    return subprocess.Popen([sys.executable, "-u", "script.py"], stdout=subprocess.PIPE, text=True)


def when_held():
    """The script, and its trial in the middle of a step."""
    Path("held").unlink(missing_ok=True)
    Path("hold").touch()
    script = start()
    while not (Path("held").exists() and Path("held").read_text()):
        assert script.poll() is None, script.stdout.read()
        time.sleep(0.05)
    return script, psutil.Process(int(Path("held").read_text()))


@pytest.mark.slow
def test_kills_and_ctrl_c_lose_nothing_and_leave_no_process(model, monkeypatch):
    climbing.install(monkeypatch)
    unbroken = kit.train(climbing.recipe(model).replace({"grpo.learning_rate": 1}), "unbroken", check=False)
    Path("script.py").write_text(SCRIPT.replace("MODEL", repr(model)))
    first = kit.Run("s/learning_rate=1.0_seed=0")

    script, trial = when_held()
    children = psutil.Process(script.pid).children(recursive=True)
    script.kill()
    script.communicate()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert trial in children and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert first.status == "crashed"

    script, trial = when_held()
    script.send_signal(signal.SIGINT)
    assert any("Saving after this step" in line for line in script.stdout)
    time.sleep(1)  # for the signal to be passed on
    Path("hold").unlink()
    assert "To go on, run the same sweep again" in script.communicate()[0] and not trial.is_running()
    assert first.status == "stopped" and (first.path / "checkpoints/step-3").exists()

    script, trial = when_held()  # the second trial, since the first is past that step
    os.kill(trial.pid, signal.SIGKILL)
    said = script.communicate()[0]
    assert "Its process died" in said and said.endswith("{'grpo.learning_rate': 1.0}\n")
    assert said.count("the script runs") == 1 and tiny.weights(first) == tiny.weights(unbroken)
    assert json.loads(Path("s/sweep.json").read_text())["result"]["trials"][1]["status"] == "failed"


def test_a_recipe_that_was_sent_is_recorded_as_it_is_here(model, monkeypatch):
    """Or a trial could not be resumed from the notebook, nor a change to a cell be seen."""
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)  # as in a notebook
    cell = "def from_a_cell(completion, bonus=2):\n    return bonus\n"
    linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(keepends=True), "<cell 1>")
    exec(compile(cell, "<cell 1>", "exec"), names := {"__name__": "__main__"})
    code = "class Own:\n    def __call__(self, completion):\n        return 1\nrecipe = recipe.replace(rewards=[Own()])"
    recipe = kit.load_recipe(tiny.recipe_file(".", model, code=code))
    recipe = recipe.replace(rewards=recipe.rewards + [names["from_a_cell"], kit.rewards.judge(model)])  # noqa: RUF005
    sent, worker = SentObject(recipe), Worker("The worker")
    assert worker.call(lambda: snapshot(sent.open({}))) == snapshot(recipe)
    assert worker.call(lambda: len(inspect.stack()))  # importing torch does this, and reads every __file__
    worker.close()


@pytest.mark.slow
def test_rewards_that_hold_workers_or_a_client_can_be_sent(model):
    from kit.rewards.builtin.endpoint import Endpoint

    isolated = kit.rewards.reward(climbing.brevity, isolated=True)
    (copy,) = SentObject(tiny.recipe(model).replace(rewards=[isolated])).open({}).rewards.functions
    assert copy.is_isolated and copy(completions=["abc"]) == [0.25]
    endpoint = Endpoint("judge", "http://judge.invalid/v1", "JUDGE_KEY", 1, 1, 0, {})
    assert pickle.loads(pickle.dumps(endpoint)) == endpoint


def test_a_file_that_is_edited_during_a_sweep_is_not_used(model):
    sent = SentFile(file := tiny.recipe_file(".", model))
    assert sent.open({"grpo.steps": 7}).grpo.steps == 7
    tiny.recipe_file(".", model, {"grpo.beta": 0.1})
    with pytest.raises(kit.KitError, match=f"{file} was edited"):
        sent.open({})


def test_a_worker_gets_its_own_variables():
    worker = Worker("The worker", variables={"CUDA_VISIBLE_DEVICES": "GPU-8f6a"})
    assert worker.call(os.getenv, "CUDA_VISIBLE_DEVICES") == "GPU-8f6a" and os.environ["CUDA_VISIBLE_DEVICES"] == ""
    worker.close(kill=False)
