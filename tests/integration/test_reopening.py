"""What a run folder holds and what resuming compares, on the scripted backend."""

import errno
import os
import shutil
import signal
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import kit
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow_but

pytestmark = pytest.mark.usefixtures("no_charts", "script")


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


def train(recipe, changes=None, out="run"):
    return kit.train(recipe.replace(changes), out, resume=True, check=False)


def test_a_template_that_prints_the_date_keeps_the_runs_first_day(recipe, script, monkeypatch):
    class Tomorrow(datetime):
        now = classmethod(lambda cls, zone=None: datetime.now(zone) + timedelta(days=1))

    Path("dated.jinja").write_text("{{ strftime_now('%d %b') }}" + tiny.CHATML)
    recipe = recipe.replace({"model.chat_template": Path("dated.jinja")})
    run = train(recipe)
    monkeypatch.setattr("kit.commands.preflight.datetime", Tomorrow)
    train(recipe, {"grpo.steps": 4})
    Path("dated.jinja").unlink()
    kit.evaluate(run, data=[{"prompt": "new", "tied": False}])
    assert len({tuple(request.token_ids[:6]) for call in script.requests for request in call}) == 1


@pytest.mark.parametrize("has_checkpoints", slow_but([True, False], True))
@pytest.mark.parametrize("damage", [
    lambda file: file.write_bytes(file.read_bytes()[:-40]),
    lambda file: file.write_text("{}\n" * 4),
    lambda file: file.write_text("".join(reversed(file.read_text().splitlines(keepends=True)))),
    Path.unlink,
])  # fmt: skip
def test_damaged_replies_are_made_again(recipe, damage, has_checkpoints):
    run = train(recipe)
    record, metrics = run.evaluation.record, run.metrics
    damage(Path("run/replies/before.jsonl"))
    if not has_checkpoints:
        shutil.rmtree("run/checkpoints")
    run = train(recipe)
    assert (run.evaluation.record, run.metrics, len(tiny.lines(run, "replies/before"))) == (record, metrics, 4)


@pytest.mark.parametrize("name", ["held_out.jsonl", "eval.json"])
def test_other_damaged_results_are_named_and_made_again(recipe, name):
    run = train(recipe)
    whole = Path("run", name).read_bytes()
    Path("run", name).write_bytes(whole[:200])
    with pytest.raises(kit.KitError, match=rf"{name} is damaged.*--resume"):
        kit.evaluate(run) and run.evaluation
    assert train(recipe).status == "finished" and Path("run", name).read_bytes() == whole


def test_missing_weights_are_made_again_from_the_checkpoint(recipe):
    weights = tiny.weights(train(recipe))
    Path("run/adapter/weight.safetensors").write_bytes(weights[:-1])
    with pytest.raises(kit.KitError, match="damaged"):
        kit.export("run", "out")
    assert tiny.weights(train(recipe)) == weights
    shutil.rmtree("run/adapter")
    assert tiny.weights(train(recipe)) == weights
    for folder in ("adapter", "checkpoints"):
        shutil.rmtree(Path("run", folder))
    with pytest.raises(kit.KitError, match="lost its weights"):
        train(recipe)


@pytest.mark.parametrize("number", slow_but([errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], errno.ENOSYS))
def test_a_filesystem_without_locks_or_syncing_trains_and_resumes(recipe, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    def stops(completion, trainer_state):
        if trainer_state.global_step == 1 and not Path("run/checkpoints").exists() and not asked:
            asked.append(signal.raise_signal(signal.SIGINT))
        return len(completion)

    asked = []
    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr("os.fsync", refuse)
    with pytest.raises(Interrupted):
        train(recipe, {"rewards": [stops]})
    assert train(recipe, {"rewards": [stops]}).status == "finished"


def test_data_that_looks_like_a_key_is_never_altered(model, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("EOS_TOKEN", "<|im_end|>")
    monkeypatch.setenv("SORT_KEY", "advantage")
    scripted.install(monkeypatch, lambda chat, request, copy: chat.encode_reply("postgres"))
    rows = [{"prompt": f"Whose is db://me:pw{i}@host?", "answer": "postgres"} for i in range(8)]
    changes = {"data.source": tiny.data_file(rows), "data.system": "Use postgres.", "grpo.max_new_tokens": 12}
    code = "recipe = recipe.replace(rewards=[lambda completion, answer: completion == answer == 'postgres'])"
    run = kit.train(tiny.recipe_file(".", model, changes | {"grpo.max_prompt_tokens": 200}, code), "run", check=False)
    assert [path.name for path in Path("run").rglob("*.*") if b"[redacted]" in path.read_bytes()] == ["recipe.py"]
    assert kit.evaluate("run").record["metrics"]["lambda"]["after"] == 1
    assert kit.evaluate(run, data=rows).record["dropped"] == {"prompt was trained on": 4}
    Path("tiny_task.py").unlink()
    assert "[redacted]" in str(kit.evaluate("run"))
