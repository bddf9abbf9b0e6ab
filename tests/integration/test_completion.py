"""Tab, through the script that bash is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kit.cli import starting
from kit.scaffold.writing import TASKS

KIT = f"""#!{sys.executable}
import atexit, sys
atexit.register(lambda: "torch" in sys.modules and print("torch"))
import pytest

from kit.cli import main
main()
"""
TAB = """
eval "$(_KIT_COMPLETE=source_bash kit)"
for line in "$@"; do
    read -ra COMP_WORDS <<< "$line"
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    _kit_completion kit
    echo "${COMPREPLY[*]}"
done
"""
OFFERS = {
    "kit train my": "my-task",
    "kit train demo --set model.lora.r": "model.lora.rank",
    "kit plan demo --gpu a1": "a100-40 a100-80",
    "kit new --task c": "code choice",
}


@pytest.mark.slow
def test_bash_completes_recipes_fields_gpus_and_tasks(tmp_path):
    Path("kit").write_text(KIT)
    Path("kit").chmod(0o755)
    Path("recipes").mkdir()
    Path("recipes/my_task.py").write_text("raise SystemExit('completion ran a recipe')")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", TAB, "bash", *OFFERS], env=environment, capture_output=True, text=True)
    assert (done.stdout.splitlines(), done.stderr) == (list(OFFERS.values()), "")


def test_the_tasks_that_are_offered_are_those_that_there_are():
    assert list(TASKS) == starting._TASKS
