"""Training tests run twice: on TRL's trainer, and with --fake-card on Unsloth's. One process can hold only one."""

import gc
import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests import tiny

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--fake-card", action="store_true", help="run on Unsloth's GPU trainer class")


def pytest_configure(config):
    # No test needs the hub or a GPU, and none may reach for either.
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=home.name, CUDA_VISIBLE_DEVICES="", COLUMNS="200")
    os.environ["PYTHONPATH"] = str(config.rootpath)
    os.environ.pop("KIT_DEBUG", None)
    if config.getoption("--fake-card"):
        from tests import fake_card

        os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{home.name}/compiled"
        config.unsloth_loaders = fake_card.install()


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if config.getoption("--fake-card"):
            return item.get_closest_marker("fake_card") or item.get_closest_marker("either_trainer")
        return not item.get_closest_marker("fake_card")

    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # or the trainer's collection walks every imported library, in every run
    yield
    if loading := sys.modules.get("kit.engine.loading"):
        loading._resident.clear()


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes as long as a tiny run."""
    monkeypatch.setattr("kit.report.page.charts", SimpleNamespace(curves=list, as_svg=lambda figure: ""))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.decoder(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.encoder_decoder(tmp_path_factory.mktemp("tiny-t5"), "t5")


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    return tiny.encoder_decoder(tmp_path_factory.mktemp("tiny-bart"), "bart")


@pytest.fixture
def recipe(model):
    return tiny.recipe(model)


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
