import json
import runpy
from pathlib import Path

from kit.backends.loading import unsloth_tables


def test_the_copied_tables_are_those_of_the_installed_libraries():
    files = runpy.run_path(str(Path(__file__).parents[2] / "scripts/library_tables.py"))["FILES"]
    for path, installed in files.items():
        assert json.loads(path.read_bytes()) == installed(), f"{path.name} is out of date. Run: make lock"


def test_a_model_type_adds_its_own_unquantised_layers():
    usual = set(unsloth_tables.never_quantised(["llama"]))
    assert "lm_head" in usual
    assert set(unsloth_tables.never_quantised(["nemotron_h"])) - usual == {"out_proj"}
    assert "prediction_coefs" in unsloth_tables.never_quantised(["gemma3n_text"])  # Unsloth matches this by its start
