"""`python_tests` against one plain Python process for each completion, on a HumanEval file's own solutions."""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit import rewards
from kit.support.env_vars import CORES


def plain(row: dict[str, str]) -> bool:
    program = f"{row['prompt']}{row['canonical_solution']}\n{row['test']}\ncheck({row['entry_point']})"
    return not subprocess.run([sys.executable, "-I", "-c", program], capture_output=True).returncode


def main(file: str) -> None:
    rows = [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]
    columns = {name: [row[name] for row in rows] for name in ("test", "entry_point")}
    replies = [f"```python\n{row['prompt']}{row['canonical_solution']}\n```" for row in rows]
    reward, ratios = rewards.python_tests(), []
    for _ in range(5):
        started = time.perf_counter()
        with ThreadPoolExecutor(CORES) as pool:
            expected = sum(pool.map(plain, rows))
        between = time.perf_counter()
        scores = reward([row["prompt"] for row in rows], replies, **columns)
        ratios.append((between - started) / (time.perf_counter() - between))
    print(f"Of {len(rows)}: {scores.count(1)} pass in the sandbox, and {expected} in plain Python.")
    print(f"The sandbox is {statistics.median(ratios):.2f} times as fast, with {CORES} at a time on both sides.")


if __name__ == "__main__":
    main(sys.argv[1])
