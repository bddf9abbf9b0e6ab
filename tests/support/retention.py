"""Retention on a real, tiny model. It answers nothing, so it is measured by likelihood."""

import kit
from tests.support import tiny

ROWS = [f"Say {i} things." for i in range(32)]


def check(recipe):
    """A run that barely moved has kept, one that was thrown far has not, and measuring changes neither."""
    recipe = recipe.replace({"eval.retain": ROWS, "grpo.steps": 2})
    found = {}
    for name, changes in {"still": {"grpo.learning_rate": 1e-9}, "far": {}, "off": {"eval.retain": False}}.items():
        run = kit.train(recipe.replace({"grpo.learning_rate": 0.1} | changes), name, check=False)
        found[name] = run.evaluation.record.get("retention")
    assert (found["still"]["verdict"], found["still"].get("measure")) == ("kept", "likelihood"), found
    assert found["far"]["after"] < 0.8, found
    assert tiny.weights("far") == tiny.weights("off")
