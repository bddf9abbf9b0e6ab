"""Kill runs with SIGKILL at seeded points, resume each, and compare it with an unbroken run.

A point is the n-th time that the run opens, renames or removes one of its files, or calls its reward. Every
trial is a fork of one process that has already imported Unsloth.
"""

import gc
import json
import os
import random
import signal
import sys
from pathlib import Path

import kit
from kit.planning.planner import plan_to_run
from tests.support import tiny

SETTINGS = {
    "grpo.steps": 8,
    "grpo.save_every": 3,
    "grpo.beta": 0.1,
    "grpo.steps_per_sample": 2,
    "grpo.keep_checkpoints": 1,
}


def attempt(recipe, out, kill_at=None):
    """Train in a child. Returns its exit status; the points that it passed are in `points.json`."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    points = []

    def on_event(event, arguments):
        if event in ("open", "os.rename", "os.remove", "kit.reward") and (
            event == "kit.reward" or out in str(arguments[0])
        ):
            points.append(f"{event} {arguments[0]}")
            if len(points) - 1 == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(on_event)
        kit.train(recipe, out, resume=True, check=False)
        Path("points.json").write_text(json.dumps(points))
        os._exit(0)
    except BaseException as error:
        print(error, file=sys.stderr)
        os._exit(1)


def watched(completion_ids, tied, log_extra):
    sys.audit("kit.reward", len(tied))
    return tiny.low_tokens(completion_ids, tied, log_extra)


def outcome(out):
    steps = [(line["step"], line["loss"]) for line in tiny.lines(out, "metrics")]
    return tiny.weights(out), steps, tiny.lines(out, "rollouts"), Path(out, "eval.json").read_text()


def main(model, count):
    recipe = tiny.recipe(model).replace(SETTINGS | {"rewards": [watched]})
    plan_to_run(recipe).backend.start()
    import matplotlib.figure  # noqa: F401

    import kit.backends.learning.trl_loss  # noqa: F401

    gc.freeze()
    assert attempt(recipe, "kill-none") == 0
    points = json.loads(Path("points.json").read_text())
    rewards = [i for i, point in enumerate(points) if point.startswith("kit.reward")]
    mid_checkpoint = next(i for i, point in enumerate(points) if "step-6" in point and "optimizer.pt" in point)
    chosen = [rewards[2], mid_checkpoint, rewards[-1]]  # before any checkpoint; within one; in the last evaluation
    chosen += random.Random(0).sample(sorted(set(range(len(points))) - set(chosen)), count - len(chosen))
    for point in chosen:
        out = f"kill-{point}"
        assert attempt(recipe, out, point) == -signal.SIGKILL, point
        assert attempt(recipe, out) == 0, points[point]
        print(
            "same" if outcome(out) == outcome("kill-none") else "DIFFERENT",
            "after a kill at",
            points[point],
            file=sys.stderr,
        )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
