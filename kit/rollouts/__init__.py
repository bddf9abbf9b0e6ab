"""Rollouts: one coroutine for each kind of episode, and the collector that runs and scores many at once."""

from kit.core.protocols import Rollout
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rollouts.multi_turn import MultiTurn
from kit.rollouts.single_turn import SingleTurn


def rollout_for(recipe: Recipe, chat: ChatFormat) -> Rollout:
    return MultiTurn(recipe, chat) if recipe.is_multi_turn else SingleTurn(chat)
