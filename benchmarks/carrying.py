"""`make bench-carrying`: the held-out score after equal steps, with and without carrying replies over."""

import argparse
import contextlib
import itertools
import json
import re
import statistics
import sys
from pathlib import Path

import kit
from benchmarks import default_tasks


def plain_words(completion: str) -> float:
    """The share of a paragraph's words that are short, if it has 30 or more and does not repeat itself."""
    words = re.findall(r"[a-z]+", completion.lower())
    pairs = list(itertools.pairwise(words))
    return sum(len(word) <= 4 for word in words) / max(len(words), 30) * len(set(pairs)) / max(len(pairs), 1)


# A paragraph ends where the model chooses, so lengths are uneven.
paragraphs = default_tasks.essays.replace(
    {"rewards": [plain_words], "grpo.stop": "\n", "grpo.max_new_tokens": 128, "data.held_out": 32}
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
