"""A bool is never taken as a number, and a passed-through field takes effect or is refused."""

import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import kit
from kit import rewards
from kit.commands.run import recorded_recipe
from kit.recipe.loading import parse_settings
from kit.runs.folder import RunFolder
from kit.runs.migrate import recipe_in
from kit.support.errors import UsageError
from kit.sweeps.grid import parse_tries, settings_of

PARTS = {"model": kit.Model, "model.lora": kit.Lora, "data": kit.Data, "grpo": kit.GRPO, "eval": kit.Eval}
NUMBERS = [
    f"{path}.{name}"
    for path, part in (PARTS | {"warm_start": kit.WarmStart}).items()
    for name, field in part.model_fields.items()
    if re.search(r"\b(int|float)\b|Literal\[\d", str(field.annotation)) and name != "prove"  # a switch, or a count
]


@pytest.fixture(scope="module")
def base():
    return kit.Recipe(model=kit.Model("m"), data=kit.Data(["q"]), rewards=[rewards.correctness()])


def test_no_numeric_field_takes_a_bool(base):
    assert {"data.held_out", "grpo.learning_rate", "grpo.steps_per_sample"} <= set(NUMBERS)
    for path in [*NUMBERS, "grpo.min_p", "grpo.entropy_coef", "rewards.correctness"]:
        for value in (True, False, np.True_, *parse_settings([f"{path}=true"]).values()):
            with pytest.raises(UsageError, match=r"got .*(True|False|true)"):
                base.replace({path: value})


def test_numbers_and_switches_are_still_taken(base):
    given = {"steps": np.int64(3), "beta": np.float32(0.5), "min_p": np.float32(0.25), "skip_zero_advantage": np.False_}
    grpo = kit.GRPO(**given, scale_rewards=False, repetition_penalty=2)
    assert grpo.model_dump(include=set(given)) == given and type(grpo.passed_through["min_p"]) is float
    assert base.replace(parse_settings(["grpo.adam_epsilon=1e-4"])).grpo.passed_through == {"adam_epsilon": 1e-4}
    assert rewards.Bundle([(len, np.float32(2))]).weights == [2.0]


@pytest.mark.parametrize("call", [
    lambda base: rewards.Bundle([(len, True)]),
    lambda base: rewards.bundles.r1(True),
    lambda base: kit.Sandbox(timeout=True),
    lambda base: kit.Sandbox(memory_mb=True),
    lambda base: kit.Run("run").replies(True),
    lambda base: settings_of(base, {"grpo.beta": [0.1]}, True, {}),
    lambda base: settings_of(base, {"grpo.beta": [0.1, True]}, 1, {}),
    lambda base: settings_of(base, parse_tries(["grpo.beta=0.1,true"]), 1, {}),
])  # fmt: skip
def test_other_numbers_take_no_bool(base, call):
    with pytest.raises(UsageError, match="not a switch"):
        call(base)


@pytest.mark.parametrize("function", [
    kit.plan, kit.check, kit.preview, rewards.cosine, rewards.overlong, rewards.repetition, rewards.sql,
    rewards.gate, rewards.judge, rewards.reward_model, rewards.reward,
])  # fmt: skip
def test_no_numeric_argument_takes_a_bool(function):
    parameters = inspect.signature(function).parameters
    required = {name: 5 for name, each in parameters.items() if each.default is each.empty}
    numeric = [name for name, each in parameters.items() if each.annotation in (int, float, int | None, float | None)]
    assert numeric
    for name in numeric:
        with pytest.raises(UsageError, match=f"{name} is a number, and not a switch"):
            function(**required | {name: True})


@pytest.mark.parametrize("name", [
    "label_smoothing_factor", "logging_steps", "torch_compile", "router_aux_loss_coef", "sapo_temperature_pos",
    "entropy_target", "ddp_timeout", "max_tool_calling_iterations", "do_train",
])  # fmt: skip
def test_a_field_that_changes_nothing_is_refused(name):
    with pytest.raises(UsageError, match=name):
        kit.GRPO(**{name: 1})


@pytest.mark.parametrize(("field", "idle", "needed"), [
    ({"use_bias_correction_kl": True}, {}, {"beta": 0.1}),
    ({"delta": 2}, {}, {"num_iterations": 2}),
    ({"delta": 2}, {"num_iterations": 2, "loss_type": "cispo"}, {"num_iterations": 2}),
    ({"lr_scheduler_kwargs": {"num_cycles": 1}}, {}, {"lr_scheduler_type": "cosine"}),
    ({"optim_args": "momentum=0.9"}, {}, {"optim": "rmsprop"}),
    ({"run_name": "mine"}, {}, {"report_to": "wandb"}),
    ({"project": "mine"}, {"report_to": "wandb"}, {"report_to": ["trackio"]}),
    ({"vllm_importance_sampling_clip_max": 2}, {"vllm_importance_sampling_correction": False}, {}),
])  # fmt: skip
def test_a_field_that_needs_another_is_refused_without_it(field, idle, needed):
    assert kit.GRPO(**field, **needed).passed_through.items() >= field.items()
    with pytest.raises(UsageError, match="does nothing without"):
        kit.GRPO(**field, **idle)


def test_an_old_run_opens_with_settings_that_are_now_refused(tmp_path):
    run = RunFolder(shutil.copytree(Path(__file__).parents[2] / "fixtures/run-format-1", tmp_path / "run"))
    record, old = run.info().recipe, {"label_smoothing_factor": 0.5, "run_name": "a", "min_p": 0.1}
    run.update(recipe=record.replace(grpo=record.grpo.replace(**old)))
    run.recipe_file.write_text(
        "from kit import *\n"
        f"recipe = Recipe(model=Model('m'), data=Data(['q']), rewards=[(len, True)], grpo=GRPO(steps=True, **{old}))"
    )
    for recipe in (recorded_recipe(run, False), recipe_in(run.recipe_file, home=tmp_path)):
        assert recipe.grpo.passed_through == {"min_p": 0.1}
    with pytest.raises(UsageError, match="not a switch"):
        kit.load_recipe(run.recipe_file)
