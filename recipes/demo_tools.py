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


def worked(a: int, b: int) -> dict:
    """A small sum. It shows how a call is written, and nothing about products."""
    call = {"name": "calculator", "arguments": {"expression": f"{a} + {b}"}}
    turns = [
        {"role": "user", "content": f"What is {a} plus {b}?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(a + b)},
        {"role": "assistant", "content": f"<answer>{a + b}</answer>"},
    ]
    return {"messages": turns}


recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(products(1000), system="End with <answer>the number</answer>.", held_out=64),
    tools=[calculator],
    rewards=[rewards.correctness()],
    warm_start=WarmStart(
        data=Data([worked(a, b) for a in range(2, 99, 7) for b in range(3, 99, 11)]),
        steps=9,
        batch_size=4,
        learning_rate=1e-3,
    ),
    grpo=GRPO(
        steps=20,
        group_size=8,
        prompts_per_step=3,
        max_prompt_tokens=224,
        max_new_tokens=112,
        max_turns=2,
        learning_rate=2e-4,
        warmup_steps=2,
    ),
)
