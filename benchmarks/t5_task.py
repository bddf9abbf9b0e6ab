"""t5-summary on generated articles, small enough for a CPU: `kit train benchmarks/t5_task.py`."""

import random

from kit import Data, load_recipe

NAMES = ["Anna", "Boris", "Chloe", "David", "Emma", "Felix", "Grace", "Henry", "Irene", "Jack"]
THINGS = ["bicycle", "piano", "camera", "boat", "laptop", "horse", "guitar", "tent"]
CITIES = ["Paris", "Oslo", "Lima", "Cairo", "Tokyo", "Rome", "Dublin", "Madrid"]
ASIDES = ["It rained all morning.", "The trains were late.", "The streets were crowded.", "Prices had risen again."]


def articles(count: int) -> list[dict[str, str]]:
    pick, rows = random.Random(0), []
    for _ in range(count):
        name, thing, city = pick.choice(NAMES), pick.choice(THINGS), pick.choice(CITIES)
        first, second = pick.sample(ASIDES, 2)
        article = f"{name} travelled to {city}. {first} There {name} bought a {thing}. {second}"
        rows.append({"article": article, "highlights": f"{name} bought a {thing} in {city}."})
    return rows


summary = load_recipe("t5-summary")
recipe = summary.replace(
    {"grpo.steps": 60, "grpo.max_prompt_tokens": 64, "grpo.max_new_tokens": 20, "grpo.learning_rate": 3e-4},
    data=Data(articles(500), template=summary.data.template, held_out=96),
)
