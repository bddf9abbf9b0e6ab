"""Loading the model of a run that has been trained."""

import dataclasses
from typing import TYPE_CHECKING

from kit.checks.plan import make_plan
from kit.engine import loading
from kit.recipe import Recipe
from kit.runs.folder import RunFolder
from kit.support.card import find_card
from kit.workflow.preparing import chat_format

if TYPE_CHECKING:
    from kit.engine.policy import Policy


def base_policy(run: RunFolder, recipe: Recipe) -> "Policy":
    """The model that the run started from, with the chat template that it trained with."""
    info = run.info()
    setup = make_plan(recipe, None if recipe.model.device == "cpu" else find_card()).budget.setup
    if not setup.uses_vllm and info.get("loaded_repository") not in (None, recipe.model.name):
        # A GPU trained on Unsloth's mirror, whose layers the adapter fits and the original's may not.
        recipe = recipe.replace({"model.name": info["loaded_repository"]})
    chat = dataclasses.replace(chat_format(recipe, on_vllm=setup.uses_vllm), template=info["chat_template"])
    return loading.load(recipe.model, recipe.grpo, setup, chat)
