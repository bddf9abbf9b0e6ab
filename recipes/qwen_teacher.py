"""Qwen2.5-7B teaches Qwen2.5-0.5B school maths: it grades every token that the small model writes."""

from kit import GRPO, Data, Lora, Model, Recipe, Teacher, rewards

recipe = Recipe(
    model=Model("Qwen/Qwen2.5-0.5B-Instruct", bits=16, lora=Lora(rank=32)),
    teacher=Teacher("Qwen/Qwen2.5-7B-Instruct", top_k=16),
    data=Data(
        "openai/gsm8k",
        config="main",
        held_out_split="test",
        held_out=256,
        system="Reason step by step, and put the final answer in \\boxed{}.",
    ),
    rewards=[(rewards.correctness(), 0)],  # at weight 0 it gives the verdict, and no gradient
    grpo=GRPO(steps=100, group_size=1, prompts_per_step=32, max_prompt_tokens=256, max_new_tokens=512),
)
