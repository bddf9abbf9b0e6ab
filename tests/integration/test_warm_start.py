"""`warm_start="auto"`, on a scripted model that knows more labels the more steps it has had."""

import json
import re
from pathlib import Path

import pytest

import kit
from kit import rewards
from kit.commands import export, run_prompts
from kit.commands.train import warm_start
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from kit.sweeps import launcher, trial_worker
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow_but

LABELS = ["lost_card", "top_up", "refund"]
ROWS = [{"prompt": f"message {i}", "answer": LABELS[i % 3]} for i in range(150)]


@pytest.fixture
def labels(recipe):
    changes = {"data": kit.Data(ROWS, held_out=20), "rewards": [rewards.exact_match()], "warm_start": "auto"}
    return recipe.replace(changes | {"grpo.steps": 2, "grpo.max_new_tokens": 24, "grpo.max_prompt_tokens": 64})


@pytest.fixture
def pupil(monkeypatch):
    """From `knows(steps)`, the share of prompts that it gets right at times, to the script."""

    def install(knows, right=lambda member: member == 0):
        taken = {0.0: 0}
        step, sample = scripted.Learner.step, scripted.Sampler.sample

        def counted(learner, rate):
            step(learner, rate)
            learner.policy.weight = float(learner.steps_taken + (1000 if learner.reference else 0))

        def write(chat, request, member):
            number = int(re.search(r"message (\d+)", chat.decode(request.token_ids))[1])
            is_right = number % 10 < 10 * knows(taken["now"]) and right(member)
            return chat.encode_reply(LABELS[number % 3] if is_right else "no" + "o" * member)

        def watched(sampler, request):
            taken["now"] = sampler.policy.weight
            return sample(sampler, request)

        monkeypatch.setattr(scripted.Learner, "step", counted)
        monkeypatch.setattr(scripted.Learner, "resize_step", lambda *_: None)
        monkeypatch.setattr(scripted.Sampler, "sample", watched)
        return scripted.install(monkeypatch, write)

    return install


def train(recipe, out="run", **options):
    return RunFolder(kit.train(recipe, out, check=False, resume=Path(out).exists(), **options).path)


def taught(script, chat_steps):
    return [episode.text for step in script.backwards[:chat_steps] for episodes, _ in step for episode in episodes]


def test_a_cold_start_is_taught_until_few_groups_tie_and_the_verdict_names_the_stage(labels, pupil, capsys):
    script = pupil(lambda steps: 1 if steps >= 30 else 0.5 if steps >= 10 else 0)
    brevity = lambda completion: -len(completion) / 100  # noqa: E731
    run = train(labels.replace(rewards=[rewards.exact_match(), brevity]))
    auto = run.info().auto_warm_start
    assert [(probe.step, probe.groups) for probe in auto.probes] == [(0, 16), (15, 40), (35, 40)]
    assert auto.steps == 35
    assert "16 of 16 sampled groups tie at the bottom" in auto.decision
    assert auto.decision in capsys.readouterr().out
    assert set(taught(script, 35)) == set(LABELS)
    assert len(taught(script, 35)) == 35 * 16
    rows = [row for line in files.read_lines(run.examples_file) for row in line["rows"]]
    assert not {json.dumps(row["prompt"]) for row in rows} & {json.dumps(row["prompt"]) for row in run.held_out()}
    assert "the warm start made that gain" in str(kit.Run(run.path).evaluation)
    assert not run_prompts.gaps(run)
    assert auto.ending in run.report_file.read_text()


def test_when_grpo_undoes_the_warm_start_its_weights_can_be_used_as_the_verdict_says(labels, pupil, capsys):
    pupil(lambda steps: 1 if steps == 15 else 0)
    run = train(labels)
    for text in (" ".join(capsys.readouterr().out.split()), run.report_file.read_text()):
        assert "GRPO made the model worse" in text and "--checkpoint warm_start" in text and "mean rate" in text
    kept = kit.evaluate(run.path, checkpoint="warm_start", recipe=labels)
    assert kept.verdict == "better" and "GRPO made" not in str(kept)
    on_the_card = export._results(run, run.weights("warm_start"))
    assert on_the_card["verdict"] == "better"
    assert on_the_card["metrics"]["exact_match"].items() <= kept.record["metrics"]["exact_match"].items()
    assert export._results(run, run.weights()) == run.evaluation()
    with pytest.raises(kit.KitError, match=r"--from .*run`.*kit export"):
        train(labels.replace({"model.name": str(run.final_weights)}), "by_name")
    info = train(labels, "again", parent=run.path, checkpoint="warm_start").info()
    assert info.parent.step == 0 and not info.auto_warm_start.is_needed
    with pytest.raises(kit.KitError, match="no weights from a warm start"):
        RunFolder("again").weights("warm_start")


def test_a_model_that_is_sure_and_often_wrong_is_taught(labels, pupil):
    pupil(lambda steps: 1 if steps else 0.4, right=lambda member: True)
    auto = train(labels).info().auto_warm_start
    assert auto.probes[0].at_bottom < 13 and "and 0 vary" in auto.decision and auto.steps == 15


@pytest.mark.parametrize("right", [lambda member: member == 0, lambda member: True], ids=["varied", "at the top"])
def test_a_model_that_earns_the_reward_trains_as_with_no_warm_start(labels, pupil, right):
    script = pupil(lambda steps: 1, right)
    run = train(labels)
    assert "No warm start is needed: only 0 of 16" in run.info().auto_warm_start.decision
    assert not run.warm_start.exists()
    steps, script.backwards = script.backwards, []
    train(labels.replace(warm_start=None), "plain")
    assert steps == script.backwards


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        (
            {"data": kit.Data([{"prompt": row["prompt"]} for row in ROWS]), "rewards": [lambda completion: 0]},
            "no golds",
        ),
        ({"environment": scripted.OneMore}, "an environment"),
        ({"rewards": [lambda completion, answer: completion == answer.upper()]}, "do not earn the reward"),
        ({"grpo.max_new_tokens": 4}, "longer than grpo.max_new_tokens"),
        ({"data.good_reply": lambda row: 1 / 0}, "data.good_reply failed"),
    ],
)
def test_with_nothing_to_teach_it_says_why_and_trains(labels, pupil, changes, why):
    pupil(lambda steps: 0)
    run = train(labels.replace(changes))
    auto = run.info().auto_warm_start
    assert (auto.is_needed, auto.probes, run.last_step()) == (False, [], 2)
    assert why in auto.decision


@pytest.mark.parametrize("stop_after", slow_but([7, 15, 36], 15))
def test_it_resumes_exactly_and_decides_once(labels, pupil, stop_after):
    script = pupil(lambda steps: 1 if steps >= 30 else 0)
    unbroken = train(labels, "unbroken")
    before, sessions = len(script.backwards), script.sessions
    script.interrupts_at = before + stop_after
    with pytest.raises(Interrupted):
        train(labels)
    run = train(labels)
    assert script.backwards[before:] == script.backwards[:before]
    assert script.sessions == 2 * sessions
    assert run.info().auto_warm_start == unbroken.info().auto_warm_start
    assert tiny.lines(run.path, "rollouts") == tiny.lines(unbroken.path, "rollouts")


def test_a_fork_probes_the_weights_that_it_starts_from(labels, pupil):
    pupil(lambda steps: 1 if steps else 0)
    assert train(labels, "first").info().warm_start_steps == 15
    info = train(labels, parent="first").info()
    assert info.parent.had_warm_start
    assert not info.auto_warm_start.is_needed


def test_it_ends_at_its_cap_or_when_told_to(labels, pupil, monkeypatch):
    script = pupil(lambda steps: 0)
    monkeypatch.setattr(warm_start, "AUTO_WARM_START", kit.WarmStart(steps=4, batch_size=2))
    assert "4 is the most" in train(labels, "capped").info().auto_warm_start.ending
    script.backwards.clear()
    stage = warm_start.WarmStartStage
    told = lambda prepared, runner, *_: stage(prepared, runner, lambda: len(script.backwards) == 2)  # noqa: E731
    monkeypatch.setattr("kit.commands.train.pipeline.WarmStartStage", told)
    assert train(labels).info().warm_start_steps == 2


def test_a_plain_warm_start_teaches_a_column_of_labels(labels, pupil):
    script = pupil(lambda steps: 0)
    train(labels.replace(warm_start=kit.WarmStart(steps=2)))
    assert set(taught(script, 2)) == set(LABELS)


def test_a_generator_gives_grpo_the_rows_that_it_would_without_a_warm_start(labels, pupil):
    pupil(lambda steps: 1 if steps else 0)
    rows = lambda: ({"prompt": f"message {i}", "answer": LABELS[i % 3]} for i in range(10**9))  # noqa: E731
    recipe = labels.replace({"data": kit.Data(rows, held_out=2), "grpo.prompts_per_step": 16})
    runs = [train(recipe, "auto"), train(recipe.replace(warm_start=None), "plain")]
    assert runs[0].info().warm_start_steps == 15
    warmed, plain = ([line["prompt"] for line in tiny.lines(run.path, "rollouts")] for run in runs)
    assert warmed == plain


def test_the_commands_take_it_as_a_setting(cli, model, pupil, tmp_path):
    pupil(lambda steps: 1 if steps else 0)
    code = f"recipe = recipe.replace(data=kit.Data({ROWS}, held_out=20), rewards=[kit.rewards.exact_match()])"
    file = tiny.recipe_file(tmp_path, model, {"grpo.steps": 1, "grpo.max_new_tokens": 24}, f"import kit\n{code}")
    for command, *more in (["data"], ["plan", "--gpu", "t4"], ["check", "--no-model"], ["train", "--out", "run"]):
        assert cli(command, file, *more, "--set", "warm_start=auto").code == 0
    assert "already complete" in cli("train", file, "--out", "run", "--resume", "--set", "warm_start=auto").out
    assert "warm_start: 'auto' -> None" in cli("train", file, "--out", "run", "--resume").err
    assert cli("train", file, "--out", "fixed", "--set", "warm_start=auto", "--set", "warm_start.steps=1").code == 0
    assert RunFolder("fixed").info().warm_start_steps == 1
    for arguments in (["eval", "run"], ["compare", "run", "fixed"], ["report", "run"], ["runs", "."]):
        assert cli(*arguments).code == 0


def test_an_adapter_is_probed_as_it_is(labels, pupil):
    pupil(lambda steps: 1 if steps else 0)
    adapter = train(labels, "first").path / "adapter"
    (adapter / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    (adapter / "adapter_model.safetensors").touch()
    assert (
        "No warm start is needed"
        in train(labels.replace({"model.adapter": str(adapter)})).info().auto_warm_start.decision
    )


def test_a_sweep_tries_it_beside_none(labels, pupil, monkeypatch):
    pupil(lambda steps: 1 if steps else 0)

    def run(process, sent, changes, out, check, rung):
        return trial_worker.run_trial(sent, changes, out, False, rung)

    monkeypatch.setattr(launcher._Process, "run", run)
    runs = kit.sweep(labels, {"warm_start": ["auto", None]}, "sweep").runs
    assert sorted(RunFolder(run.path).info().warm_start_steps for run in runs) == [0, 15]


def test_a_gradient_that_is_not_finite_names_the_warm_starts_own_rate(labels, pupil):
    pupil(lambda steps: 0).overflows = range(2, 9)
    with pytest.raises(kit.KitError, match=r"not finite.*set warm_start\.learning_rate=\d"):
        train(labels)
