"""Distillation on TRL's loss, against the formulas."""

import shutil

import pytest

import kit
from kit import Teacher
from kit.backends.policy import Policy
from kit.support.errors import UsageError
from tests import formulas, scripted
from tests.cpu_path.test_gradient import CLOSE, train
from tests.support import teachers, tiny
from tests.support.marks import slow

SHORT = {"grpo.steps": 2, "grpo.micro_batch": 5, "grpo.learning_rate": 0.05}
TWO_TURNS = {name: value for name, value in scripted.IN_TWO_TURNS.items() if name != "rewards"}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return teachers.other_model(tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize(("top_k", "changes"), [
    (0, TWO_TURNS | {"grpo.num_iterations": 2, "grpo.temperature": 0.8, "grpo.beta": 0.1}),
    (3, TWO_TURNS | {"grpo.loss_type": "grpo", "grpo.temperature": 0.8}),
    *slow((0, {"grpo.loss_type": "gspo", "grpo.num_iterations": 2}), (3, {"grpo.loss_type": "dr_grpo"})),
    *slow((0, {"model.lora": None}), (3, {"grpo.learning_rate": "auto"})),
])  # fmt: skip
def test_another_model_beside_the_rewards(recipe, other, top_k, changes):
    run, recipe = train(recipe, SHORT | teachers.changes(Teacher(other, weight=0.5, top_k=top_k)) | changes)
    assert formulas.replay(run, recipe, teacher=(other, None))[0] < 10 * CLOSE
    assert formulas.replay(run, recipe)[0] > 0.1
    assert all(line["trained"] == line["distilled"] == 1 and line["teacher_kl"] > 0 for line in run.metrics)


@pytest.mark.parametrize(("top_k", "weight", "rule"), [(0, 1, None), (3, 1, None), *slow((0, 0, "alone"))])
def test_a_hint_grades_the_failures_or_alone_everything(recipe, model, top_k, weight, rule):
    run, recipe = train(recipe, SHORT | teachers.changes(Teacher(hint="note", top_k=top_k), weight))
    assert formulas.replay(run, recipe, teacher=(model, None), rule=rule)[0] < CLOSE
    assert all((line["distilled"] < 1) == bool(weight) for line in run.metrics)


@pytest.mark.parametrize("lora", [
    {"r": 8, "lora_alpha": 4, "target_modules": ["q_proj", "down_proj"]},
    *slow({"r": 2, "target_modules": "all-linear"}),
])  # fmt: skip
def test_an_adapter_of_any_rank_shares_the_students_weights(recipe, model, lora, monkeypatch):
    adapter, loaded, build = teachers.adapter("teacher", model, **lora), [], Policy.__init__
    monkeypatch.setattr(Policy, "__init__", lambda *arguments: loaded.append(build(*arguments)))
    run, recipe = train(recipe, SHORT | teachers.changes(Teacher(adapter), 0) | {"grpo.group_size": 1})
    assert formulas.replay(run, recipe, teacher=(model, adapter), rule="alone")[0] < CLOSE and len(loaded) == 1


def test_a_finished_run_is_measured_followed_and_then_not_needed(recipe, trained):
    shutil.copytree(trained.path, "teacher")
    changes = {"teacher": Teacher("teacher", top_k=8), "rewards.low_tokens": 0, "data.system": "Be brief."}
    recipe = recipe.replace(changes | {"grpo.steps": 5, "grpo.learning_rate": "auto"})
    found = kit.check(recipe).as_json()["sampled"]["teacher"]
    assert found["verdict"] == "better" and found["kl"] > 0.01 and found["measure"] == "low_tokens"
    run = kit.train(recipe, "run")
    assert run.metrics[-1]["teacher_kl"] < run.metrics[0]["teacher_kl"]
    assert run.evaluation.record["headline"] == "low_tokens" and "KL to the teacher" in str(run.plot().axes)

    shutil.copyfile("run/adapter/adapter_model.safetensors", "teacher/adapter/adapter_model.safetensors")
    with pytest.raises(UsageError, match=r"teacher\.model: its weights have changed"):
        kit.train(recipe.replace({"grpo.steps": 6}), "run", resume=True)
    shutil.rmtree("teacher")
    again, first = kit.evaluate(run).record, run.evaluation.record
    assert (again["headline"], again["metrics"]) == ("low_tokens", first["metrics"]) and kit.chat(run, "1 + 1")


def test_a_fully_tuned_run_teaches_and_may_move(recipe):
    tuned, _ = train(recipe, SHORT | {"model.lora": None}, "tuned")
    run, recipe = train(recipe, SHORT | teachers.changes(Teacher(tuned, top_k=2), 0))
    tiny.tokenizer(shutil.copytree("tuned/model", "plain"))
    assert formulas.replay(run, recipe, teacher=("plain", None), rule="alone")[0] < 10 * CLOSE
    shutil.move("tuned", "moved")
    assert len(kit.train(recipe.replace({"teacher.model": "moved", "grpo.steps": 3}), "run", resume=True).metrics) == 3


def test_the_students_own_weights_have_nothing_to_teach(recipe, model):
    recipe = recipe.replace(teacher=Teacher(model))
    assert "it writes as the student already does" in str([*map(str, kit.check(recipe, groups=2).findings)])


@pytest.mark.slow
def test_an_encoder_decoder_model_reads_a_hint(t5):
    changes = teachers.changes(Teacher(hint="note", top_k=2), 0) | {"model.lora": None}
    run, recipe = train(tiny.recipe(t5), SHORT | changes)
    assert formulas.replay(run, recipe, teacher=(t5, None), rule="alone")[0] < 10 * CLOSE
