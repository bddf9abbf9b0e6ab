import json
import os
from pathlib import Path

import pytest

from notebooks import install

NOTEBOOKS = sorted(Path(install.__file__).parent.glob("*.ipynb"))


def tagged(file, tag):
    cells = json.loads(file.read_text())["cells"]
    (cell,) = (cell for cell in cells if tag in cell["metadata"].get("tags", []))
    return "".join(cell["source"])


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_every_notebook_starts_alike_and_has_a_time_budget(file):
    assert all(tagged(file, tag) == tagged(NOTEBOOKS[0], tag) for tag in ("drive", "install"))
    assert "OUT = RUNS /" in tagged(file, "recipe")
    assert any(text in tagged(file, "recipe") for text in ('"grpo.hours": HOURS', "hours=HOURS"))


def test_other_builds_are_replaced_and_optional_imports_are_resolved_with_the_lock():
    found = {"torchaudio": "2.11.0+cu128", "xformers": "0.0.36+cu130", "jax": "1+cu12", "wandb": "0.1", "numpy": "2.0"}
    *_, lock, rebuilt, package, first, second = install.uv_arguments(found, has_gpu=True)
    assert lock.endswith("/requirements.lock") and package.startswith("grpo-kit[gpu] @ file://")
    assert [rebuilt, first, second] == ["--reinstall-package=torchaudio", "torchaudio", "wandb"]


def test_a_restart_is_asked_for_until_it_happens_and_only_for_imported_packages(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(install.metadata, "packages_distributions", lambda: {"json": ["Held_One"], "absent": ["other"]})
    old, new = {"held-one": "1", "other": "1"}, {"held-one": "2", "other": "2"}
    install.require_current_imports(old, old | {"other": "2"})
    for before in (old, new):
        with pytest.raises(SystemExit, match="the old held-one, so restart"):
            install.require_current_imports(before, new)
