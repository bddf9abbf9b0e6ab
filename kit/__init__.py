"""GRPO on one GPU. Importing this loads no torch and downloads nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit import rewards, tasks, tools
    from kit.commands.chat import chat
    from kit.commands.check import check
    from kit.commands.compare import compare
    from kit.commands.evaluate import evaluate
    from kit.commands.export import export
    from kit.commands.list_runs import list_runs
    from kit.commands.plan import plan
    from kit.commands.predict import predict
    from kit.commands.preview import preview
    from kit.commands.run import Run
    from kit.commands.score import score
    from kit.commands.train.command import train
    from kit.planning.doctor import doctor
    from kit.recipe import GRPO, Data, Eval, Lora, Model, Recipe, Teacher, WarmStart, load_recipe
    from kit.sandbox import Sandbox
    from kit.support.errors import KitError
    from kit.sweeps.sweep import sweep

__all__ = [
    "GRPO", "Data", "Eval", "KitError", "Lora", "Model", "Recipe", "Run", "Sandbox", "Teacher", "WarmStart",
    "chat", "check", "compare", "doctor", "evaluate", "export", "list_runs", "load_recipe", "plan", "predict",
    "preview", "rewards", "score", "sweep", "tasks", "tools", "train",
]  # fmt: skip

# Each name is imported when it is first used, so that `kit --help` is quick. Any other is the recipe's.
_HOMES = {
    "KitError": "support.errors",
    "Run": "commands.run",
    "Sandbox": "sandbox",
    "chat": "commands.chat",
    "check": "commands.check",
    "compare": "commands.compare",
    "doctor": "planning.doctor",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "list_runs": "commands.list_runs",
    "plan": "commands.plan",
    "predict": "commands.predict",
    "preview": "commands.preview",
    "score": "commands.score",
    "sweep": "sweeps.sweep",
    "train": "commands.train.command",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kit' has no attribute {name!r}")
    if name in ("rewards", "tasks", "tools"):
        return importlib.import_module(f"kit.{name}")
    return getattr(importlib.import_module(f"kit.{_HOMES.get(name, 'recipe')}"), name)


def __dir__() -> list[str]:
    return __all__
