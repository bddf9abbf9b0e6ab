"""`make bench`: the time and memory of a step, as ratios of paired runs."""

import argparse
import itertools
import json
import random
import resource
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks import sides
from kit import GRPO, Data, Model, Recipe, rewards
from kit.data.readers import sources

NEW_TOKENS, GROUP = 64, 8
PHASES = ("sampling", "scoring", "update", "step")
# For each kind of run, the measured steps: whether each has a tied group. A warm-up step comes first.
RUNS = {"beta 0": [False, True], "beta 0.04": [False]}
CASES = {
    "no group tied": ("beta 0", 0),
    "half tied": ("beta 0", 1),
    "beta 0.04": ("beta 0.04", 0),
}


def spread(completion_ids: list[list[int]], tied: list[bool], **_: Any) -> list[float]:
    """Ties exactly the groups that are marked, whatever the model writes."""
    return [0.0 if flat else float(i % GROUP) for i, flat in enumerate(tied)]


def word_problems() -> Any:
    """Stand-ins of GSM8K's usual length, for when no data is given."""
    pick = random.Random(0)
    while True:
        days = [f"On {day} she sells {pick.randint(3, 90)} more of them." for day in ("Monday", "Tuesday", "Friday")]
        opening = f"A baker makes {pick.randint(300, 900)} rolls at the start of each week."
        yield {"question": " ".join([opening, *days[: pick.randint(2, 3)], "How many rolls are left?"]), "answer": "1"}


def recipe_for(job: dict[str, Any]) -> Recipe:
    tied_steps = [False, *RUNS[job["run"]]]
    source = sources.read(Data(job["data"]), {"question"}, print) if job["data"] else word_problems()
    count = 2 * len(tied_steps)
    rows = itertools.islice(source, job["pair"] * count, (job["pair"] + 1) * count)
    bundle = rewards.bundles.correctness()
    return Recipe(
        model=Model(job["model"], bits=16),
        data=Data(
            [row | {"tied": tied_steps[i // 2] and i % 2 == 1} for i, row in enumerate(rows)], held_out=0, shuffle=False
        ),
        # The real rewards are computed, for their time, but weigh nothing.
        rewards=rewards.Bundle([spread, *((function, 0.0) for function in bundle.functions)], bundle.layout),
        grpo=GRPO(
            steps=len(tied_steps),
            group_size=GROUP,
            prompts_per_step=2,
            max_prompt_tokens=256,
            max_new_tokens=NEW_TOKENS,
            beta=0.04 if job["run"] == "beta 0.04" else 0.0,
            learning_rate=5e-6,  # fixed, as the plain script's is
            micro_batch=GROUP,
            steps_per_sample=1,
            seed=job["pair"],
        ),
    )


def work(text: str) -> None:
    job = json.loads(text)
    recipe = recipe_for(job)
    steps = sides.run_kit(recipe) if job["side"] == "kit" else sides.run_baseline(recipe, job["checkpointing"])

    import torch

    on_gpu = torch.cuda.is_available()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sides.hand_back({"steps": steps, "gib": peak / 2**30})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a GSM8K file; without it, generated problems of that length")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--only", choices=RUNS, help="one kind of run")
    parser.add_argument(
        "--baseline-checkpointing",
        action="store_true",
        dest="checkpointing",
        help="give the baseline gradient checkpointing",
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    results: dict[tuple[str, str], list[Any]] = {}
    for pair, run in itertools.product(range(options.pairs), [options.only] if options.only else RUNS):
        for side in ("baseline", "kit")[:: -1 if pair % 2 else 1]:
            print(f"pair {pair + 1} of {options.pairs}, {run}: {side}", file=sys.stderr)
            job = {"side": side, "run": run, "pair": pair, "model": options.model}
            job["checkpointing"] = options.checkpointing
            job["data"] = options.data and str(options.data.resolve())
            results.setdefault((run, side), []).append(sides.in_new_process("benchmarks.step", job))

    def medians(run: str, value: Any) -> tuple[float, float, float]:
        baseline, ours = ([value(result) for result in results[run, side]] for side in ("baseline", "kit"))
        return (
            statistics.median(baseline),
            statistics.median(ours),
            statistics.median(p / k for p, k in zip(baseline, ours, strict=True)),
        )

    ratios = {}
    print(f"Prompts: {options.data or 'generated word problems'}. Seconds, as baseline / kit = speed-up.")
    for case, (run, index) in CASES.items():
        if (run, "kit") in results:
            for phase in PHASES:
                baseline, ours, ratios[case, phase] = medians(run, lambda r, i=index, p=phase: r["steps"][i][p])
                print(f"{case:32} {phase:9} {baseline:8.3f} / {ours:7.3f} = {ratios[case, phase]:.2f}x")
    memory_ratio = None
    if ("beta 0", "kit") in results:
        baseline, ours, ratio = medians("beta 0", lambda result: result["gib"])
        memory_ratio = 1 / ratio
        steps = [step for result in results["beta 0", "kit"] for step in result["steps"]]
        own = statistics.median(1 - sum(step[phase] for phase in PHASES[:3]) / step["step"] for step in steps)
        print(f"Peak memory: the kit's {ours:.2f} GiB is {memory_ratio:.2f} of the baseline's {baseline:.2f} GiB.")
        print(f"The kit's logging, checks and display: {own:.2%} of a step.")
    if options.json:
        speedup = {
            "step": ratios.get(("no group tied", "step")),
            "step_half_tied": ratios.get(("half tied", "step")),
            "update_half_tied": ratios.get(("half tied", "update")),
        }
        print(json.dumps({"speedup": speedup, "memory_ratio": memory_ratio}))


if __name__ == "__main__":
    main()
