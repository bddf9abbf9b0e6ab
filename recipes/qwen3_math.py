"""Turn Qwen3-4B-Base into a reasoner: a supervised warm start for the format, then GRPO on hard maths."""

from kit import GRPO, Data, Lora, Model, Recipe, WarmStart, rewards

recipe = Recipe(
    model=Model("Qwen/Qwen3-4B-Base", bits=4, lora=Lora(rank=32, alpha=64)),
    # Not `source_prompt`, which asks for another format.
    data=Data("open-r1/DAPO-Math-17k-Processed", config="en", prompt="prompt", answer="solution"),
    rewards=rewards.bundles.r1(max_length=1536),
    warm_start=WarmStart(
        data=Data("AI-MO/NuminaMath-CoT", split="train[:2000]", prompt="problem", answer="solution"),
        steps=100,
    ),
    grpo=GRPO(
        steps=300,
        group_size=8,
        max_prompt_tokens=512,
        max_new_tokens=1536,
        epsilon_high=0.28,
    ),
)
