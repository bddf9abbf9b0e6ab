import subprocess
import sys

import pytest


@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.exhaustive)])
def test_a_run_killed_at_any_point_resumes_to_the_same_bits(model, count):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.kills", model, str(count)], capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0 and done.stderr.count("same after a kill") == count, done.stderr[-3000:]


@pytest.mark.exhaustive
def test_memory_stays_flat_over_a_thousand_steps(recipe):
    import kit

    run = kit.train(
        recipe.replace({"grpo.steps": 1000, "grpo.beta": 0.1, "grpo.learning_rate": 1e-4}), "run", check=False
    )
    memory = [line["memory_gib"] * 1024 for line in run.metrics]
    print(f"MiB at steps 200, 600 and 1000: {memory[199]:.0f}, {memory[599]:.0f}, {memory[-1]:.0f}")
    assert max(memory[-100:]) - max(memory[100:200]) < 20
