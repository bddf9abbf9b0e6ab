"""Every family on Unsloth's loader, kernels and loss, against plain transformers."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import mark

import kit
from tests.support import families, tiny
from tests.support.workers import ModuleWorker

CASES = [
    pytest.param(case, id="-".join(case), marks=[mark.only_on(case.gpu), mark.slow if is_in_ci else mark.exhaustive])
    for case, is_in_ci in families.REHEARSED.items()
]


@pytest.fixture(scope="module")
def builder():
    with contextlib.closing(ModuleWorker("tests.support.families")) as worker:
        yield worker


@pytest.fixture(scope="module")
def rehearsed(request, builder, tmp_path_factory):
    """The folders of the cases that were selected, which are all trained at once."""
    selected = [item.callspec.params["case"] for item in request.session.items if "rehearsed" in item.fixturenames]
    folders = {case: tmp_path_factory.mktemp(case.family) for case in selected}
    for case, folder in folders.items():
        builder.call("build", folder / "model", case.family)
        (folder / "changes.json").write_text(json.dumps({"model.sampler": case.sampler}))
    command = [sys.executable, "-m", "tests.support.rehearsal.each_family", selected[0].gpu, *folders.values()]
    subprocess.run(command, check=True, cwd=tmp_path_factory.mktemp("rehearsal"))
    return folders


@mark.parametrize("case", CASES)
def test_a_family_trains_samples_and_exports_as_plain_transformers_would(case, rehearsed, plain, builder, monkeypatch):
    folder = rehearsed[case]
    result, recipe = json.loads((folder / "result.json").read_text()), families.recipe(str(folder / "model"))
    assert "error" not in result, result["error"]
    assert (result["sampler"], result["has_processor"]) == (case.sampler, case.family in families.WITH_VISION)
    assert plain.call("replay", folder / "run", recipe, folder / "initial")[0] < 0.1
    # The vision families' rows have pictures, which the sampler too must have seen.
    first_step = [line for line in tiny.lines(folder / "run", "rollouts") if line["step"] == 1]
    sampled = -tiny.lines(folder / "run", "metrics")[0]["entropy"]
    assert sampled == pytest.approx(plain.call("of_rollouts", recipe, folder / "initial", first_step), abs=0.01)

    def error_against(adapter):
        expected = plain.call("of_ids", recipe, folder / adapter, families.PROMPTS, result["ids"])
        return sum(abs(a - b) for a, b in zip(expected, result["log_probs"], strict=True))

    assert error_against("perturbed") < 0.1 * error_against("initial")

    monkeypatch.setattr("kit.commands.export.Worker", lambda module: families.Exporter(builder))
    exports = [kit.export(folder / "run", format, format=format) for format in ("adapter", "merged")]
    of_adapter, of_merged = builder.call("export_errors", folder / "model", folder / "run/adapter", *exports)
    assert of_adapter < 1e-4 and of_merged < 0.25


@mark.slow
@mark.only_on("4090")
@mark.parametrize("name", families.FAMILIES)
def test_the_layers_are_those_that_unsloth_would_choose(name, builder):
    import torch
    import transformers
    from unsloth.models._utils import get_moe_target_parameters
    from unsloth_zoo.peft_utils import get_peft_regex

    from kit.backends.loading.adapters import Layers
    from kit.backends.loading.lora_layers import auto_class

    config = transformers.AutoConfig.from_pretrained(builder.call("build", Path("model").resolve(), name))
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    ours, theirs = Layers.chosen(model, None), get_peft_regex(model, finetune_vision_layers=False)
    assert ours.modules == {name for name, _ in model.named_modules() if re.fullmatch(theirs, name)}
    assert set(ours.stacks) == set(get_moe_target_parameters(model, theirs) or ())
