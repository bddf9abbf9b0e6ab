"""The smallest changes to a recipe that would give it more room."""

import itertools
from collections.abc import Callable
from typing import Any

from kit.backends.loading.unsloth_tables import mirror
from kit.core.budget import Verdict
from kit.recipe import Lora, Recipe
from kit.support.errors import UsageError

Option = tuple[float, dict[str, Any]]
"""Changes to a recipe, after their cost: roughly how much they change about the run."""


def smallest_changes(recipe: Recipe, on_gpu: bool, verdict_of: Callable[[Recipe], Verdict]) -> dict[str, Any]:
    """The cheapest recipe changes that improve the plan's verdict; empty if there are none."""
    now = verdict_of(recipe)
    combinations = itertools.product(*([(0.0, {}), *options] for options in _options(recipe, on_gpu)))
    for combination in sorted(combinations, key=lambda options: sum(cost for cost, _ in options)):
        changes = {path: value for _, change in combination for path, value in change.items()}
        try:
            verdict = verdict_of(recipe.replace(changes))
        except UsageError:  # no backend runs that combination
            continue
        if verdict not in (now, "does not fit"):
            return changes
    return {}


def _options(recipe: Recipe, on_gpu: bool) -> list[list[Option]]:
    """Memory-saving changes, in lists from each of which at most one is taken."""
    model, grpo = recipe.model, recipe.grpo

    def halvings(path: str, value: int, floor: int, cost: float) -> list[Option]:
        return [(cost * n, {path: value >> n}) for n in (1, 2, 3) if value >> n >= floor]

    weights: list[Option] = []
    in_4_bits = {"model.bits": 4} if model.bits == 16 else {}
    if model.lora is None:
        weights += [(5, {"model.lora.rank": Lora().rank}), (6, {"model.lora.rank": Lora().rank} | in_4_bits)]
    elif in_4_bits:
        weights.append((1.5, in_4_bits))
    dynamic = mirror(model.name, 4)
    plain = dynamic.replace("unsloth-bnb-4bit", "bnb-4bit")
    if model.lora and on_gpu and plain != dynamic and mirror(plain, 16) != plain:
        weights.append((2, {"model.name": plain} | in_4_bits))
    return [
        weights,
        [(1, {"teacher.bits": 4})] if recipe.teacher and recipe.teacher.bits == 16 else [],
        halvings("model.lora.rank", model.lora.rank, 8, 1) if model.lora else [],
        halvings("grpo.max_prompt_tokens", grpo.max_prompt_tokens, 128, 1.1),
        halvings("grpo.max_new_tokens", grpo.max_new_tokens, 128, 1.2),
        [(0.1, {"grpo.micro_batch": None})] if grpo.micro_batch else [],
        [(0.1, {"model.memory_share": None})] if model.memory_share else [],
        [(7, {"model.sampler": "transformers"})] if on_gpu and not model.has_server else [],
    ]
