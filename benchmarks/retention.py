"""`make bench-retention`: what measuring forgetting costs, what it tells apart, and whether its remedies work."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import kit
from benchmarks import sides
from kit.commands.train.forgetting import Forgetting
from kit.runs.folder import RunFolder

SMALL = {"data.held_out": 32}
TAUGHT = SMALL | {"data.system": "", "warm_start.steps": 30, "warm_start.learning_rate": 3e-3, "grpo.steps": 1}
MARKED = {"data.system": "Reply with the number only."}  # as the demo has
HOT = SMALL | {"grpo.steps": 16, "grpo.learning_rate": 3e-3}
RUNS: dict[str, dict[str, Any]] = {
    "demo": {},
    "barely-moved": SMALL | {"grpo.steps": 2, "grpo.learning_rate": 1e-5},
    "overtaught": TAUGHT,
    "overtaught-with-system": TAUGHT | MARKED,
    "overtaught-lower-rate": TAUGHT | {"warm_start.learning_rate": 3e-4},
    "overtaught-with-both": TAUGHT | MARKED | {"warm_start.learning_rate": 3e-4},
    "hot": HOT,
    "hot-lower-rate": HOT | {"grpo.learning_rate": 3e-4},
}


def work(text: str) -> None:
    job, spent = json.loads(text), []

    def timed(method: Any) -> Any:
        def call(*arguments: Any) -> None:
            began = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - began)

        return call

    Forgetting.begin, Forgetting.end = timed(Forgetting.begin), timed(Forgetting.end)
    run = kit.train(kit.load_recipe("demo", job["changes"]), job["out"], check=False)
    sides.hand_back({"seconds": sum(spent), "whole": RunFolder(run.path).info().clock.seconds})


def measure(name: str, seed: int, out: Path) -> None:
    job = {"changes": RUNS[name] | {"grpo.seed": seed}, "out": str(out)}
    cost, record = sides.in_new_process("benchmarks.retention", job), kit.Run(out).evaluation.record
    task, kept = record["overall"]["strict_accuracy"], record["retention"]
    numbers = statistics.fmean([change["after"].strip().isdecimal() for change in kept["changed"]] or [0])
    print(
        f"{name}: the task went from {task['before']:.0%} to {task['after']:.0%}; general prompts from "
        f"{kept['before']:.0%} to {kept['after']:.0%} ({kept['gain_low']:+.2f} to {kept['gain_high']:+.2f}), "
        f"{kept['verdict']}; {numbers:.0%} of the most changed replies are a number. Measuring took "
        f"{cost['seconds']:.0f} s, which adds {cost['seconds'] / (cost['whole'] - cost['seconds']):.0%}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=kit.GRPO().seed)
    parser.add_argument("--out", help="keep the run folders here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.runs:
            measure(name, options.seed, Path(options.out or folder, name))


if __name__ == "__main__":
    main()
