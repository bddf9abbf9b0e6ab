"""The typed, frozen Recipe and its parts; finding, loading and overriding one."""

from kit.recipe.bundle import Bundle
from kit.recipe.data import Data
from kit.recipe.fields import Eval, Recipe, WarmStart
from kit.recipe.grpo import GRPO
from kit.recipe.layout import Layout
from kit.recipe.loading import load_recipe
from kit.recipe.model import Lora, Model
from kit.recipe.teacher import Teacher

__all__ = ["GRPO", "Bundle", "Data", "Eval", "Layout", "Lora", "Model", "Recipe", "Teacher", "WarmStart", "load_recipe"]
