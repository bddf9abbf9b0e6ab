"""Teach Qwen2.5-Coder-1.5B to write Python that passes its tests, which run in the sandbox."""

from kit import GRPO, Data, Lora, Model, Recipe, rewards

recipe = Recipe(
    model=Model("Qwen/Qwen2.5-Coder-1.5B-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(
        "google-research-datasets/mbpp",
        config="full",
        held_out_split="test",
        prompt="text",
        answer=False,
        system="Reply with one ```python block.",
        template="{prompt}\nIt must pass tests like this one:\n{test_list[0]}",  # which names the function
    ),
    rewards=[rewards.python_tests()],
    grpo=GRPO(steps=300, group_size=8, prompts_per_step=4, max_prompt_tokens=384, max_new_tokens=512),
)
