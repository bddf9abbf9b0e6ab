"""Teach Phi-4 to reason, answer, then think again."""

from kit import GRPO, Data, Lora, Model, Recipe, rewards

recipe = Recipe(
    model=Model("microsoft/phi-4", bits=4, lora=Lora(rank=16, alpha=16)),
    data=Data(
        "cognitivecomputations/dolphin-r1",
        config="reasoning-deepseek",
        split="train[:10000]",
        prompt="messages",
        answer=False,  # that column is a model's reply, not a gold
    ),
    rewards=rewards.bundles.aha(),
    grpo=GRPO(
        steps=250,
        group_size=6,
        prompts_per_step=2,
        max_prompt_tokens=512,
        max_new_tokens=512,
        beta=0.04,
        optim="paged_adamw_8bit",
        seed=3407,
    ),
)
