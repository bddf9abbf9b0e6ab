"""`make bench-learning`: training time until the demo's held-out correctness reaches 40%."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from types import SimpleNamespace
from typing import Any

import kit
from benchmarks import sides
from kit.core.protocols import Decoding, Request
from kit.recipe import Recipe
from kit.recipe.files import parse_settings

TARGET = 0.4
EVERY = 2  # steps between evaluations, whose own time is not counted


def kit_side(recipe: Recipe) -> list[tuple[int, float, float]]:
    from kit.report.live import View

    points, seconds = [], 0.0

    def watch(_: View, metrics: dict[str, Any], sample: str = "") -> None:
        nonlocal seconds
        seconds += metrics["seconds"]
        if "held_out" in metrics:
            points.append((metrics["step"], seconds, metrics["held_out"]))
            if metrics["held_out"] >= TARGET:
                raise sides.Enough

    View.step = watch  # type: ignore[method-assign, assignment]
    with contextlib.suppress(sides.Enough):
        kit.train(recipe.replace({"eval.every": EVERY}), "run", check=False)
    return points


def baseline_side(recipe: Recipe) -> list[tuple[int, float, float]]:
    points, seconds, resumed = [], 0.0, 0.0

    def progress(step: int, loaded: Any) -> None:
        nonlocal seconds, resumed
        seconds += time.perf_counter() - resumed if step else 0
        if step and step % EVERY == 0:
            points.append((step, seconds, _accuracy(recipe, *loaded)))
            if points[-1][2] >= TARGET:
                raise sides.Enough
        resumed = time.perf_counter()

    with contextlib.suppress(sides.Enough):
        sides.run_baseline(recipe, progress=progress)
    return points


def _accuracy(recipe: Recipe, model: Any, prepared: Any) -> float:
    """With the kit's sampler, on the baseline's model as it is."""
    from kit.backends.memory import PeakMeter
    from kit.backends.sampling.in_process import InProcessSampler

    rows, chat, decoding = prepared.prompts.held_out, prepared.chat, Decoding.of(recipe.grpo, 0)
    policy: Any = SimpleNamespace(network=model, stop_ids=chat.stop_ids, memory=PeakMeter(model.device))
    requests = [Request(chat.encode(row["prompt"]), decoding.max_new_tokens) for row in rows]
    samples = InProcessSampler(policy, prepared.plan.budget.setup).sample(requests, decoding, 0)
    texts, golds = [chat.decode(sample.ids) for sample in samples], [row["answer"] for row in rows]
    return statistics.fmean(kit.rewards.correctness(bare=True)(completions=texts, answer=golds))


def work(text: str) -> None:
    job = json.loads(text)
    recipe = kit.load_recipe("demo", {"grpo.seed": job["seed"], **parse_settings(job["settings"])})
    sides.hand_back((kit_side if job["side"] == "kit" else baseline_side)(recipe))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", action="append", default=[], dest="settings", help="as for `kit train`")
    options = parser.parse_args()
    ratios = []
    for seed in options.seeds:
        times = {}
        for side in ("baseline", "kit"):
            job = {"side": side, "seed": seed, "settings": options.settings}
            step, seconds, accuracy = sides.in_new_process("benchmarks.learning", job)[-1]
            times[side] = seconds if accuracy >= TARGET else None
            print(f"seed {seed}, {side}: {accuracy:.0%} after {step} steps and {seconds:.0f} s", flush=True)
        if times["baseline"] and times["kit"]:
            ratios.append(times["baseline"] / times["kit"])
    if len(ratios) < len(options.seeds):
        sys.exit(f"A run never reached {TARGET:.0%}, so there is no median.")
    print(f"The kit reaches {TARGET:.0%} {statistics.median(ratios):.2f}x sooner (median of {len(ratios)} seeds).")


if __name__ == "__main__":
    main()
