"""No suggestion names a field or a value that a recipe then refuses."""

import ast
import re
from pathlib import Path

import pytest

import kit
from kit.recipe import passthrough
from kit.recipe.advice import lower_rate
from kit.recipe.loading import parse_settings
from kit.support.errors import UsageError

PARTS = {
    "model.lora": kit.Lora, "model": kit.Model, "data": kit.Data, "grpo": kit.GRPO, "eval": kit.Eval,
    "warm_start": kit.WarmStart,
}  # fmt: skip
FIELDS = [f"{name}.{field}" for name, part in PARTS.items() for field in part.model_fields]
FIELDS += [*kit.Recipe.model_fields, *(f"grpo.{name}" for name in passthrough.ALLOWED)]
PATH = rf"(?<![\w./-])(?:(?:{'|'.join(PARTS)})\.[a-z_0-9]+|warm_start(?==))"
FILES = ("json", "jsonl", "csv", "py", "safetensors", "gguf")


def sentences():
    """Every string of the source that has words, but for docstrings."""
    for file in filter(lambda file: file.name != "snippet.py", Path(kit.__file__).parent.rglob("*.py")):  # it is code
        nodes = list(ast.walk(ast.parse(file.read_text())))
        for node in set(nodes) - {node.value for node in nodes if isinstance(node, ast.Expr)}:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                yield file.name, node.value


def refusal(recipe, settings):
    try:
        recipe.replace(parse_settings(settings))
    except UsageError as error:
        return str(error)
    return ""


def test_every_field_and_value_that_a_message_names_is_taken(recipe):
    found = [
        (file, each) for file, text in sentences() for each in re.findall(rf'({PATH})(?:="?(\w[\w.:/-]*\w|\w))?', text)
    ]
    assert len(found) > 100
    unknown = [(file, path) for file, (path, _) in found if path not in FIELDS and not path.endswith(FILES)]
    assert not unknown, str(unknown)
    settings = {f"{path}={value}" for _, (path, value) in found if value and not value.isupper()}
    assert {setting: why for setting in settings if (why := refusal(recipe, [setting]))} == {}


def test_the_field_that_is_suggested_for_a_slip_is_one_that_can_be_set(recipe):
    others = [name for patterns in passthrough._INSTEAD.values() for name in patterns.split() if "*" not in name]
    slips = [f"{path}x" for path in FIELDS] + [f"grpo.{name}x" for name in [*others, "max_time"]]
    slips += [f"{path}x.steps" for path in FIELDS]
    suggestions = 0
    for slip in slips:
        if found := re.search(r"'(\w+)'\. Did you mean '(\w+)'", refusal(recipe, [f"{slip}=1"])):
            suggestions += 1
            mended = re.sub(rf"\b{found[1]}\b", found[2], slip)
            why = refusal(recipe, [f"{mended}=1"])
            assert not re.search(rf"no (field|part) '{found[2]}'|no fields to set|kit manages", why), slip
    assert suggestions > len(FIELDS)


@pytest.mark.parametrize(("rate", "value"), [(3e-4, 1e-4), (None, 1e-6)])
def test_a_lower_rate_is_a_number(rate, value):
    assert float(re.search(r"\d[\d.]*e-\d+", lower_rate(rate))[0]) == value
