"""Teach Qwen2.5-1.5B to work through school maths, and to mark its answer."""

from kit import GRPO, Data, Lora, Model, Recipe, rewards

ONE_SHOT = False  # True shows the model one solved problem first

bundle = rewards.bundles.correctness()
example = ("Three bags hold 4 pears each. How many pears?", bundle.layout.reply("3 times 4 is 12.", "12"))

recipe = Recipe(
    model=Model("Qwen/Qwen2.5-1.5B-Instruct", bits=16, lora=Lora(rank=16, alpha=64)),
    data=Data("openai/gsm8k", config="main", held_out_split="test", example=example if ONE_SHOT else None),
    rewards=bundle,
    grpo=GRPO(
        steps=500,
        group_size=16,
        prompts_per_step=2,
        max_prompt_tokens=256,
        max_new_tokens=786,
        beta=0.01,
        lr_scheduler_type="cosine",
        adam_beta2=0.99,
        weight_decay=0.1,
        max_grad_norm=0.1,
    ),
)
