"""Teach Qwen2.5-1.5B to answer questions in a reference's words, with a small model as judge."""

from kit import GRPO, Data, Lora, Model, Recipe, rewards

recipe = Recipe(
    model=Model("Qwen/Qwen2.5-1.5B-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data("lamini/taylor_swift", held_out_split="test"),
    rewards=[
        (rewards.rouge("L"), 0.3),
        (rewards.length_similarity(), 0.2),
        (rewards.judge("Qwen/Qwen2.5-0.5B-Instruct"), 0.5),
    ],
    grpo=GRPO(
        steps=200,
        group_size=8,
        prompts_per_step=4,
        max_prompt_tokens=128,
        max_new_tokens=192,
        beta=0.04,
    ),
)
