"""Teach flan-t5-small, an encoder-decoder model, to summarise news."""

from kit import GRPO, Data, Lora, Model, Recipe, rewards

recipe = Recipe(
    model=Model("google/flan-t5-small", bits=16, lora=Lora(rank=16, alpha=32)),  # lora=None tunes it all
    data=Data(
        "abisee/cnn_dailymail",
        config="3.0.0",
        split="train[:5000]",
        held_out_split="test[:1000]",
        template="{prompt}\n\nSummarise the article above.",
        shorten=True,
    ),
    rewards=[rewards.rouge(["1", "2", "L"])],
    grpo=GRPO(
        steps=500,
        group_size=5,
        prompts_per_step=4,
        max_prompt_tokens=512,
        max_new_tokens=96,
        num_iterations=2,
        epsilon=0.1,
        beta=0.04,
    ),
)
