from pathlib import Path

import pytest

import kit


@pytest.mark.slow
def test_each_run_folder_has_one_wandb_run_and_the_users_own_stays_open(recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb", reason=".ci/run installs it for Python 3.13")
    opened, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: opened.append(run := init(**options)) or run)

    def train(out, steps):
        kit.train(recipe.replace({"grpo.report_to": "wandb", "grpo.steps": steps}), out, resume=True, check=False)

    for out, steps in [("first", 1), ("second", 1), ("first", 2)]:
        train(out, steps)
        assert wandb.run is None
    first, second, resumed = (run.id for run in opened)
    assert first == resumed == Path("first/wandb_id.txt").read_text() != second

    with init() as own:
        train("third", 1)
        assert wandb.run is own and len(opened) == 3
    wandb.teardown()

    monkeypatch.setattr(wandb, "login", lambda: 1 / 0)
    with pytest.raises(kit.KitError, match="Run: wandb login"):
        train("fourth", 1)
    assert not Path("fourth").exists()
