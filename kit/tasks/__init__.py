"""Task libraries. Each function gives a value for `Recipe(environment=...)`."""

from kit.tasks.arena import textarena
from kit.tasks.reasoning import reasoning_gym
from kit.tasks.remote import openenv

__all__ = ["openenv", "reasoning_gym", "textarena"]
