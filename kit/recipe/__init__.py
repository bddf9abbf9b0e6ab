"""The typed, frozen Recipe and its parts; finding, loading and overriding one."""

from kit.recipe.bundle import Bundle
from kit.recipe.fields import GRPO, Data, Eval, Lora, Model, Recipe, WarmStart
from kit.recipe.files import load_recipe
from kit.recipe.layout import Layout

__all__ = ["GRPO", "Bundle", "Data", "Eval", "Layout", "Lora", "Model", "Recipe", "WarmStart", "load_recipe"]
