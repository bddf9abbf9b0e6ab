"""The suite has three parts, and one process can hold only one of them.

    pytest --quick        tests/unit and tests/integration, in a process that is kept from importing torch
    pytest                tests/cpu_path, and the tests of those two that are marked `torch`
    pytest --gpu t4       tests/gpu_path, on a pretend T4 or 4090

Each leaves out what is marked `slow` or `exhaustive`, which `-m` selects. `pytest FILE` runs torch-free tests too.
"""

import gc
import os
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from kit.planning import descriptions
from tests.support import tiny

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

# Caches that outlive a run of pytest. Each is keyed by what it depends on, and takes seconds to fill.
KEPT = ("grpo-kit/shapes", "matplotlib", "vllm/modelinfos")
REAL = {"trained", "t5", "bart"}  # fixtures with real weights, which stand for the mark `torch`


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the tests that need no torch")
    parser.addoption("--gpu", choices=["t4", "4090"], help="run tests/gpu_path on this pretend GPU")


def pytest_configure(config):
    # No test needs the hub or a GPU, and none may reach for either.
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ.update(
        HF_HUB_OFFLINE="1", HF_HOME=home.name, XDG_CACHE_HOME=home.name, CUDA_VISIBLE_DEVICES="", COLUMNS="200"
    )
    for name in KEPT:
        kept, link = config.rootpath / ".pytest_cache/kept" / name, Path(home.name, name)
        for folder in (kept, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        link.symlink_to(kept)
    os.environ["PYTHONPATH"] = str(config.rootpath)
    os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or importing vLLM starts two builds of kernels for a GPU
    os.environ.pop("KIT_DEBUG", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    descriptions._IDLE_SECONDS = 3600  # one worker for the whole suite
    if config.getoption("--quick"):
        sys.meta_path.insert(0, NoTorch())
    if gpu := config.getoption("--gpu"):
        from tests.support import rehearsal

        os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{home.name}/compiled"
        rehearsal.install(gpu)


class NoTorch:
    def find_spec(self, name, path, target=None):
        if name == "torch._C":
            pytest.fail("this test imports torch: mark it with @pytest.mark.torch")


def pytest_ignore_collect(collection_path, config):
    """A part's files import its libraries, so they are not even collected in another."""
    is_wanted = {
        "unit": not config.option.gpu,
        "integration": not config.option.gpu,
        "cpu_path": not config.option.gpu and not config.option.quick,
        "gpu_path": config.option.gpu,
    }
    return None if is_wanted.get(collection_path.name, True) else True


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.option.gpu:
            only = item.get_closest_marker("only_on")
            return not only or config.option.gpu in only.args
        if item.path.parent.name == "cpu_path" or item.get_closest_marker("torch") or REAL & set(item.fixturenames):
            return not config.option.quick
        return config.option.quick or config.args_source is config.ArgsSource.ARGS

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # or each collection walks every imported library


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """Drawing a report's takes longer than a tiny run. The report of `trained` has them."""
    monkeypatch.setattr("kit.report.page.charts", SimpleNamespace(curves=list, as_svg=lambda figure: ""))


@pytest.fixture(scope="session")
def model(tmp_path_factory, pytestconfig):
    build = tiny.weightless if pytestconfig.getoption("--quick") else tiny.decoder
    return build(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.encoder_decoder(tmp_path_factory.mktemp("tiny-t5"), "t5")


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    return tiny.encoder_decoder(tmp_path_factory.mktemp("tiny-bart"), "bart")


@pytest.fixture
def recipe(model):
    return tiny.recipe(model)


@pytest.fixture
def look(recipe):
    """Every row of a source, as `kit data` shows it."""
    import kit

    def preview(source, reward=None, changes=None, **fields):
        data = kit.Data(source, **{"held_out": 0} | fields)
        changed = recipe.replace(data=data, rewards=reward or [kit.rewards.correctness()])
        return kit.preview(changed.replace(changes), rows=None)

    return preview


@pytest.fixture(scope="session")
def trained(model, tmp_path_factory):
    """A finished run, which tests must not change."""
    import kit

    folder = tmp_path_factory.mktemp("trained")
    changes = {"grpo.steps": 6, "grpo.save_every": 2, "grpo.learning_rate": 0.03, "data.system": "Be brief."}
    run = kit.train(tiny.recipe_file(folder, model, changes), folder / "run", check=False)
    assert run.evaluation.record["metrics"]["low_tokens"]["gain"], "tests tell the trained model from the base by this"
    return run


@pytest.fixture
def cli(capfd, monkeypatch):
    def run(*arguments):
        from kit.cli import main

        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["kit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        assert "Traceback" not in out + err and "not expected" not in err, err
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
