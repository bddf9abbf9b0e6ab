"""Teach a tiny vision model to count circles: under half an hour on a laptop's CPU."""

import random

from PIL import Image, ImageDraw

from kit import GRPO, Data, Lora, Model, Recipe, rewards

COLOURS = ["red", "blue", "green", "orange", "purple", "black"]


def pictures(count: int) -> list[dict]:
    pick, rows = random.Random(0), []
    for _ in range(count):
        picture, circles = Image.new("RGB", (256, 256), "white"), pick.randint(1, 6)
        for cell in pick.sample(range(16), circles):  # of a grid, so that none overlap
            centre = [64 * place + 32 + pick.randint(-8, 8) for place in divmod(cell, 4)]
            ImageDraw.Draw(picture).circle(centre, pick.randint(14, 22), fill=pick.choice(COLOURS))
        rows.append({"image": picture, "prompt": "How many circles are there?", "answer": circles})
    return rows


recipe = Recipe(
    model=Model(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        bits=16,
        lora=Lora(rank=16, alpha=32),
        processor_options={"do_image_splitting": False},  # 64 tokens a picture, in place of over a thousand
    ),
    data=Data(pictures(300), held_out=64),
    rewards=[rewards.correctness(bare=True)],
    grpo=GRPO(
        steps=24,
        group_size=8,
        prompts_per_step=4,
        max_prompt_tokens=96,
        max_new_tokens=6,
    ),
)
