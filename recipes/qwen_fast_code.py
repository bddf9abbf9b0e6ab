"""Teach Qwen2.5-Coder-1.5B to multiply matrices quickly in plain Python. The sandbox times it."""

import functools
import itertools

import numpy as np

from kit import GRPO, Data, Eval, Lora, Model, Recipe, Sandbox, rewards

PROMPT = """Write the fastest Python function matmul(a, b) that you can, with the standard library alone.
a is {0} lists of {1} integers, and b is {1} lists of {2}. Each is between -99 and 99.
Return their product as a list of lists. Reply with one ```python block."""
PLAIN = """def matmul(a, b):
    return [[sum(row[k] * b[k][j] for k in range(len(b))) for j in range(len(b[0]))] for row in a]"""
MOST_SPEED = 10  # times the plain function's
sandbox = Sandbox(timeout=5)


def matrices(sizes):
    pick = np.random.default_rng(sizes)
    return pick.integers(-99, 100, sizes[:2]), pick.integers(-99, 100, sizes[1:])


def run(code, sizes):
    return sandbox.call(code, "matmul", *(matrix.tolist() for matrix in matrices(sizes)))


@functools.cache
def plain_seconds(*sizes):
    return run(PLAIN, sizes).cpu_seconds


def product(completion, sizes):
    """The result is checked, and the time is taken, where the model's code cannot reach either."""
    outcome = run(rewards.code_in(completion, "matmul"), sizes)
    if outcome.value != np.matmul(*matrices(sizes)).tolist():
        return {"right": 0.0, "speed": 0.0}
    return {"right": 1.0, "speed": min(plain_seconds(*sizes) / outcome.cpu_seconds / MOST_SPEED, 1.0)}


recipe = Recipe(
    model=Model("Qwen/Qwen2.5-Coder-1.5B-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(
        [
            {"prompt": PROMPT.format(*sizes), "sizes": sizes}
            for sizes in itertools.product(range(80, 150, 10), repeat=3)
        ],
        held_out=48,
        good_reply=lambda row: f"```python\n{PLAIN}\n```",
    ),
    rewards=[product],
    grpo=GRPO(steps=200, group_size=8, prompts_per_step=2, max_prompt_tokens=192, max_new_tokens=512),
    eval=Eval(metric="product/speed"),
)
