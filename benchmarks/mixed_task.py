"""A task of which a quarter can be learnt: the model always gets one quarter right, and half of it wrong.

No column says which a row is. The held-out prompts are all of the kind that can be learnt, in other words.
"""

import random
import re

from kit import GRPO, Data, Lora, Model, Recipe

ROWS = 80
_pick = random.Random(0)


def parities(tens: tuple[int, ...]) -> list[dict[str, str]]:
    numbers = [10 * ten + unit for ten in tens for unit in range(10)]
    return [{"prompt": f"7: odd\n4: even\n{n}:", "answer": "odd" if n % 2 else "even"} for n in numbers]


def counting(count: int) -> list[dict[str, str]]:
    starts = _pick.sample(range(10, 90), count)
    return [{"prompt": " ".join(str(start + i) for i in range(7)), "answer": str(start + 7)} for start in starts]


def products(count: int) -> list[dict[str, str]]:
    pairs = [(_pick.randint(37, 97), _pick.randint(113, 197)) for _ in range(count)]
    return [{"prompt": f"The product of {a} and {b} is", "answer": str(a * b)} for a, b in pairs]


def first_word(completion: str, answer: str) -> float:
    return float(re.findall(r"\w+", completion)[:1] == [answer])


recipe = Recipe(
    model=Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        bits=16,
        lora=Lora(rank=16, alpha=32),
        chat_template="{{ messages[-1].content }}",
    ),
    data=Data(
        parities((3, 6)) + counting(ROWS // 4) + products(ROWS // 2),
        held_out_source=parities((2, 5, 7, 8)),
    ),
    rewards=[first_word],
    grpo=GRPO(
        steps=400,
        group_size=16,
        prompts_per_step=2,
        max_prompt_tokens=32,
        max_new_tokens=3,
        temperature=0.7,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        warmup_steps=0,
    ),
)
