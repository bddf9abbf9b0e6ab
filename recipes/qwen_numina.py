"""Teach Qwen2.5-7B to think before it answers competition maths, as R1 does."""

from kit import GRPO, Data, Eval, Lora, Model, Recipe, rewards

recipe = Recipe(
    model=Model("Qwen/Qwen2.5-7B-Instruct", bits=4, lora=Lora(rank=8, alpha=32)),
    # Not `messages`, which holds the solution.
    data=Data("AI-MO/NuminaMath-TIR", split="train[:1000]", prompt="problem", answer="solution"),
    rewards=rewards.bundles.r1(max_length=1024),
    grpo=GRPO(
        steps=400,
        group_size=4,
        max_prompt_tokens=1024,
        max_new_tokens=1024,
        temperature=0.9,
        warmup_steps=0.05,
        save_every=100,
        keep_checkpoints=2,
    ),
    eval=Eval(every=100),
)
