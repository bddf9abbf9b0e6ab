"""Rollouts: how an episode starts, what answers the model, and when it ends."""

from kit.core.protocols import Environment
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rollouts.multi_turn import MultiTurn
from kit.rollouts.single_turn import SingleTurn


def environment_for(recipe: Recipe, chat: ChatFormat) -> Environment:
    return MultiTurn(recipe, chat) if recipe.is_multi_turn else SingleTurn(chat)
