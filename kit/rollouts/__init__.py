"""Rollouts: one coroutine for each kind of episode, and the collector that runs and scores many at once."""

from kit.core.protocols import Rollout
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rollouts.multi_turn import MultiTurn
from kit.rollouts.single_turn import SingleTurn


def rollout_for(recipe: Recipe, chat: ChatFormat) -> Rollout:
    if recipe.agent:
        from kit.rollouts.agent import AgentRollout  # the web framework takes a while to import

        return AgentRollout(recipe, chat)
    return MultiTurn(recipe, chat) if recipe.is_multi_turn else SingleTurn(chat)
