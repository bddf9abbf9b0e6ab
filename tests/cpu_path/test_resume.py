import errno
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch

import kit
from kit.commands.train.stop_signals import stopping_when
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow

CHANGES = {
    "grpo.steps": 7,
    "grpo.save_every": 2,
    "grpo.beta": 0.1,
    "grpo.steps_per_sample": 2,
    "grpo.num_iterations": 2,
}
pytestmark = pytest.mark.usefixtures("no_charts")
trouble = {}


def troubled(completion_ids, tied, log_extra, trainer_state):
    """The tiny reward, after doing once whatever a test has planned for this step."""
    trouble.pop(trainer_state.global_step, lambda: None)()
    return tiny.low_tokens(completion_ids, tied, log_extra)


@pytest.fixture
def recipe(recipe):
    trouble.clear()
    return recipe.replace({"rewards": [troubled], "grpo.steps": 7, "grpo.save_every": 100})


def train(recipe, out="run", resume=False):
    return kit.train(recipe, out, resume=resume, check=False)


def assert_same(run, unbroken):
    assert tiny.weights(run) == tiny.weights(unbroken)
    assert tiny.lines(run, "rollouts") == tiny.lines(unbroken, "rollouts")
    assert [(m["step"], m["loss"]) for m in tiny.lines(run, "metrics")] == [
        (m["step"], m["loss"]) for m in tiny.lines(unbroken, "metrics")
    ]


def saved(run="run"):
    return RunFolder(run).checkpoints.steps()


@pytest.mark.parametrize("changes", [
    CHANGES | {"grpo.learning_rate": "auto"},
    *slow(
        CHANGES,
        {"model.lora": None, "grpo.learning_rate": "auto"},
        {"grpo.resample_tied": 2, "grpo.beta": 0.1, "grpo.refresh_reference_every": 3},
        {"model.lora": None, "grpo.beta": 0.1, "grpo.learning_rate": 1e-3},
        {"model.bits": 4},
        {"warm_start": kit.WarmStart(working="answer", steps=2), "grpo.beta": 0.1},
        {"data.source": lambda: ({"prompt": str(i), "tied": False} for i in range(10**9))},
        "t5",
    ),
])  # fmt: skip
def test_ctrl_c_saves_and_resuming_is_exact(recipe, changes, t5):
    recipe = recipe.replace({"model.name": t5} if changes == "t5" else changes)
    unbroken = train(recipe, "unbroken")
    trouble[4] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(Interrupted, match="Step 5 is saved"):
        train(recipe)
    assert kit.Run("run").status == "stopped"
    trouble.clear()
    Path("run").rename("moved")
    assert_same(train(recipe, "moved", resume=True), unbroken)


@pytest.mark.slow
def test_an_automatic_warm_start_teaches_a_real_model_its_label_and_resumes_exactly(recipe, monkeypatch):
    rows = [{"prompt": f"message {i}", "answer": "up"} for i in range(60)]
    changes = {"data": kit.Data(rows, held_out=4), "rewards": [kit.rewards.exact_match()], "model.lora": None}
    recipe = recipe.replace(changes | {"warm_start": "auto", "grpo.steps": 1, "grpo.learning_rate": 1e-5})
    unbroken = train(recipe, "unbroken")
    assert "few groups still tie" in RunFolder("unbroken").info().auto_warm_start.ending
    with stopping_when(lambda: len(tiny.lines("run/warm_start", "examples")) == 15), pytest.raises(Interrupted):
        train(recipe)
    assert_same(train(recipe, resume=True), unbroken)


def test_sigterm_prints_the_command_that_resumes(cli, model, tmp_path):
    trouble.clear()
    trouble[1] = lambda: signal.raise_signal(signal.SIGTERM)
    file = tiny.recipe_file(
        tmp_path,
        model,
        code="from tests.cpu_path.test_resume import troubled\nrecipe = recipe.replace(rewards=[troubled])",
    )
    result = cli("train", file, "--out", "my run; $x", "--set", "data.system=Be 'brief'.", "--no-check")
    command = shlex.split(result.err.partition("To go on: ")[2])
    assert result.code == 130 and cli(*command[command.index("train") :]).code == 0
    assert [line["step"] for line in kit.Run("my run; $x").metrics] == [1, 2, 3]


def test_a_second_ctrl_c_stops_at_once(recipe):
    trouble[3] = lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    with pytest.raises(Interrupted):
        train(recipe)
    assert len(kit.Run("run").metrics) == 3 and saved() == []


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(file.read_bytes()[:-1] + b"!"), Path.unlink])
def test_a_damaged_checkpoint_is_skipped(recipe, capsys, damage):
    recipe = recipe.replace(CHANGES)
    unbroken = train(recipe, "unbroken")
    shutil.copytree("unbroken", "run")
    RunFolder("run").update(status="running")
    damage(Path("run/checkpoints/step-7/adapter_model.safetensors"))
    assert_same(train(recipe, resume=True), unbroken)
    assert "step-7 is damaged" in capsys.readouterr().out


def test_checkpoints_by_the_minute_keep_the_last_and_the_best(recipe):
    run = train(
        recipe.replace(
            {
                "grpo.save_minutes": 1e-9,
                "rewards": [lambda completion, trainer_state: -abs(trainer_state.global_step - 2)],
            }
        )
    )
    assert saved() == [3, 6, 7] and RunFolder(run.path).weights("best").name == "step-3"


def test_changes_are_listed_and_refused_but_more_steps_go_on(recipe):
    train(recipe)
    before = tiny.weights("run")
    with pytest.raises(kit.KitError, match="already holds a run"):
        train(recipe)
    changed = recipe.replace(
        {"grpo.beta": 0.5, "grpo.steps": 5, "data.source": tiny.ROWS[1:], "rewards": [(troubled, 2)]}
    )
    with pytest.raises(kit.KitError, match=r"(?s)grpo.beta: 0.0 -> 0.5.*troubled.weight.*the data.*grpo.steps: 7 -> 5"):
        train(changed, resume=True)
    train(recipe, resume=True)
    assert tiny.weights("run") == before
    longer = train(recipe.replace({"grpo.steps": 10}), resume=True)
    assert [line["step"] for line in longer.metrics] == list(range(1, 11))
    assert longer.metrics[7]["learning_rate"] == pytest.approx(0.01 * 3 / 10) and tiny.weights("run") != before


def test_other_files_and_a_run_in_progress_are_left_alone(recipe):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    with pytest.raises(kit.KitError, match="other than a run"):
        train(recipe, "mine", resume=True)
    with RunFolder("run").locked(), pytest.raises(kit.KitError, match="Another process"):
        train(recipe, resume=True)


def exhausted(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("target", "fault", "message", "steps"), [
    ("kit.backends.learning.trl_loss.TrlLearner._loss", exhausted, "one completion at a time.*max_new_tokens", [2, 3]),
    ("kit.backends.sampling.in_process._DecoderOnly", exhausted, "while sampling.*max_new_tokens", [2, 4]),
    ("torch.save", disk_full, "disk .* is full", [2]),
])  # fmt: skip
def test_a_fault_stops_the_run_saved_and_it_resumes_exactly(recipe, monkeypatch, target, fault, message, steps):
    recipe = recipe.replace({"grpo.save_every": 2, "grpo.micro_batch": 1})
    unbroken = train(recipe, "unbroken")
    with monkeypatch.context() as patch:
        trouble[3] = lambda: patch.setattr(target, fault)
        with pytest.raises(kit.KitError, match=message):
            train(recipe)
    assert saved() == steps and kit.Run("run").status == "failed"
    trouble.clear()
    assert_same(train(recipe, resume=True), unbroken)


def test_running_out_while_loading_gives_the_plans_advice(recipe, trained, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(kit.KitError, match=r"while loading.*max_new_tokens"):
        patch.setattr("unsloth.FastLanguageModel.from_pretrained", exhausted)
        train(recipe)
    assert train(recipe.replace({"grpo.max_new_tokens": 4}), resume=True).status == "finished"


def test_a_reward_that_sometimes_fails_is_logged_and_one_that_keeps_failing_stops_the_run(recipe):
    def brittle(completion_ids, completion, trainer_state):
        return 1 / (trainer_state.global_step < 3 and completion_ids[0] % 5)

    with pytest.raises(kit.KitError, match=r"(?s)brittle failed on most.*ZeroDivisionError.*Step 5 is saved"):
        train(recipe.replace(rewards=[brittle]))
    abstained = [line["text"] for line in tiny.lines("run", "rollouts") if line["rewards"]["brittle"] is None]
    assert [event["text"] for event in RunFolder("run").events("reward_failure") if event["step"]] == abstained
    counts = [line["reward_failures"] for line in kit.Run("run").metrics]
    assert 0 < sum(counts[:3]) < 18 and counts[3:] == [12, 12]


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(recipe, trained, monkeypatch):
    weights = scripted.overflow_in_steps(range(1, 7), monkeypatch)
    with pytest.raises(kit.KitError, match="not finite 5 steps in a row"):
        train(recipe.replace({"grpo.steps": 9, "grpo.weight_decay": 0.1, "grpo.skip_zero_advantage": False}))
    assert weights[0] != weights[1] == weights[5] and saved() == [5]


def test_no_key_reaches_the_run_folder(cli, model, tmp_path, monkeypatch):
    secrets = ["an-environment-secret", "hf_" + "a" * 34]
    monkeypatch.setenv("SERVICE_API_KEY", secrets[0])
    code = f"""
import os
def leaky(completion_ids, completion):
    print({secrets!r}); os.write(2, os.environ["SERVICE_API_KEY"].encode())
    assert completion_ids[0] % 4, {secrets!r}
    return len(completion)
recipe = recipe.replace(rewards=[leaky])
"""
    assert cli("train", tiny.recipe_file(tmp_path, model, code=code), "--out", "run", "--no-check").code == 0
    written = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert b"[redacted]" in written and not any(secret.encode() in written for secret in secrets)


def test_a_newer_format_is_refused(cli, trained):
    shutil.copytree(trained.path, "run")
    Path("run/run.json").write_text(json.dumps({"format_version": 2}))
    for command in (["report", "run"], ["chat", "run"], ["train", trained.recipe.file, "--out", "run", "--resume"]):
        result = cli(*command)
        assert result.code == 2 and "Upgrade grpo-kit" in result.err
