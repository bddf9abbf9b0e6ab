"""A task of which a quarter can be learnt: the model always gets one quarter right, and half of it wrong.

No column says which a row is. The held-out prompts are all of the kind that can be learnt, in other words.
"""

import random
import re

from kit import GRPO, Data, Lora, Model, Recipe

ROWS = 64
THINGS = "soup room staff film hotel bread music service coffee book".split()
WORDS = {
    "good": "great tasty lovely superb fresh friendly perfect clean warm pleasant brilliant charming delightful "
    "excellent wonderful amazing cosy generous splendid flawless".split(),
    "bad": "awful stale rude dreadful bland dirty boring terrible noisy slow horrible greasy dull disgusting "
    "poor nasty useless broken filthy miserable".split(),
}
_pick = random.Random(0)


def reviews(count: int, words: slice) -> list[dict[str, str]]:
    rows = []
    for answer, adjectives in WORDS.items():
        texts = [f"The {thing} was {adjective}:" for thing in THINGS for adjective in adjectives[words]]
        prompts = [f"Nice view: good\nCold tea: bad\n{text}" for text in _pick.sample(texts, count // 2)]
        rows += [{"prompt": prompt, "answer": answer} for prompt in prompts]
    return rows


def counting(count: int) -> list[dict[str, str]]:
    starts = _pick.sample([n for n in range(10, 100) if n % 10 < 3], count)  # so that none crosses a ten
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
        reviews(ROWS // 4, slice(0, None, 2)) + counting(ROWS // 4) + products(ROWS // 2),
        held_out_source=reviews(48, slice(1, None, 2)),
    ),
    rewards=[first_word],
    grpo=GRPO(
        steps=400,
        group_size=16,
        prompts_per_step=2,
        max_prompt_tokens=32,
        max_new_tokens=5,
        temperature=0.7,
        learning_rate=2e-4,  # at twice this, uniform can collapse to one answer, which would flatter the others
        lr_scheduler_type="constant",
        warmup_steps=0,
    ),
)
