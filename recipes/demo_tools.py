"""Teach a tiny model to multiply three-digit numbers, by calling a calculator: minutes on a laptop's CPU."""

import operator
import random
import re

from kit import GRPO, Data, Lora, Model, Recipe, WarmStart, rewards

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> str:
    """Work out a sum.

    Args:
        expression: Two numbers and a sign.
    """
    match = re.fullmatch(r"\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*", expression)
    if not match:
        raise ValueError("give two whole numbers, with +, - or * between them")
    return str(OPERATIONS[match[2]](int(match[1]), int(match[3])))


def products(count: int) -> list[dict]:
    pick = random.Random(0)
    pairs = [(pick.randint(100, 999), pick.randint(100, 999)) for _ in range(count)]
    return [{"prompt": f"What is {a} times {b}?", "answer": a * b} for a, b in pairs]


def worked(a: int, b: int, with_a_call: bool) -> dict:
    call = {"name": "calculator", "arguments": {"expression": f"{a} + {b}"}}
    calling = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(a + b)},
    ]
    question = {"role": "user", "content": f"What is {a} plus {b}?"}
    answer = {"role": "assistant", "content": f"<answer>{a + b}</answer>"}
    return {"messages": [question, *calling, answer] if with_a_call else [question, answer]}


# Small sums, of which one in three shows how a call is written. That calling pays is left for GRPO to find.
SUMS = [worked(a, b, with_a_call=(a + b) % 3 == 0) for a in range(2, 99, 7) for b in range(3, 99, 11)]

recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(products(1000), system="End with <answer>the number</answer>.", held_out=64),
    tools=[calculator],
    rewards=[rewards.correctness()],
    warm_start=WarmStart(data=Data(SUMS), steps=16, batch_size=6),
    grpo=GRPO(
        steps=12,
        group_size=8,
        prompts_per_step=3,
        max_prompt_tokens=224,
        max_new_tokens=100,
        max_turns=2,
    ),
)
