"""A larger model teaches a tiny one to add, token by token: minutes on a laptop's CPU."""

from kit import GRPO, Data, Lora, Model, Recipe, Teacher, rewards

SUMS = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(4, 28) for b in range(1, a + 1)]

recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    teacher=Teacher("HuggingFaceTB/SmolLM2-360M-Instruct", top_k=16),
    data=Data(SUMS, system="Reply with the number only.", example=("2 + 3 =", "5"), held_out=96),
    rewards=[(rewards.correctness(bare=True), 0)],  # at weight 0 it gives the verdict, and no gradient
    grpo=GRPO(
        steps=30,
        warmup_steps=0,
        group_size=1,  # a teacher needs no group to compare with
        prompts_per_step=8,
        max_prompt_tokens=64,
        max_new_tokens=6,
    ),
)
