"""`make bench-learning` and `make bench-gsm8k`: training time to a held-out score, against the plain script."""

import argparse
import dataclasses
import json
import statistics
import sys
from typing import Any

import kit
from benchmarks import sides
from benchmarks.to_a_score import Race, on_the_kit, on_the_plain_script
from kit.commands.preflight import Prepared
from kit.core.protocols import SamplingParams
from kit.recipe.loading import parse_settings
from kit.rollouts.collector import sample_all

SIDES = {"plain script": on_the_plain_script, "kit": on_the_kit}


def accuracy(model: Any, prepared: Prepared) -> float:
    """Of greedy replies, from the same sampler on both sides."""
    rows, chat, plan = prepared.prompts.held_out, prepared.chat, prepared.plan
    policy = sides.as_policy(model, prepared)
    sampler, params = plan.backend.sampler(policy, plan.budget.setup), SamplingParams.of(prepared.recipe.grpo, 0)
    samples = sample_all(sampler, [chat.encode(row["prompt"]) for row in rows], params, 0)
    texts, golds = [chat.decode(sample.ids) for sample in samples], [row["answer"] for row in rows]
    return statistics.fmean(kit.rewards.correctness(bare=True)(completions=texts, answer=golds))


def work(text: str) -> None:
    job = json.loads(text)
    recipe = kit.load_recipe(job["recipe"], {"grpo.seed": job["seed"], **parse_settings(job["settings"])})
    sides.hand_back(dataclasses.asdict(SIDES[job["side"]](recipe, accuracy, Race(job["target"], job["every"]))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="demo")
    parser.add_argument("--target", type=float, default=0.4, help="held-out accuracy")
    parser.add_argument("--every", type=int, default=2, help="steps between evaluations")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", action="append", default=[], dest="settings", help="as for `kit train`")
    options = parser.parse_args()
    ratios = []
    for seed in options.seeds:
        races = []
        for side in SIDES:
            races.append(
                Race(**sides.in_new_process("benchmarks.learning", vars(options) | {"side": side, "seed": seed}))
            )
            print(f"seed {seed}, {side}: {races[-1]}", flush=True)
        plain, ours = races
        if plain.has_arrived and ours.has_arrived:
            ratios.append(plain.seconds / ours.seconds)
    if len(ratios) < len(options.seeds):
        sys.exit(f"A run never reached {options.target:.0%}, so there is no median.")
    print(
        f"The kit reaches {options.target:.0%} {statistics.median(ratios):.2f}x sooner (median of {len(ratios)} seeds)."
    )


if __name__ == "__main__":
    main()
