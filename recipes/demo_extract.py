"""Teach a tiny model to turn a note into JSON: minutes on a laptop's CPU."""

import random

from kit import GRPO, Data, Lora, Model, Recipe, rewards

NAMES = "Ana Ben Chloe Dev Elena Femi Grace Hugo Iris Jon Kira Luis Mei Noor Omar Priya Rosa Sam Tara Yuki".split()
CITIES = "Lima Oslo Cairo Paris Tokyo Dublin Nairobi Boston Madrid Sydney Delhi Berlin".split()
NOTES = [
    "{name}, {age}, has just moved to {city}.",
    "I met {name} in {city} last week, who is {age} now.",
    "At {age}, {name} still lives in {city}.",
    "Our new colleague in {city} is {name}, aged {age}.",
]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}


def notes(count: int) -> list[dict]:
    pick, rows = random.Random(0), []
    for _ in range(count):
        person = {"name": pick.choice(NAMES), "age": pick.randint(19, 79), "city": pick.choice(CITIES)}
        rows.append({"prompt": pick.choice(NOTES).format(**person), "answer": person})
    return rows


recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(notes(400), system="Reply with a JSON object that has the keys name, age and city.", held_out=64),
    rewards=[(rewards.json_schema(SCHEMA), 0.5), rewards.json_fields()],
    grpo=GRPO(
        steps=30,
        group_size=8,
        prompts_per_step=4,
        max_prompt_tokens=96,
        max_new_tokens=40,
        learning_rate=3e-4,
        warmup_steps=2,
    ),
)
