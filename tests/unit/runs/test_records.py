"""run.json as typed records."""

import json
from pathlib import Path

import pytest

import kit
from kit import rewards
from kit.runs.folder import RunFolder
from kit.runs.records import flatten
from kit.runs.snapshot import snapshot
from kit.support.errors import UsageError

FIXTURES = Path(__file__).parents[2] / "fixtures"
OLD_RUNS = ["run-format-1", "run-format-1-stopped/run", "run-format-1-episodes"]


def written(name="run-format-1-episodes"):
    return json.loads((FIXTURES / name / "run.json").read_text())


def folder_with(info):
    Path("run").mkdir(exist_ok=True)
    Path("run/run.json").write_text(json.dumps(info))
    return RunFolder("run")


@pytest.mark.parametrize("name", OLD_RUNS)
def test_a_rewrite_keeps_every_key_known_or_not(name):
    info = written(name) | {"notes": {"by": ["me"]}, "error": "cannot open \udcff.csv"}
    for part in (info["device"], info["recipe"], info["recipe"]["model"]["lora"], *info["recipe"]["rewards"].values()):
        part["later"] = 1
    for data in (info["recipe"]["data"], (info["recipe"]["warm_start"] or {}).get("data") or {}):
        data.pop("edition", None)
    (run := folder_with(info)).update(won_sweep=True)
    rewritten = json.loads(run.info_file.read_text())
    assert dict(flatten(info)).items() <= dict(flatten(rewritten)).items()
    assert rewritten["won_sweep"] and not {"parent", "picked"} & rewritten.keys()


@pytest.mark.parametrize(("edit", "named"), [
    (lambda info: info.pop("status"), "status"),
    (lambda info: info.update(status="lost"), "status"),
    (lambda info: info.update(template_time="soon"), "template_time"),
    (lambda info: info.update(parent={"step": 1}), "parent.run"),
    (lambda info: info["recipe"]["grpo"].update(steps="many"), "recipe.grpo.steps"),
    (lambda info: info["recipe"]["model"].pop("name"), "recipe.model.name"),
    (lambda info: info["recipe"]["rewards"].update(mine={}), "definition"),
    (lambda info: info.update(recipe=[1]), "list"),
    (lambda info: info.pop("recipe"), "recipe"),
])  # fmt: skip
def test_a_damaged_record_is_refused_with_what_is_wrong(edit, named):
    edit(info := written())
    with pytest.raises(UsageError, match=rf"run.json is damaged \(.*{named}.*Restore"):
        folder_with(info).info()


def judge(**options):
    return rewards.judge("m", url="http://127.0.0.1:1/v1", **options)


@pytest.mark.parametrize(("reward", "compares"), [
    (judge(compare=True), True),
    (rewards.gate(judge(compare=True), when=judge()), True),
    (judge(rubric="Is compare=True valid Python?"), False),
    (rewards.gate(judge(rubric="Is compare=True valid Python?"), when=judge()), False),
])  # fmt: skip
def test_whether_a_judge_compares_is_recorded_and_is_worked_out_for_an_older_run(reward, compares):
    [recorded] = snapshot(kit.Recipe(model=kit.Model("a/b"), data=kit.Data(["q"]), rewards=[reward])).rewards.values()
    info = written()
    info["recipe"]["rewards"] = {"judge": {"weight": 1, "definition": recorded.definition}}
    assert recorded.compares == folder_with(info).info().recipe.rewards["judge"].compares == compares
