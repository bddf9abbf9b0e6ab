"""qwen-gsm8k with Llama-3.2-1B in its place."""

from kit import load_recipe

recipe = load_recipe("qwen-gsm8k", {"model.name": "meta-llama/Llama-3.2-1B-Instruct"})
