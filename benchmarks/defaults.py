"""`make bench-defaults`: the held-out gain of the default rate, over that of the best of three fixed rates."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

import kit
from benchmarks import default_tasks

SECOND_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FIXED_RATES = {
    "demo": [1e-4, 3e-4, 1e-3],
    "essays": [1e-3, 3e-3, 1e-2],
    "banking77": [3e-5, 1e-4, 3e-4],
    # The method was settled without the rest.
    "demo-extract": [1e-4, 3e-4, 1e-3],
    "game": [2e-4, 6e-4, 2e-3],
    "game-360m": [2e-4, 6e-4, 2e-3],
    "game-full": [1e-5, 3e-5, 1e-4],
}


def recipe_of(task: str, options: argparse.Namespace) -> kit.Recipe:
    if task == "banking77":
        file = options.out / "banking77.py"
        if not file.exists():
            new = ["new", "banking77", "--data", str(options.data.resolve()), "--model", default_tasks.SMALL.name]
            subprocess.run([sys.executable, "-m", "kit", *new], cwd=options.out, check=True, stdout=sys.stderr)
        return kit.load_recipe(file, {"grpo.hours": 0.5})
    game = default_tasks.game
    own = {
        "essays": default_tasks.essays,
        "game": game,
        "game-360m": game.replace({"model.name": SECOND_MODEL}),
        "game-full": game.replace({"model.lora": None}),
    }
    return own.get(task) or kit.load_recipe(task)


def gain_of(task: str, rate: float | str, seed: int, options: argparse.Namespace) -> float:
    """A run that is already in --out is not trained again."""
    folder = options.out / f"{task}-{rate}-{seed}"
    if not (folder / "eval.json").exists():
        recipe = recipe_of(task, options).replace({"grpo.learning_rate": rate, "grpo.seed": seed})
        with contextlib.redirect_stdout(sys.stderr):
            kit.train(recipe, folder, resume=True, check=False)
    record = json.loads((folder / "eval.json").read_text())
    change = record["overall"][record["headline"]]
    print(f"{task}, {rate}, seed {seed}: {change['before']:.2f} to {change['after']:.2f}", flush=True)
    return change["gain"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=FIXED_RATES, help="without it, all that have their data")
    parser.add_argument("--data", type=Path, help="Banking77's train.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/bench-defaults"), help="empty it to measure afresh")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    tasks = options.tasks or [task for task in FIXED_RATES if options.data or task != "banking77"]
    if "banking77" in tasks and not options.data:
        parser.error("banking77 needs --data")
    options.out.mkdir(parents=True, exist_ok=True)

    ratios, worse = [], 0
    for task in tasks:
        rates: list[float | str] = ["auto", *FIXED_RATES[task]]
        gains = {rate: [gain_of(task, rate, seed, options) for seed in options.seeds] for rate in rates}
        worse += sum(gain < 0 for gain in gains["auto"])
        auto, *fixed = map(statistics.fmean, gains.values())
        if max(fixed) <= 0:
            sys.exit(f"No fixed rate learnt {task}, so there is no ratio.")
        ratios.append(auto / max(fixed))
        print(f"{task}: {ratios[-1]:.2f} of the gain of the best fixed rate, {rates[1 + fixed.index(max(fixed))]}")
    result = {"mean": round(statistics.fmean(ratios), 3), "worst": round(min(ratios), 3)}
    print(f"The mean is {result['mean']}, and the worst {result['worst']}. {worse} default runs ended worse.")
    if options.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
