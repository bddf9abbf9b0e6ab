"""Preparing 100,000 rows against 10,000: time, and the memory that Python holds."""

import json
import tempfile
import time
from pathlib import Path

import psutil

import kit
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat


def main() -> None:
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1_000, 10_000, 100_000):  # the first warms up
            file = Path(scratch, f"{count}.jsonl")
            with file.open("w") as out:
                for i in range(count):
                    question = f"A shelf holds {i} books, and 7 more arrive each day. " * 4
                    print(json.dumps({"question": question, "answer": f"So.\n#### {i}"}), file=out)
            recipe = kit.load_recipe("demo", {"data.source": file, "grpo.max_prompt_tokens": 256})
            chat, memory = ChatFormat.load(recipe.model.name), psutil.Process().memory_info().rss
            started = time.perf_counter()
            prompts = Prompts(recipe, chat)
            seconds[count] = time.perf_counter() - started
            grown = (psutil.Process().memory_info().rss - memory) / 2**20
            print(f"{prompts.training_size:>7,} rows: {seconds[count]:.2f} s, {grown:+.0f} MiB")
    print(f"100,000 rows take {seconds[100_000] / seconds[10_000]:.1f} times as long as 10,000")


if __name__ == "__main__":
    main()
