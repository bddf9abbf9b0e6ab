"""Distillation on Unsloth's loader and both GPU losses, against the formulas."""

from dataclasses import replace
from pathlib import Path

import pytest

import kit
from kit import Teacher
from kit.commands.loaded_model import load_model
from kit.commands.loaded_teacher import LoadedTeacher
from kit.commands.preflight import prepare
from kit.planning import planner
from kit.rewards.scoring import mean
from tests.gpu_path.test_updates import train
from tests.support import teachers
from tests.support.marks import slow
from tests.support.workers import ModuleWorker

SHORT = {"grpo.micro_batch": 5, "grpo.learning_rate": 0.05}
pytestmark = pytest.mark.only_on("t4")


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model):
    """Made where Unsloth has not rewritten the model's classes."""
    folder, worker = tmp_path_factory.mktemp("teachers"), ModuleWorker("tests.support.teachers")
    try:
        lora = {"r": 32, "lora_alpha": 16, "target_modules": ["q_proj", "down_proj"]}
        return worker.call("other_model", folder / "other"), worker.call("adapter", folder / "adapter", model, **lora)
    finally:
        worker.close()


@pytest.fixture
def parked(monkeypatch):
    placed = planner.with_teacher

    def parking(*arguments):
        teacher, budget = placed(*arguments)
        return replace(teacher, is_parked=bool(teacher.model)), budget

    monkeypatch.setattr(planner, "with_teacher", parking)


@pytest.mark.parametrize(
    ("top_k", "changes"), [(3, {"grpo.temperature": 0.8}), *slow((0, {"model.sampler": "transformers"}))]
)
def test_another_model_waits_in_ram_beside_vllm(recipe, replay, folders, parked, top_k, changes):
    run, recipe = train(recipe, SHORT | changes | teachers.changes(Teacher(folders[0], top_k=top_k)))
    assert replay(run, recipe, teacher=(folders[0], None))[0] < 0.02 and replay(run, recipe)[0] > 0.1


def test_a_hint_on_unsloths_own_loss(recipe, replay, model):
    changes = {"model.sampler": "transformers"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kit.backends.learning.shared_prompts.can_share_prompts", lambda *_: False)
        run, recipe = train(recipe, SHORT | changes | teachers.changes(Teacher(hint="note", weight=4)))
    assert replay(run, recipe, teacher=(model, None))[0] < 0.02 and replay(run, recipe)[0] > 0.1


@pytest.mark.slow
def test_an_adapter_of_a_higher_rank_than_vllms_shares_the_weights(recipe, replay, folders, model, policies):
    run, recipe = train(recipe, SHORT | teachers.changes(Teacher(folders[1]), 0) | {"grpo.group_size": 1})
    assert replay(run, recipe, teacher=(model, folders[1]), rule="alone")[0] < 0.02 and len(policies) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["other", "adapter", "hint"])
def test_the_teacher_that_is_measured_writes_as_plain_transformers_does(recipe, folders, model, plain, parked, kind):
    teacher = {"other": Teacher(folders[0]), "adapter": Teacher(folders[1]), "hint": Teacher(hint="note")}[kind]
    base, adapter = {"other": (folders[0], None), "adapter": (model, folders[1]), "hint": (model, None)}[kind]
    # The longest prompts only just fit, so a hint needs the room that the plan adds.
    prepared = prepare(planner.plan_to_run(recipe.replace(teachers.changes(teacher) | {"grpo.max_prompt_tokens": 35})))
    student, rows = (
        load_model(prepared.plan, prepared.chat),
        [row for row in prepared.prompts.first(26) if not row["tied"]][:4],
    )
    gap = LoadedTeacher(student, prepared.recipe.teacher, student.policy.initial).gap(rows)

    def score(base, adapter, is_hinted):
        theirs = recipe.replace({"model.name": base, "model.lora": None}, rewards=[kit.rewards.aha()])
        texts = [row["prompt"][0]["content"] + f"\n\n{row['note']}" * is_hinted for row in rows]
        ids = [plain.call("greedy", theirs, adapter and Path(adapter), [{"role": "user", "content": t}]) for t in texts]
        return mean(teachers.low_tokens(ids, None, [row["tied"] for row in rows], None, lambda *_: None))

    assert gap.teacher == pytest.approx(score(base, adapter, kind == "hint")) != gap.student
    assert gap.student == pytest.approx(score(model, None, False))


@pytest.mark.slow
def test_a_teacher_in_4_bits(recipe, folders, policies, parked):
    run, _ = train(recipe, SHORT | teachers.changes(Teacher(folders[0], bits=4)))
    exact, _ = train(recipe, SHORT | teachers.changes(Teacher(folders[0], bits=16)), "exact")
    assert any(type(layer).__name__ == "Linear4bit" for layer in policies[0].model.modules())
    assert run.metrics[0]["teacher_kl"] == pytest.approx(exact.metrics[0]["teacher_kl"], rel=0.2)
