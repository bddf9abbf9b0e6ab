"""`make bench-selection`: what each way of choosing prompts samples, and takes, to reach one held-out score."""

import argparse
import contextlib
import json
import math
import statistics
import sys
import tempfile
from typing import Any

from benchmarks import mixed_task, sides
from benchmarks.to_a_score import Race, on_the_kit, on_the_plain_script
from kit.commands.preflight import Prepared
from kit.recipe.loading import parse_settings

TARGET = 0.8  # beyond it the training prompts are solved, and far more than three quarters tie
PATIENCE = 5  # a side gives up after this many times what "learnable" took
MOST_SECONDS = 600  # for "learnable" itself
PLAIN = "plain script"
SIDES = {
    "learnable": {"grpo.select": "learnable"},
    "uniform": {},
    "resample_tied": {"grpo.resample_tied": 4},
    PLAIN: {},
}


def chance_of_the_gold(model: Any, prepared: Prepared) -> float:
    """That a reply at temperature 1 begins with it, as a mean over the held-out prompts. It has no sampling noise."""
    import torch

    from kit.backends.learning.prefix_tree import LogProbs, Pair

    chat, rows = prepared.chat, prepared.prompts.held_out
    assert chat.backend
    pairs = [Pair(chat.encode(row["prompt"]), chat.backend.encode(f" {row['answer']}").ids) for row in rows]
    with torch.no_grad():
        log_probs, _ = LogProbs(model, sides.as_policy(model, prepared).images)(pairs, 1.0)
    return statistics.fmean(math.exp(each.sum()) for each in log_probs.split([len(pair.ids) for pair in pairs]))


def races_of(seed: int, names: list[str], changes: dict[str, Any], target: float) -> dict[str, Race]:
    races: dict[str, Race] = {}
    for name in names:
        recipe = mixed_task.recipe.replace(changes | SIDES[name] | {"grpo.seed": seed})
        race = Race(target, most_seconds=PATIENCE * races["learnable"].seconds if races else MOST_SECONDS)
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.chdir(scratch),
            contextlib.redirect_stdout(sys.stderr),
        ):
            races[name] = (on_the_plain_script if name == PLAIN else on_the_kit)(recipe, chance_of_the_gold, race)
        print(f"seed {seed}, {name}: {race}", flush=True)
    if not races["learnable"].has_arrived:
        sys.exit(f"With seed {seed}, learnable never reached {target:.0%}, so there is no ratio.")
    return races


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--target", type=float, default=TARGET)
    parser.add_argument("--set", action="append", default=[], dest="settings", help="for every side")
    parser.add_argument("--no-plain", action="store_true", help="leave out the plain script, which takes longest")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    names = [name for name in SIDES if not (options.no_plain and name == PLAIN)]
    seeds = [races_of(seed, names, parse_settings(options.settings), options.target) for seed in options.seeds]

    def median(name: str, figure: str) -> float:
        return statistics.median(getattr(races[name], figure) for races in seeds)

    def ratio(others: list[str], figure: str) -> float:
        return round(min(median(name, figure) for name in others) / median("learnable", figure), 2)

    rivals = ["uniform", "resample_tied"]
    result = {"fewer_samples": ratio(rivals, "completions"), "sooner": ratio(rivals, "seconds")}
    tied = statistics.fmean(share for races in seeds for share in races["uniform"].tied)
    print(f"{tied:.0%} of uniform's groups tied. A side that gave up counts with what it had taken by then.")
    print(f"Against the better rival: {result['fewer_samples']}x fewer completions, and {result['sooner']}x sooner.")
    if PLAIN in names:
        print(f"Against the plain script: {ratio([PLAIN], 'seconds')}x sooner.")
    if options.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
