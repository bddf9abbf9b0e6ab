"""qwen-gsm8k with Gemma 3 1B in its place. It overflows in float16, so a T4 samples without vLLM."""

from kit import load_recipe

recipe = load_recipe(
    "qwen-gsm8k", {"model.name": "google/gemma-3-1b-it", "grpo.group_size": 8, "grpo.max_new_tokens": 512}
)
