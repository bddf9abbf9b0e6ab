"""The typed, frozen Recipe and its parts; finding, loading and overriding one."""

from kit.recipe.bundle import Bundle
from kit.recipe.files import load_recipe
from kit.recipe.layout import Layout
from kit.recipe.parts import GRPO, Data, Eval, Lora, Model, Recipe, WarmStart

__all__ = ["GRPO", "Bundle", "Data", "Eval", "Layout", "Lora", "Model", "Recipe", "WarmStart", "load_recipe"]
