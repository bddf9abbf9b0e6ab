"""Runs that earlier releases wrote still open, evaluate, chat, export and resume."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kit
from kit.commands.run import recorded_recipe
from kit.commands.train.run_setup import _defaults_kept
from kit.runs.folder import RunFolder
from kit.runs.migrate import recipe_in, redaction_warning, with_its_context
from kit.runs.snapshot import differences, snapshot
from tests import scripted
from tests.support import counting, tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
ADAPTER = "adapter_model.safetensors"
ROWS = [{"prompt": f"<{i}>", "answer": str(i)} for i in range(60)]


@pytest.fixture
def hub_model():
    """The fixtures name a hub model, so that they hold no path to one."""
    cached = Path(os.environ["HF_HOME"], "hub/models--fixtures--tiny-llama")
    shutil.copytree(FIXTURES / "run-format-1-stopped/model", cached / "snapshots" / ("0" * 40), dirs_exist_ok=True)
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs/main").write_text("0" * 40)
    yield
    shutil.rmtree(cached)


def copy(name):
    return RunFolder(shutil.copytree(FIXTURES / name, "run"))


def rewrite(edit):
    info = json.loads(Path("run/run.json").read_text())
    edit(info)
    Path("run/run.json").write_text(json.dumps(info))


def as_first_release(info):
    del info["data"]["same_game"], info["template_time"]


def replace_in(name, old, new):
    Path("run", name).write_text(Path("run", name).read_text().replace(old, new))


def test_a_finished_run_opens_whole(cli):
    run = kit.Run(copy("run-format-1").path)
    assert run.status == "finished" and [line["step"] for line in run.metrics] == [1, 2, 3]
    assert run.evaluation.record["n"] == 8 and "correctness" in str(run) and "+" in str(run.replies())
    assert "All 24 rollouts" in run.report().read_text()
    assert json.loads(cli("compare", "run", "run", "--json").out)["runs"][1]["against_first"]["gain"] == 0
    assert [row["rewards"] for row in kit.score("run/recipe.py", run).rows] == [
        line["rewards"] for line in tiny.lines(run, "rollouts")
    ]
    with pytest.raises(kit.KitError, match="no final weights"):
        kit.chat(run, "1 + 1 =")


def test_a_run_of_episodes_opens_whole():
    run = kit.Run(copy("run-format-1-episodes").path)
    assert run.status == "finished" and [line["turns"] for line in run.metrics] == [2] * 4
    assert run.evaluation.record["metrics"]["Echo"]["warm_start"] == pytest.approx(5 / 24)
    assert "Again." in str(run.replies()) and "All 12 rollouts" in run.report().read_text()


@pytest.mark.parametrize("name", ["run-format-1", "run-format-1-stopped/run", "run-format-1-episodes"])
def test_the_record_and_the_recipe_file_still_mean_the_same(name):
    folder = RunFolder.open(FIXTURES / name)
    recipe = recipe_in(folder.recipe_file, folder.path)
    recipe = recipe.replace(_defaults_kept(recipe, folder.info().recipe))
    if recipe.grpo.prompts_per_step == "auto":  # the default of its day, which a resume takes from the record
        recipe = recipe.replace({"grpo.prompts_per_step": 2})
    assert recorded_recipe(folder, trust_remote_code=False).grpo == recipe.grpo
    changes = differences(folder.info().recipe.settings(), snapshot(recipe).settings())
    assert not [line for line in changes if "checksum" not in line]


def test_a_recipe_file_opens_with_the_modules_and_fields_of_its_day():
    Path("recipe.py").write_text("""
import kit
from kit.rewards.fences import fenced, final_part
row = dict({"prompt": final_part("q")}, edition=1)
data = kit.Data([row], edition=1).replace(edition=2)
recipe = kit.Recipe(model=kit.Model("m"), data=data, rewards=[len]).replace({"data.edition": 1, **{"grpo.steps": 7}})
""")
    recipe = recipe_in(Path("recipe.py").resolve(), Path.cwd())
    assert (recipe.data.source, recipe.grpo.steps) == ([{"prompt": "q", "edition": 1}], 7)


def test_a_run_that_began_at_the_old_default_rate_keeps_it(recipe, monkeypatch):
    counting.install(monkeypatch)
    kit.train(recipe.replace({"grpo.learning_rate": 5e-6, "grpo.lr_scheduler_type": "constant"}), "run", check=False)
    longer = recipe.replace({"grpo.learning_rate": "auto", "grpo.lr_scheduler_type": "constant", "grpo.steps": 4})
    with pytest.raises(kit.KitError, match="learning_rate: 5e-06 -> 'auto'"):
        kit.train(longer, "run", check=False, resume=True)
    rewrite(lambda info: info["data"].pop("same_game"))
    last = kit.train(longer, "run", check=False, resume=True).metrics[-1]
    assert (last["step"], last["learning_rate"], last["step_kl"]) == (4, 5e-6, None)


def test_a_runs_own_recipe_file_resumes_it_though_another_with_an_edition_is_refused(model, monkeypatch, cli):
    counting.install(monkeypatch)
    kit.train(tiny.recipe_file(".", model), "run", check=False)
    old = Path("run/recipe.py").read_text() + "\nrecipe = recipe.replace({'data.edition': 2})"
    for file in ("run/recipe.py", "recipe.py"):
        Path(file).write_text(old)
    flags = ["--out", "run", "--resume", "--no-check", "--set", "grpo.steps=4"]
    assert "no field 'edition'" in cli("train", "recipe.py", *flags).err
    assert cli("train", "run/recipe.py", *flags).code == 0 and len(tiny.lines("run", "metrics")) == 4


@pytest.mark.parametrize(("more", "warns"), [({}, True), ({"picked_on": "half"}, False)])
def test_a_recorded_verdict_on_the_prompts_that_picked_its_weights_is_marked(more, warns):
    run, picked = copy("run-format-1"), {"step": 2, "last_step": 3, "steps": 3, "evaluations": 3, "stalled": False}
    run.eval_file.write_text(json.dumps(run.evaluation() | {"picked": picked} | more))
    assert ("optimistic" in str(kit.Run("run").evaluation)) == warns


@pytest.mark.parametrize(("targets", "kept"), [(["q_proj", "fc1", "typo"], ["q_proj"]), (["fc1"], None)])
def test_lora_targets_that_adapted_nothing_in_the_language_model_are_dropped(targets, kept):
    run = copy("run-format-1")
    rewrite(lambda info: info["recipe"]["model"]["lora"].update(targets=targets))
    Path("run/adapter").mkdir()
    names = ["model.layers.0.q_proj.lora_A.weight", "model.vision_tower.fc1.lora_A.weight"]
    save_file({name: np.zeros(1) for name in names}, "run/adapter/adapter_model.safetensors")
    assert run.info().recipe.model.lora.targets == kept


@pytest.mark.parametrize(("name", "warns"), [("run-format-1", True), ("run-format-1-episodes", False)])
def test_only_the_first_release_is_taken_to_have_redacted_a_prompt(name, warns):
    run = copy(name)
    assert not redaction_warning(run.info())
    rewrite(lambda info: info.update(system_prompt="Write [redacted] for names."))
    assert bool(redaction_warning(run.info())) == warns


@pytest.mark.parametrize("lose", [
    lambda: Path("run/warm_start/examples.jsonl").unlink(),
    lambda: Path("run/rollouts.jsonl").unlink(),
    lambda: replace_in("rollouts.jsonl", "<", "[redacted]"),
])  # fmt: skip
def test_a_run_that_cannot_tell_what_it_trained_on_is_better_only_on_its_held_out_prompts(recipe, monkeypatch, lose):
    counting.install(monkeypatch)
    changes = {"rewards": [counting.steps_taken], "data.source": ROWS, "data.held_out": 20}
    recipe = recipe.replace(changes | {"warm_start": kit.WarmStart(working="answer", steps=1)})
    run = kit.train(recipe, "run", check=False)
    rewrite(as_first_release)
    assert kit.evaluate(run, data=ROWS).verdict == "better"
    lose()
    other = kit.evaluate(run, data=ROWS)
    assert (kit.evaluate(run).verdict, other.verdict) == ("better", "no verdict")
    for evaluation in (other, kit.train(recipe, "next", check=False, parent=run).evaluation):
        assert "may have trained on any prompt" in " ".join(str(evaluation).split())


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("split_otherwise", [
    lambda: replace_in("held_out.jsonl", '>"', '>?"'),
    lambda: rewrite(lambda info: info["data"].update(train=info["data"]["train"] + 1)),  # a held-out row's twin
])  # fmt: skip
def test_a_run_that_was_split_otherwise_goes_on_by_the_printed_command(
    model, monkeypatch, cli, split_otherwise, is_stopped
):
    script = counting.install(monkeypatch)
    changes = {"data.source": tiny.data_file(ROWS), "warm_start.steps": 1, "warm_start.working": "answer"}
    file = tiny.recipe_file(
        ".", model, changes, "recipe = recipe.replace(rewards=[lambda completion: int(completion)])"
    )
    with monkeypatch.context() as patch:
        if is_stopped:
            patch.setattr(scripted.Learner, "report", lambda *_: stop_after(script, 3))
        assert bool(cli("train", file, "--out", "run", "--no-check").code) == is_stopped
    split_otherwise()
    weights = RunFolder("run").weights("last" if is_stopped else None)
    refused = cli("train", file, "--out", "run", "--resume", "--no-check")
    command = shlex.split(refused.err.partition("from its weights: ")[2])
    assert refused.code and "held out" in refused.err and ("--checkpoint" in command) == is_stopped
    assert cli(*command[command.index("train") :]).code == 0
    start = load_file(weights / "weight.safetensors")["weight"].item()
    assert counting.before_and_after(kit.Run(next(Path("runs").iterdir())).evaluation) == (start, start + 3)


def stop_after(script, steps):
    if len(script.backwards) == steps:
        signal.raise_signal(signal.SIGINT)


def weights_in(folder):
    return np.concatenate([values.ravel() for _, values in sorted(load_file(f"{folder}/{ADAPTER}").items())])


@pytest.mark.torch
def test_a_run_that_stopped_in_the_middle_of_a_round_trains_on_that_round_and_finishes(cli, hub_model, monkeypatch):
    from kit.backends.learning.learner import TrainerLearner

    fixture, backward, trained = FIXTURES / "run-format-1-stopped", TrainerLearner.backward, {}

    def recorded(learner, episodes, share):
        seen = [(each.completion_ids, each.old_log_probs, each.reference_log_probs) for each in episodes]
        trained.setdefault(learner.steps_taken + 1, []).extend(seen)
        return backward(learner, episodes, share)

    monkeypatch.setattr(TrainerLearner, "backward", recorded)
    copy("run-format-1-stopped/run")
    result = cli("train", fixture / "run/recipe.py", "--out", "run", "--resume", "--no-check")
    assert result.code == 0 and "Resuming from step 5" in result.out
    metrics = tiny.lines("run", "metrics")
    assert [line["step"] for line in metrics] == list(range(1, 13)) and kit.Run("run").evaluation.record["n"] == 3
    assert metrics[:5] == tiny.lines(fixture / "run", "metrics")

    batches = json.loads((fixture / "run/checkpoints/step-5/progress.json").read_text())["feed"]["round"]
    saved = [sorted((r["ids"], r["old"], r["reference"]) for group in b for r in group["rollouts"]) for b in batches]
    assert [sorted(trained[step]) for step in (6, 7, 8)] == [saved[1], saved[0], saved[1]]
    found, unbroken = (
        [(line["step"], line["text"], line["advantage"]) for line in tiny.lines(run, "rollouts") if line["step"] <= 8]
        for run in ("run", fixture / "unbroken")
    )
    assert found == unbroken


@pytest.mark.torch
def test_a_run_of_episodes_evaluates_chats_exports_and_resumes(hub_model):
    fixture, run = FIXTURES / "run-format-1-episodes", copy("run-format-1-episodes")
    then, now = run.evaluation()["metrics"]["Echo"], kit.evaluate("run").record
    assert all(now["metrics"]["Echo"][stage] == then[stage] for stage in ("before", "warm_start", "after"))
    assert now["same_game"]
    reply = run.replies("after")[0]
    assert kit.chat("run", reply["observation"]).text == reply["messages"][0]["content"]
    assert (kit.export("run", "merged", format="merged") / "model.safetensors").exists()

    for name in ("adapter", "checkpoints/step-4"):  # as if it was killed in its last step, whose round is saved
        shutil.rmtree(Path("run", name))
    rewrite(lambda info: info.update(status="running"))
    recipe = recipe_in(run.recipe_file, run.path)
    kit.train(recipe, "run", resume=True, check=False)
    assert weights_in("run/adapter") == pytest.approx(weights_in(fixture / "adapter"), abs=1e-4)
    assert weights_in("run/adapter") != pytest.approx(weights_in(fixture / "checkpoints/step-3"), abs=1e-4)

    longer = kit.train(recipe.replace({"grpo.steps": 6}), "run", resume=True, check=False)
    assert len(longer.metrics) == 6 and longer.evaluation.record["same_game"]
    assert [row["seed"] for row in run.held_out()] == [0, 1, 2]


def test_a_first_releases_prompts_stay_without_their_context(recipe):
    recipe = recipe.replace(data=kit.Data([{"context": "Mo rang.", "question": "Who?", "answer": "Mo"}], held_out=0))
    old = with_its_context(recipe, RunFolder(FIXTURES / "run-format-1").info())
    assert ["Mo rang." in kit.preview(each).rows[0]["rendered"] for each in (recipe, old)] == [True, False]
