"""Teach a tiny model to answer sums with the number alone: minutes on a laptop's CPU."""

import re

from kit import GRPO, Data, Lora, Model, Recipe, rewards

# Each sum appears one way round, so a held-out sum is never a training sum with its terms swapped.
SUMS = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(1, 26) for b in range(1, a + 1)]


def number_only(completion: str) -> float:
    """Graded, so that a reply that is nearly a bare number beats one that rambles."""
    reply = completion.strip()
    if re.fullmatch(r"-?\d+", reply):
        return 1.0
    return 0.5 / len(reply.split()) if re.search(r"\d", reply) else 0.0


recipe = Recipe(
    model=Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(SUMS, system="Reply with the number only.", held_out=96),
    rewards=[(number_only, 0.5), (rewards.correctness(bare=True), 1.0)],
    grpo=GRPO(
        steps=40,
        group_size=8,
        prompts_per_step=4,
        max_prompt_tokens=64,
        max_new_tokens=12,
    ),
)
