"""What a release promises: its public names keep working, and its run folders keep opening."""

import functools
import inspect
import json
import runpy
from pathlib import Path

import pydantic
import pytest
import typer

import kit
from kit.cli.commands import app
from kit.sweeps import launcher, trial_worker
from tests.support import tiny

HERE = Path(__file__).parents[1]
PINNED = json.loads((HERE / "public_surface.json").read_text())


def surface():
    """Each public thing, with its arguments, fields or flags. A positional one has its place."""

    def parameters(function):
        listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        return [p.name if p.kind is p.KEYWORD_ONLY else f"{i}:{p.name}" for i, p in enumerate(listed)]

    found = {}
    for module in (kit, kit.rewards, kit.rewards.bundles, kit.tasks, kit.tools):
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


def pinned(*endings):
    return {name: items for name, items in PINNED.items() if name.endswith(endings)}


def key_paths(value, prefix=""):
    """Every key of a JSON value, as a dotted path."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, inner in value.items():
        path = prefix + ("REWARD" if key in ("number_only", "correctness") else key)
        paths |= {path} | key_paths(inner, f"{path}.")
    return paths


def test_the_public_surface_is_the_pinned_one():
    """To add a name, add it to the file. Removing or moving one breaks users' programs."""
    assert surface() | pinned(" --json", " result") == PINNED


@pytest.fixture
def full_run(model):
    """A recipe and its run, with every optional part that adds a key."""
    changes = {"model.name": model, "data.source": tiny.data_file(tiny.ROWS), "data.held_out": 2, "grpo.steps": 2}
    changes |= {"grpo.max_prompt_tokens": 128, "grpo.beta": 0.1, "eval.pass_at": 2}
    changes |= {"warm_start.steps": 1, "warm_start.working": "answer"}
    Path("full.py").write_text(f"import kit\nrecipe = kit.load_recipe('demo', {changes!r})")
    return kit.train("full.py", "run", check=False)


@pytest.mark.torch
def test_every_json_output_and_every_result_has_its_pinned_keys(cli, full_run, monkeypatch):
    monkeypatch.setattr(kit, "doctor", functools.partial(kit.doctor, imports=False), raising=False)
    monkeypatch.setattr(launcher._Process, "run", lambda _, *arguments: trial_worker.run_trial(*arguments))  # quicker
    commands = {
        "recipes": [],
        "data": ["full.py"],
        "score": ["full.py", "run"],
        "check": ["full.py", "--groups", "1"],
        "plan": ["full.py", "--gpu", "t4"],
        "doctor": [],
        "eval": ["run"],
        "compare": ["run", "run"],
        "report": ["run"],
        "chat": ["run", "--prompt", "1 + 1"],
        "predict": ["run", "run/held_out.jsonl", "--out", "out.csv"],
        "export": ["run", "--out", "out"],
        "runs": ["."],
        "sweep": ["full.py", "--try", "grpo.beta=0,0.1", "--set", "data.held_out=4", "--out", "sweep", "--no-check"],
    }
    assert commands.keys() == {name[4:] for name, flags in surface().items() if "--json" in flags}
    found = {
        f"kit {name} --json": sorted(key_paths(json.loads(cli(name, *arguments, "--json").out)))
        for name, arguments in commands.items()
    }
    found["kit eval RECIPE --json"] = sorted(key_paths(json.loads(cli("eval", "full.py", "--json").out)))
    assert found == pinned(" --json")

    results = {
        "kit.chat": kit.chat("run", "1 + 1"),
        "kit.evaluate": full_run.evaluation,
        "kit.evaluate(recipe)": kit.evaluate("full.py"),
        "kit.sweep": kit.sweep("full.py", {"grpo.beta": [0, 0.1]}, "sweep", changes={"data.held_out": 4}, check=False),
    }
    for name, attributes in pinned(" result").items():
        assert set(attributes) <= set(dir(results[name.removesuffix(" result")]))


def test_no_attribute_of_a_result_is_pinned_unless_the_docs_show_it():
    docs = " ".join(page.read_text(encoding="utf-8") for page in HERE.parent.glob("docs/*.md"))
    assert not [name for names in pinned(" result").values() for name in names if f".{name}" not in docs]


def test_the_generated_docs_are_current():
    for path, text in runpy.run_path(str(HERE.parent / "docs/generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run: make docs"
