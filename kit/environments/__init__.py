"""Tasks: how an episode starts, what answers the model, and when it ends."""

from kit.core.protocols import Environment
from kit.data.chat import ChatFormat
from kit.environments.multi_turn import MultiTurn
from kit.environments.single_turn import SingleTurn
from kit.recipe import Recipe


def environment_for(recipe: Recipe, chat: ChatFormat) -> Environment:
    return MultiTurn(recipe, chat) if recipe.is_multi_turn else SingleTurn(chat)
