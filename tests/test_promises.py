"""What a release promises: its public names keep working, and its run folders keep opening."""

import inspect
import json
import runpy
import shutil
from pathlib import Path

import pydantic
import pytest
import typer

import kit
from kit.cli.commands import app
from tests import tiny

HERE = Path(__file__).parent


def surface():
    """Each public thing, with its arguments, fields or flags. A positional one has its place."""

    def parameters(function):
        listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        return [p.name if p.kind is p.KEYWORD_ONLY else f"{i}:{p.name}" for i, p in enumerate(listed)]

    found = {}
    for module in (kit, kit.rewards, kit.rewards.bundles):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                found[path] = parameters(value)
            elif inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
                found[path] = [*value.model_fields, *["replace"] * hasattr(value, "replace")]
            elif inspect.isclass(value) and not issubclass(value, Exception):
                found[path] = [*parameters(value), *(member for member in vars(value) if member[0] != "_")]
            else:
                found[path] = []
    for name, command in typer.main.get_command(app).commands.items():
        found[f"kit {name}"] = [parameter.opts[0] for parameter in command.params]
    return found


def test_the_public_surface_is_the_pinned_one():
    """To add a name, add it to the file. Removing or moving one breaks users' programs."""
    assert surface() == json.loads((HERE / "public_surface.json").read_text())


def test_a_run_of_format_1_opens_whole(cli):
    shutil.copytree(HERE / "fixtures/run-format-1", "run")
    run = kit.Run("run")
    assert run.status == "finished" and [line["step"] for line in run.metrics] == [1, 2, 3]
    assert run.evaluation.record["n"] == 8 and "correctness" in str(run) and "+" in str(run.replies())
    assert "All 24 rollouts" in run.report().read_text()
    assert json.loads(cli("compare", "run", "run", "--json").out)["runs"][1]["against_first"]["gain"] == 0
    assert [row["rewards"] for row in kit.score("run/recipe.py", run).rows] == [
        line["rewards"] for line in tiny.lines(run, "rollouts")
    ]
    with pytest.raises(kit.KitError, match="no final weights"):
        kit.chat(run, "1 + 1 =")


def test_the_settings_of_format_1_still_mean_the_same_recipe():
    from kit.runs.folder import RunFolder
    from kit.runs.snapshot import differences
    from kit.workflow.opening import recipe_record
    from kit.workflow.run import recorded_recipe

    folder = RunFolder.open(HERE / "fixtures/run-format-1")
    recipe = kit.load_recipe(folder.recipe_file)
    assert recorded_recipe(folder, trust_remote_code=False).grpo == recipe.grpo
    assert differences(folder.info()["recipe"], recipe_record(recipe)) == []  # or old runs could not resume


def test_the_generated_docs_are_current():
    for path, text in runpy.run_path(str(HERE.parent / "docs/generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run: make docs"
