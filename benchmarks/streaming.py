"""`make bench-streaming`: a step whose tools or rewards wait, in this checkout and in another commit.

Each side runs this file in a process of its own, with its own `kit`, and uses only the public API.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import kit

ROOT = Path(__file__).parents[1]
EPISODES, TURNS, SLOW_SECONDS, QUICK_SECONDS = 8, 5, 2.0, 0.05
TOPICS = "rain tea maps owls glass salt bridges bread clocks wool ships chess".split()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Waiting:
    """At each turn a different one of a step's episodes waits long for its answer."""

    numbers = itertools.count()

    def step(self, reply: str) -> str:
        if not hasattr(self, "number"):
            self.number, self.turns = next(self.numbers) % EPISODES, itertools.count()
        time.sleep(SLOW_SECONDS if next(self.turns) == self.number else QUICK_SECONDS)
        return "Go on."

    def get_reward(self) -> float:
        return self.number


def steps_of(recipe: kit.Recipe) -> list[dict[str, Any]]:
    """Without the first, which warms the libraries up."""
    with tempfile.TemporaryDirectory() as scratch:
        return kit.train(recipe, Path(scratch, "run"), check=False).metrics[1:]


def slow_tools(model: str, steps: int) -> float:
    grpo = kit.GRPO(
        steps=steps + 1,
        group_size=EPISODES,
        prompts_per_step=1,
        max_turns=TURNS,
        max_new_tokens=400,
        stop=tuple("abcdefghijklmnopqrstuvwxyz"),
    )
    data = kit.Data([{"prompt": "Say something."}], held_out=0)
    recipe = kit.Recipe(model=kit.Model(model, bits=16), data=data, environment=Waiting, grpo=grpo)
    return statistics.median(line["seconds"] for line in steps_of(recipe))


def slow_reward(model: str, steps: int) -> float:
    """The share of a reward's wait that is hidden, where in each step it waits as long as sampling takes."""
    grpo = kit.GRPO(steps=steps + 1, group_size=4, prompts_per_step=4, max_new_tokens=128)
    data = kit.Data([f"Say one thing about {topic}." for topic in TOPICS], held_out=0)

    def rounds(seconds: float) -> list[float]:
        def waits(completion: str) -> float:
            time.sleep(seconds / (grpo.group_size * grpo.prompts_per_step))
            return 0.0  # every group ties, so both runs sample the same replies

        recipe = kit.Recipe(model=kit.Model(model, bits=16), data=data, rewards=[waits], grpo=grpo)
        return [line["sample_seconds"] + line["score_seconds"] for line in steps_of(recipe)]

    sampling = statistics.fmean(rounds(0))
    return 1 - (statistics.fmean(rounds(sampling)) - sampling) / sampling


def side(source: Path, tiny_model: str, model: str, steps: int) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, "--side", tiny_model, "--model", model, "--steps", str(steps)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="e48ebf0", help="a commit")
    parser.add_argument("--model", default=REAL_MODEL, help="for the reward that waits")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        figures = {"step": slow_tools(args.side, args.steps), "hidden": slow_reward(args.model, args.steps)}
        print(json.dumps(figures))
        return

    from tests.support import tiny

    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", args.against, "kit"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", scratch], input=archive, check=True)
        model = tiny.decoder(f"{scratch}/model")
        theirs, ours = (side(source, model, args.model, args.steps) for source in (Path(scratch), ROOT))
    print(
        f"Slow tools: a step takes {ours['step']:.2f} s against {theirs['step']:.2f} s in {args.against}, or "
        f"{theirs['step'] / ours['step']:.2f}x faster.\n"
        f"A slow reward: {ours['hidden']:.0%} of its wait is hidden, against {theirs['hidden']:.0%}."
    )


if __name__ == "__main__":
    main()
