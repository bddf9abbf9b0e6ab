import contextlib
import shutil
from pathlib import Path

import pytest

import kit
from kit.backends import unsloth_gpu
from kit.support.gpu import find_gpu
from tests.support.workers import ModuleWorker


@pytest.fixture(scope="session")
def gpu():
    return find_gpu()


@pytest.fixture(scope="session", autouse=True)
def unsloth(gpu, model):
    """Imported by the kit, before a test imports TRL."""
    unsloth_gpu.UnslothVllm(gpu).start()


@pytest.fixture(autouse=True)
def policies(monkeypatch, no_charts):
    """Those that a test loads. The pretend GPU has room for any number of engines, so each test gets its own."""
    from kit.backends.policy import Policy

    loaded, build = [], Policy.__init__

    def noted(policy, *arguments):
        build(policy, *arguments)
        loaded.append(policy)

    monkeypatch.setattr(Policy, "__init__", noted)
    monkeypatch.setattr(unsloth_gpu, "_resident", {})
    return loaded


@pytest.fixture(params=["vllm", "transformers"])
def sampling(request, recipe):
    """The tiny recipe, once on each sampler."""
    return recipe.replace({"model.sampler": request.param})


@pytest.fixture(scope="session")
def plain():
    """tests/formulas.py, in a process whose model classes Unsloth has not rewritten."""
    with contextlib.closing(ModuleWorker("tests.formulas")) as worker:
        yield worker


@pytest.fixture
def replay(plain, policies):
    def replayed(run, recipe, function="replay", start=None, **options):
        policy = policies[-1]
        with policy.using(policy.initial):
            policy.save(Path("initial"))
        recipe = recipe.replace({"model.name": unpacked(policy, recipe.model.name)}, rewards=[(kit.rewards.aha(), 0)])
        return plain.call(function, run.path.resolve(), recipe, Path(start or "initial").resolve(), **options)

    return replayed


def unpacked(policy, model):
    """The base model, with any 4-bit layers as bitsandbytes itself unpacks them."""
    import bitsandbytes
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(model, Path("unpacked").resolve(), dirs_exist_ok=True)
    weights = load_file(Path(model, "model.safetensors"))
    for name, layer in policy.model.get_base_model().named_modules():
        if type(layer).__name__ == "Linear4bit":  # Unsloth has its own class of this name
            values = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            weights[name.replace("base_layer", "weight")] = values
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
