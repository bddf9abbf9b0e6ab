"""Train a tiny model inside an agent written on the OpenAI client: minutes on a laptop's CPU."""

import random
import re

from openai import OpenAI

from kit import GRPO, Data, Eval, Lora, Model, Recipe

NAMES = "Mia Tom Ana Raj Eve Sam Lily Omar Zoe Ben Ivy Max Noah Ruth Leo Kate Hugo Nina Paul Sara".split()
THINGS = "car bike hat coat boat door bag cup".split()
COLOURS = "red blue green black white pink grey brown".split()
OWNED = {name: dict(zip(THINGS, random.Random(name).sample(COLOURS, 8), strict=True)) for name in NAMES}


def agent(base_url: str, api_key: str, model: str, owner: str, thing: str) -> dict:
    """Ask the model whose record to open, show it that record, and ask for the answer."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": "Be brief."}]

    def ask(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=8).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
        return reply.content

    query = ask(f"I need the colour of the {thing} that {owner} has. Whose record shall I open?")
    opened = next((name for name in NAMES if name in query), None)
    shown = sorted([thing, THINGS[THINGS.index(thing) - 3]])
    record = " ".join(f"The {each} is {OWNED[opened][each]}." for each in shown) if opened else "There is no record."
    named = re.findall(rf"\b({'|'.join(COLOURS)})\b", ask(f"{record} What colour is the {thing}?").lower())
    return {"opened": float(opened == owner), "solved": float(opened == owner and named == [OWNED[owner][thing]])}


TASKS = [{"prompt": f"{name}'s {thing}", "owner": name, "thing": thing} for name in NAMES for thing in THINGS]

recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(TASKS, held_out=48),
    agent=agent,
    grpo=GRPO(steps=16, group_size=8, prompts_per_step=2, max_prompt_tokens=64, max_new_tokens=80),
    eval=Eval(metric="agent/solved"),
)
