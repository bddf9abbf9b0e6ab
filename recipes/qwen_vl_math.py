"""Teach Qwen3-VL-4B to reason about charts and figures, on MathVista's questions that have a number for an answer."""

from kit import GRPO, Data, Lora, Model, Recipe, rewards


def numeric(row: dict) -> dict | None:
    if row["answer_type"] not in ("integer", "float"):
        return None
    places = f" Give {row['precision']:g} decimal places." if row["answer_type"] == "float" else ""
    return {"image": row["decoded_image"], "question": row["question"] + places, "answer": row["answer"]}


recipe = Recipe(
    model=Model("Qwen/Qwen3-VL-4B-Instruct", bits=4, lora=Lora(rank=16)),
    # Only this split has its answers. A picture of 640 by 640 is 400 tokens.
    data=Data("AI4Math/MathVista", split="testmini", map=numeric, max_image_side=640, held_out=64),
    rewards=rewards.bundles.correctness(),
    grpo=GRPO(steps=200, group_size=6, max_prompt_tokens=768, max_new_tokens=768),
)
