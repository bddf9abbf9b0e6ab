"""phi4-aha in miniature, for a CPU: a short warm start shows the three blocks, and GRPO makes them stick."""

from kit import GRPO, Data, Eval, Lora, Model, Recipe, WarmStart, rewards

SUMS = [
    {"prompt": f"What is {a} + {b}?", "solution": f"{a} + {b} = {a + b}\n#### {a + b}"}
    for a in range(1, 26)
    for b in range(1, a + 1)
]

recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(SUMS, held_out=64),
    rewards=rewards.bundles.aha(),
    warm_start=WarmStart(steps=12, batch_size=4),
    grpo=GRPO(
        steps=36,
        group_size=6,
        prompts_per_step=2,
        max_prompt_tokens=128,
        max_new_tokens=80,
        beta=0.04,
    ),
    eval=Eval(temperature=1.0),  # greedy decoding would hide the slips that GRPO is there to remove
)
