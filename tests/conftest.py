"""The suite has three parts, and one process can hold only one of them.

    pytest --quick        whatever needs no torch in this process, which is kept from importing it
    pytest                the rest, on the CPU's backends: tests/cpu_path, and the tests that are marked `torch`
    pytest --gpu t4       tests/gpu_path, on a pretend T4 or 4090

Tests that are named on the command line run whatever their part.
"""

import gc
import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import settings

from kit.planning import descriptions
from tests.support import tiny

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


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
    os.environ["PYTHONPATH"] = str(config.rootpath)
    os.environ.pop("KIT_DEBUG", None)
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
    on_gpu = bool(config.getoption("--gpu"))
    if collection_path.name.startswith("test_") and on_gpu != (collection_path.parent.name == "gpu_path"):
        return True
    return (collection_path.name == "cpu_path" and config.getoption("--quick")) or None


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if gpu := config.getoption("--gpu"):
            only = item.get_closest_marker("only_on")
            return not only or gpu in only.args
        needs_torch = item.path.parent.name == "cpu_path" or item.get_closest_marker("torch")
        if needs_torch or {"trained", "t5", "bart"} & set(item.fixturenames):
            return not config.getoption("--quick")
        return config.getoption("--quick") or config.args_source is config.ArgsSource.ARGS

    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # or each collection walks every imported library


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes as long as a tiny run."""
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
    file = tiny.recipe_file(folder, model, {"grpo.steps": 6, "grpo.save_every": 2, "data.system": "Be brief."})
    return kit.train(file, folder / "run", check=False)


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
