"""Teach a tiny model to turn a note into JSON: minutes on a laptop's CPU."""

import random

from kit import GRPO, Data, Lora, Model, Recipe, rewards

NAMES = "Ana Ben Chloe Dev Elena Femi Grace Hugo Iris Jon Kira Luis Mei Noor Omar Priya Rosa Sam Tara Yuki".split()
CITIES = "Lima Oslo Cairo Paris Tokyo Dublin Nairobi Boston Madrid Sydney Delhi Berlin".split()
# The later notes name a second person, place or number, which the model must learn to pass over.
NOTES = [
    "{name}, {age}, lives in {city}.",
    "I met {name} last week, who is {age} now and works in {city}.",
    "{name}, {age}, has moved from {elsewhere} to {city}.",
    "Born in {elsewhere}, {name} is {age} and lives in {city}.",
    "After {years} years in {city}, {name} has just turned {age}.",
    "{other} introduced our new colleague in {city}: {name}, aged {age}.",
]
REQUEST = "Give the name, age and city as JSON: "
EXAMPLE = (REQUEST + "Zoe is 8, in Rome.", '{"name": "Zoe", "age": 8, "city": "Rome"}')
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}


def notes(count: int) -> list[dict]:
    pick, rows = random.Random(0), []
    for _ in range(count):
        (name, other), (city, elsewhere) = pick.sample(NAMES, 2), pick.sample(CITIES, 2)
        person = {"name": name, "age": pick.randint(19, 79), "city": city}
        note = pick.choice(NOTES).format(**person, other=other, elsewhere=elsewhere, years=pick.randint(2, 15))
        rows.append({"prompt": note, "answer": person})
    return rows


recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(notes(400), system="Reply with JSON only.", template=REQUEST + "{prompt}", example=EXAMPLE, held_out=64),
    rewards=[(rewards.json_schema(SCHEMA), 0.5), rewards.json_fields()],
    grpo=GRPO(
        steps=30,
        group_size=8,
        prompts_per_step=4,
        max_prompt_tokens=128,
        max_new_tokens=32,
    ),
)
