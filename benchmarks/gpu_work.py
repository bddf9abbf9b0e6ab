"""`make bench-gpu-work`: the work that a GPU would do, counted on this CPU, in another commit over this checkout."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks import decoding, update_tokens

ROOT = Path(__file__).parents[1]
RELEASED = "e48ebf0"
CASES = {"decode_4090": ("qwen-gsm8k", "4090"), "decode_t4": ("phi4-aha", "t4")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", RELEASED, "kit", "recipes"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", scratch], input=archive, check=True)
        for key, (recipe, gpu) in CASES.items():
            theirs, ours = decoding.compare(recipe, gpu, Path(scratch), Path(scratch), options.steps)
            ratios[key] = theirs.iterations / ours.iterations
            print(
                f"{recipe} on a {gpu}, for each trained completion: {ours.iterations:.1f} decode iterations against "
                f"{theirs.iterations:.1f}, and {ours.tokens:.0f} tokens read against {theirs.tokens:.0f}. "
                f"Replies are {ours.length:.0f} tokens against {theirs.length:.0f}, and {ours.age:.1f} steps old.",
                flush=True,
            )
    ratios["update_tokens"] = update_tokens.ratio()
    print(", ".join(f"{key}: {ratio:.2f}x fewer" for key, ratio in ratios.items()))
    if options.json:
        print(json.dumps({key: round(ratio, 2) for key, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
