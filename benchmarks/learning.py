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


def races(side: str, rate: list[str], options: argparse.Namespace) -> list[Race]:
    settings, found = [*options.settings, *(f"grpo.learning_rate={each}" for each in rate)], []
    for seed in options.seeds:
        job = vars(options) | {"side": side, "seed": seed, "settings": settings}
        found.append(Race(**sides.in_new_process("benchmarks.learning", job)))
        print(f"{' at '.join([side, *rate])}, seed {seed}: {found[-1]}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="demo")
    parser.add_argument("--target", type=float, default=0.4, help="held-out accuracy")
    parser.add_argument("--every", type=int, default=1, help="steps between evaluations")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", action="append", default=[], dest="settings", help="as for `kit train`")
    parser.add_argument("--plain-rates", nargs="+", default=["3e-4", "1e-3", "3e-3"], help="the best one counts")
    options = parser.parse_args()
    ours, plain = races("kit", [], options), [races("plain script", [rate], options) for rate in options.plain_rates]
    arrived = [each for each in plain if all(race.has_arrived for race in each)]
    if not (arrived and all(race.has_arrived for race in ours)):
        sys.exit(f"A side never reached {options.target:.0%} on every seed, so there is no median.")
    best = min(arrived, key=lambda each: statistics.median(race.seconds for race in each))
    clock, cpu = (
        statistics.median(getattr(a, name) / getattr(b, name) for a, b in zip(best, ours, strict=True))
        for name in ("seconds", "cpu_seconds")
    )
    print(
        f"The kit reaches {options.target:.0%} {clock:.2f}x sooner, and in {cpu:.2f}x less CPU time, than the plain "
        f"script at {options.plain_rates[plain.index(best)]} (medians of {len(ours)} seeds)."
    )


if __name__ == "__main__":
    main()
