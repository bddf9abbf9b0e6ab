"""`make bench-endpoint`: a step of 64 episodes of one game, played as a class and by an agent on the OpenAI client."""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import openai

import kit
from benchmarks.default_tasks import Doors, game

SHARED = openai.OpenAI(base_url="http://127.0.0.1", api_key="unset")


def agent(base_url: str, api_key: str, model: str, messages: list[dict], seed: int) -> float:
    client = SHARED.with_options(base_url=base_url, api_key=api_key)
    return played(client, model, messages, seed)


def with_a_new_client(base_url: str, api_key: str, model: str, messages: list[dict], seed: int) -> float:
    return played(openai.OpenAI(base_url=base_url, api_key=api_key), model, messages, seed)


def played(client: openai.OpenAI, model: str, messages: list[dict], seed: int) -> float:
    doors = Doors()
    messages, said = messages[:1], doors.reset(seed)
    while said is not None:
        messages.append({"role": "user", "content": said})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content or ""
        messages.append({"role": "assistant", "content": reply})
        said = doors.step(reply)
    return doors.get_reward()


def steps_of(fields: dict, steps: int) -> tuple[float, float, int]:
    """A step's seconds and CPU seconds, without the first step; and the tokens that were sampled."""
    marks = []

    def clock(completions: list) -> list[float]:
        marks.append((time.perf_counter(), time.process_time()))
        return [0.0] * len(completions)

    rows = [{"prompt": "" if "environment" in fields else f"Game {seed}", "seed": seed} for seed in range(64)]
    data = kit.Data(rows, system=game.data.system, held_out=0, shuffle=False)
    grpo = game.grpo.replace(steps=steps + 1, prompts_per_step=8, learning_rate=1e-5)
    recipe = kit.Recipe(model=game.model, data=data, rewards=[clock], grpo=grpo, **fields)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        metrics = kit.train(recipe, Path(scratch, "run"), check=False).metrics
    wall, cpu = (statistics.fmean(b - a for a, b in itertools.pairwise(each)) for each in zip(*marks, strict=True))
    return wall, cpu, sum(line["sampled_tokens"] for line in metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--new-clients", action="store_true", help="make a client for each episode")
    options = parser.parse_args()
    steps, playing = options.steps, with_a_new_client if options.new_clients else agent
    sides = {"a class": steps_of({"environment": Doors}, steps), "an agent": steps_of({"agent": playing}, steps)}
    for name, (wall, cpu, tokens) in sides.items():
        print(f"As {name}: {wall:.1f} s a step, {cpu:.1f} s of CPU; {tokens:,} tokens sampled.")
    theirs, ours = sides.values()
    print(f"The agent adds {ours[0] / theirs[0] - 1:.1%} to a step, and {ours[1] / theirs[1] - 1:.1%} to its CPU time.")


if __name__ == "__main__":
    main()
