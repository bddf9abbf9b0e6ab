"""`grpo.prompts_per_step="auto"`: what the plan settles on, and that runs keep it."""

import pytest

import kit
from kit.planning import planner
from kit.planning.duration import step_seconds
from kit.runs.folder import RunFolder
from kit.runs.sweep_folder import SweepFolder
from kit.support.gpu import GPUS
from kit.sweeps import trial_checks
from kit.sweeps.grid import settings_of
from tests import scripted

pytestmark = pytest.mark.usefixtures("no_charts")
AUTO = {"grpo.prompts_per_step": "auto"}


def small_model(**grpo):
    model = kit.Model("Qwen/Qwen2.5-1.5B-Instruct")
    return kit.load_recipe("qwen-gsm8k").replace(model=model, grpo=kit.GRPO(**{"group_size": 4} | grpo))


def test_the_step_grows_until_the_update_costs_as_much_as_sampling():
    recipe = kit.load_recipe("qwen-gsm8k", AUTO)
    plan = kit.plan(recipe, gpu="4090")
    prompts = plan.as_json()["prompts_per_step"]
    given, larger = (kit.plan(recipe.replace({"grpo.prompts_per_step": n}), gpu="4090") for n in (prompts, prompts + 1))
    assert prompts > 2 and f"Settled: grpo.prompts_per_step={prompts}, since with more, the update" in str(plan)
    assert plan.as_json() == given.as_json() and "grpo.prompts_per_step" not in str(given)
    for each, is_cheap in ((plan, True), (larger, False)):
        sampling, update = step_seconds(each.recipe, each.budget, each._timing(True), 1)
        assert (update <= sampling) == is_cheap


@pytest.mark.parametrize(("grpo", "gpu", "gpus", "rows", "prompts", "why"), [
    ({}, None, 1, 1000, 2, "CPU"),
    ({}, None, 3, 1000, 3, "CPU"),
    ({}, "4090", 1, 24, 3, "data is small"),
    ({}, "4090", 1, 1, 1, "data is small"),
    ({}, "4090", 4, 10, 4, "data is small"),
    ({"epochs": 1}, "4090", 1, 300, 3, "epochs"),
    ({"hours": 0.01}, "4090", 1, None, 2, "hours"),
    ({"max_new_tokens": 30_000}, "t4", 1, None, 2, "room"),
])  # fmt: skip
def test_what_holds_the_step_back(grpo, gpu, gpus, rows, prompts, why):
    plan = planner.make_plan(small_model(**grpo), GPUS.get(gpu), gpus).for_data(rows)
    assert plan.recipe.grpo.prompts_per_step == prompts and why in plan.why_these_prompts
    assert plan.recipe.grpo.steps == (100 if "epochs" in grpo else 250)


def test_a_run_records_its_step_and_a_resume_keeps_it_and_a_fork_settles_its_own(recipe, monkeypatch, capsys):
    def prompts_of(run):
        return RunFolder(run).info().recipe.grpo.prompts_per_step

    scripted.install(monkeypatch)
    auto = recipe.replace(AUTO | {"grpo.steps": 1})
    kit.train(auto.replace({"grpo.prompts_per_step": 3}), "large", check=False)
    assert prompts_of(kit.train(auto.replace({"grpo.steps": 2}), "large", resume=True, check=False)) == 3
    assert prompts_of(kit.train(auto, "fork", parent="large", check=False)) == 2
    assert "grpo.prompts_per_step=2" in capsys.readouterr().out


def test_a_sweep_gives_its_trials_the_smallest_step_that_any_takes(monkeypatch, tmp_path):
    monkeypatch.setattr(planner, "find_gpu", lambda: GPUS["4090"])
    settings = settings_of(small_model(), {"grpo.group_size": [4, 64]}, 1, {})
    assert planner.plan_to_run(settings[0].trials[0].recipe).recipe.grpo.prompts_per_step > 2
    settled = trial_checks.with_common_step(settings, SweepFolder(tmp_path))
    assert [each.trials[0].recipe.grpo.prompts_per_step for each in settled] == [2, 2]
