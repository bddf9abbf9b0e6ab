"""`python -m benchmarks.demo_settings`: the demo's final held-out correctness under each way of sampling."""

import argparse
import contextlib
import statistics
import sys
import tempfile

import kit
from benchmarks.learning import accuracy
from benchmarks.to_a_score import Race, on_the_kit

SETTINGS = {
    "as shipped": {},
    'select="learnable"': {"grpo.select": "learnable"},
    'steps_per_sample="auto"': {"grpo.steps_per_sample": "auto"},
    "that, with cispo": {"grpo.steps_per_sample": "auto", "grpo.loss_type": "cispo"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    scores: dict[str, list[float]] = {name: [] for name in SETTINGS}
    for seed in parser.parse_args().seeds:
        for name, changes in SETTINGS.items():
            recipe = kit.load_recipe("demo", changes | {"grpo.seed": seed})
            race = Race(target=float("inf"), every=recipe.grpo.steps)
            with tempfile.TemporaryDirectory() as run, contextlib.chdir(run), contextlib.redirect_stdout(sys.stderr):
                on_the_kit(recipe, accuracy, race)
            scores[name].append(race.score)
            tied, clipped = statistics.fmean(race.tied), statistics.fmean(race.clipped)
            said = f"{race.score:.0%}, {race.completions:,} completions, {race.seconds:.0f} s"
            print(
                f"seed {seed}, {name}: {said}; {tied:.0%} of groups tied, {clipped:.1%} of tokens clipped", flush=True
            )
    for name, values in scores.items():
        print(f"{name}: a mean of {statistics.fmean(values):.0%}, and a median of {statistics.median(values):.0%}")


if __name__ == "__main__":
    main()
