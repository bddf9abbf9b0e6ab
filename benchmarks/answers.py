"""The answer checker against math-verify, on GSM8K solutions with OpenAI's correctness labels."""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path

from math_verify import parse, verify

from kit import rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="example_model_solutions.jsonl from openai/grade-school-math")
    rows = [json.loads(line) for line in parser.parse_args().file.read_text(encoding="utf-8").splitlines()]
    graded = [(entry, row["ground_truth"]) for row in rows for entry in row.values() if isinstance(entry, dict)]
    texts = [re.sub(r"(?m)^A: ", "#### ", entry["solution"]) for entry, _ in graded]
    golds = [truth.rpartition("A: ")[2] for _, truth in graded]

    def measure(name: str, check: Callable[[], list]) -> float:
        started = time.perf_counter()
        verdicts = check()
        rate = len(texts) / (time.perf_counter() - started)
        wrong = sum(bool(verdict) != entry["is_correct"] for verdict, (entry, _) in zip(verdicts, graded, strict=True))
        print(f"{name}: {wrong} of {len(texts)} disagree with the labels; {rate:,.0f} a second")
        return rate

    ours = measure("kit", lambda: rewards.correctness()(completions=texts, answer=golds))
    theirs = measure("math-verify", lambda: [verify(parse(g), parse(t)) for t, g in zip(texts, golds, strict=True)])
    print(f"{ours / theirs:.0f} times math-verify's rate")


if __name__ == "__main__":
    main()
