"""Teach Qwen2.5-3B to search: reach a target from three or four numbers."""

import random

from kit import GRPO, Data, Lora, Model, Recipe, rewards

bundle = rewards.bundles.format(["think", "answer"])


def puzzles(count: int) -> list[dict]:
    """Each is built from its solution, so each can be solved."""
    pick, rows = random.Random(0), {}
    while len(rows) < count:
        value, *rest = numbers = [pick.randint(1, 99) for _ in range(pick.choice([3, 4]))]
        solution = str(value)
        for number in rest:
            results = {"+": value + number, "-": value - number, "*": value * number}
            results |= {"/": value // number} if value % number == 0 else {}
            sign = pick.choice(list(results))
            value, solution = results[sign], f"({solution} {sign} {number})"
        if 10 <= value <= 100:
            numbers.sort()  # or their order would hint at the solution
            prompt = f"Make {value} from {numbers}."
            rows[prompt] = {"prompt": prompt, "nums": numbers, "target": value, "equation": solution[1:-1]}
    return list(rows.values())


recipe = Recipe(
    model=Model("Qwen/Qwen2.5-3B-Instruct", bits=4, lora=Lora(rank=32)),
    data=Data(
        puzzles(5000),
        template="{prompt} Use each number once, with + - * / and brackets. Answer with the expression alone.",
        good_reply=lambda row: bundle.layout.reply("Try a few.\nThis one works.", row["equation"]),
    ),
    rewards=[*bundle, (rewards.countdown(), 3.0)],
    grpo=GRPO(steps=400, group_size=8, prompts_per_step=4, max_prompt_tokens=160, max_new_tokens=768),
)
