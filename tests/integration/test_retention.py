"""What a run says that it forgot, on a scripted model."""

from pathlib import Path

import pytest

import kit
from kit.core.protocols import Sample
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted, UsageError
from tests import scripted
from tests.support import tiny

OWN = [{"question": f"Private {i}?", "answer": f"word{i}x"} for i in range(40)]


@pytest.fixture
def script(monkeypatch):
    """The base model answers `OWN`, and the trained one says `script.trained`. `script.asked` has what each saw."""
    script, sample = scripted.install(monkeypatch), scripted.Sampler.sample
    script.asked, script.trained = [], lambda gold: "42"

    def answered(sampler, request):
        chat, is_trained = sampler.policy.chat, bool(sampler.policy.weight)
        if " + 1" in (text := chat.backend.decode(request.token_ids, skip_special_tokens=False)):
            return sample(sampler, request)
        script.asked.append((is_trained, text, request))
        gold = next((row["answer"] for row in OWN if row["question"] in text), "Hm")
        ids = chat.encode_reply(script.trained(gold) if is_trained else gold)[: request.max_tokens]
        return Sample(ids, [-1.0] * len(ids), ids[-1] == 2)

    monkeypatch.setattr(scripted.Sampler, "sample", answered)
    return script


def train(recipe, out="run", resume=False, **changes):
    return kit.train(recipe.replace({"eval.retain": OWN} | changes), out, resume=resume, check=False)


def test_general_prompts_have_nothing_of_the_task_and_leave_training_alone(recipe, script):
    task = {"data.system": "TASK", "data.template": "TASK {prompt}", "data.example": ("TASK", "2"), "grpo.stop": ["H"]}
    recipe = recipe.replace(task | {"grpo.max_prompt_tokens": 128})
    on, off = (train(recipe, str(retain), **{"eval.retain": retain}) for retain in (True, False))
    assert tiny.weights(on) == tiny.weights(off) and tiny.lines(on, "rollouts") == tiny.lines(off, "rollouts")
    assert [is_trained for is_trained, _, _ in script.asked] == [False] * 64 + [True] * 64
    assert not any("TASK" in text or request.params.stop for _, text, request in script.asked)
    assert on.evaluation.record["retention"]["n"] == 64 and "retention" not in off.evaluation.record


def test_a_loss_is_told_everywhere_and_own_rows_stay_out_of_the_card(model, script, capsys):
    file = tiny.recipe_file(".", model, {"eval.retain": tiny.data_file(OWN)})
    run = kit.train(file, "run", check=False)
    record, page = run.evaluation.record["retention"], Path("run/report.html").read_text()
    assert (record["verdict"], record["before"], record["after"]) == ("forgot", 1, 0)
    assert "grpo.learning_rate=1.0e-03, a tenth of this run's, and a data.system" in record["remedy"]
    for shown in (capsys.readouterr().out, page):
        assert "Retention: forgot" in shown and "Private 0?" in shown
    published = " ".join(run.evaluation._sentences()) + str(RunFolder("run").info().recipe.settings())
    assert "Retention: forgot" in published and "Private" not in published and "word0x" not in published
    Path("rows.jsonl").unlink()
    assert kit.evaluate("run").record["retention"] == record
    assert "retention" not in kit.evaluate("run", changes={"eval.retain": False}).record


def test_after_a_warm_start_the_remedy_is_its_rate(recipe, script):
    changes = {"warm_start.steps": 1, "warm_start.working": "answer", "warm_start.learning_rate": 0.02}
    remedy = train(recipe, **changes, **{"data.system": "Add."}).evaluation.record["retention"]["remedy"]
    assert "warm_start.learning_rate=2.0e-03" in remedy and "data.system" not in remedy


def test_a_resume_keeps_the_replies_from_before_and_a_fork_starts_from_its_parent(recipe, script):
    script.interrupts_at = 2
    with pytest.raises(Interrupted):
        train(recipe)
    assert train(recipe, resume=True).evaluation.record["retention"]["verdict"] == "forgot"
    assert [is_trained for is_trained, _, _ in script.asked] == [False] * 40 + [True] * 40
    child = kit.train(recipe.replace({"eval.retain": OWN}), "child", parent="run", check=False)
    assert child.evaluation.record["retention"]["verdict"] == "kept"


def test_a_run_that_began_without_it_resumes_with_it_and_needs_no_held_out_prompts(recipe, script, capsys):
    recipe = recipe.replace({"data.held_out": 0})
    train(recipe, **{"eval.retain": False})
    run = train(recipe, resume=True, **{"grpo.steps": 4})
    assert run.evaluation is None and RunFolder("run").retention()["before"] == 1
    assert "Retention: forgot" in capsys.readouterr().out and "Retention: forgot" in run.report().read_text()


def test_a_reply_that_grew_longer_gets_more_tokens(recipe, script, monkeypatch):
    rows = [{"prompt": [{"role": "user", "content": row["question"]}], "pattern": row["answer"]} for row in OWN]
    monkeypatch.setattr("kit.commands.preflight.retain_rows", lambda *_: (rows, []))
    script.trained = lambda gold: f"Let me think it over first. {gold}"
    assert train(recipe).evaluation.record["retention"]["verdict"] == "kept"
    assert max(len(request.token_ids) + request.max_tokens for _, _, request in script.asked) == recipe.grpo.context


def test_a_failure_or_a_short_context_costs_the_run_nothing(recipe, script):
    script.trained = lambda gold: 1 / 0
    run = train(recipe)
    assert run.status == "finished" and "Forgetting was not measured: it failed" in str(run.evaluation)
    assert "division by zero" in RunFolder("run").events("warning")[-1]["message"]
    short = train(recipe, "short", **{"eval.retain": True, "grpo.max_prompt_tokens": 32, "grpo.max_new_tokens": 4})
    assert "do not fit in this run's context of 36 tokens" in short.evaluation.record["retention"]["problem"]


@pytest.mark.parametrize("retain", ["missing.csv", [{"a": 1, "b": 2}], ["so " * 200], 3, None])
def test_rows_that_cannot_be_read_stop_the_run_before_it_begins(recipe, script, retain):
    with pytest.raises(UsageError, match=r"eval\.retain"):
        train(recipe, **{"eval.retain": retain})
    assert not Path("run").exists()
