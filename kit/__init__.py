"""GRPO on one GPU. Importing this loads no torch and downloads nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit import rewards, tools
    from kit.planning.doctor import doctor
    from kit.recipe import GRPO, Data, Eval, Lora, Model, Recipe, WarmStart, load_recipe
    from kit.sandbox import Sandbox
    from kit.support.errors import KitError
    from kit.workflow.chatting import chat
    from kit.workflow.evaluating import evaluate
    from kit.workflow.exporting import export
    from kit.workflow.inspecting import check, plan, preview
    from kit.workflow.overview import list_runs
    from kit.workflow.rescoring import score
    from kit.workflow.run import Run, compare
    from kit.workflow.sweeping import sweep
    from kit.workflow.training import train

__all__ = [
    "GRPO", "Data", "Eval", "KitError", "Lora", "Model", "Recipe", "Run", "Sandbox", "WarmStart", "chat",
    "check", "compare", "doctor", "evaluate", "export", "list_runs", "load_recipe", "plan", "preview", "rewards",
    "score", "sweep", "tools", "train",
]  # fmt: skip

# Each name is imported when it is first used, so that `kit --help` is quick. Any other is the recipe's.
_HOMES = {
    "KitError": "support.errors",
    "Run": "workflow.run",
    "Sandbox": "sandbox",
    "chat": "workflow.chatting",
    "check": "workflow.inspecting",
    "compare": "workflow.run",
    "doctor": "planning.doctor",
    "evaluate": "workflow.evaluating",
    "export": "workflow.exporting",
    "list_runs": "workflow.overview",
    "plan": "workflow.inspecting",
    "preview": "workflow.inspecting",
    "score": "workflow.rescoring",
    "sweep": "workflow.sweeping",
    "train": "workflow.training",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kit' has no attribute {name!r}")
    if name in ("rewards", "tools"):
        return importlib.import_module(f"kit.{name}")
    return getattr(importlib.import_module(f"kit.{_HOMES.get(name, 'recipe')}"), name)


def __dir__() -> list[str]:
    return __all__
