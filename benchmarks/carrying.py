"""`make bench-carrying`: the held-out score after equal steps, with and without carrying replies over."""

import argparse
import contextlib
import json
import re
import statistics
import sys
from pathlib import Path

import kit
from benchmarks import default_tasks


def to_the_reader(completion: str) -> float:
    """The share of sentences that address the reader, in a paragraph of 30 words or more that does not repeat."""
    words = re.findall(r"\w+", completion)
    return default_tasks.to_the_reader(completion, range(110)) * min(len(words) / 30, 1)


# A paragraph ends where the model chooses, so lengths are uneven.
paragraphs = default_tasks.essays.replace(
    {"rewards": [to_the_reader], "grpo.stop": "\n", "grpo.max_new_tokens": 128, "data.held_out": 32}
)


def result_of(steps_per_sample: int, seed: int, out: Path) -> tuple[float, float]:
    """The held-out score, and the trained replies' mean length. A run that is already in --out is not trained again."""
    folder, changes = out / f"{steps_per_sample}-{seed}", {"grpo.steps_per_sample": steps_per_sample, "grpo.seed": seed}
    if not (folder / "eval.json").exists():
        with contextlib.redirect_stdout(sys.stderr):
            kit.train(paragraphs.replace(changes), folder, resume=True, check=False)
    record, metrics = json.loads((folder / "eval.json").read_text()), kit.Run(folder).metrics
    change = record["overall"][record["headline"]]
    length, age = (statistics.fmean(line[key] for line in metrics) for key in ("length", "token_age"))
    print(
        f"steps_per_sample={steps_per_sample}, seed {seed}: {change['before']:.2f} to {change['after']:.2f}, on "
        f"replies of {length:.0f} tokens, {age:.1f} steps old",
        flush=True,
    )
    return change["after"], length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps-per-sample", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--out", type=Path, default=Path("runs/bench-carrying"), help="empty it to measure afresh")
    options = parser.parse_args()
    for depth in options.steps_per_sample:
        scores, lengths = zip(*(result_of(depth, seed, options.out) for seed in options.seeds), strict=True)
        print(
            f"steps_per_sample={depth}: {statistics.fmean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f}), "
            f"on replies of {statistics.fmean(lengths):.0f} tokens"
        )


if __name__ == "__main__":
    main()
