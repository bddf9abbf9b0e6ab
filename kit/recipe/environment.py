"""A recipe's tools and environment classes, read by TRL's conventions."""

import ast
import functools
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kit.recipe.bundle import Bundle
from kit.support.errors import UsageError, one_line
from kit.support.text import quoted

Tool = Callable[..., Any]
Factory = Callable[[], Any]
Factories = Factory | Mapping[str, Factory]
"""With several, a row's `environment` column names its own."""

MOST_TOOLS = 256
AGENT = "agent"
"""The name of the reward that an agent returns."""
_NOT_TOOLS = ("reset", "step", "get_reward", "close")


class OwnReward:
    """An environment's `get_reward` or an agent's score, as one of the recipe's rewards. It came with the episode."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, completions: Sequence[Any], environment_scores: Any = None) -> list[Any]:
        return [scores.get(self.__name__) for scores in environment_scores or [{}] * len(completions)]


def factories_of(environment: Factories | None) -> list[Factory]:
    if environment is None:
        return []
    return list(environment.values()) if isinstance(environment, Mapping) else [environment]


def class_of(factory: Factory) -> type:
    inner = factory
    while isinstance(inner, functools.partial):
        inner = inner.func
    if isinstance(inner, type):
        return inner
    if not callable(factory) or hasattr(factory, "reset"):
        raise UsageError(
            f"Recipe.environment is a class, or a function that makes an instance; got {quoted(factory, 60)}. "
            "Each episode needs an instance of its own, so write Game, not Game()."
        )
    return _class_made_by(factory)


def is_game(kind: type) -> bool:
    return callable(getattr(kind, "step", None))


def methods_of(kind: type) -> dict[str, Tool]:
    """The tools of a class: its public methods, unless it is a game."""
    if is_game(kind):
        return {}
    methods = inspect.getmembers(kind, inspect.isroutine)
    return {name: method for name, method in methods if not name.startswith("_") and name not in _NOT_TOOLS}


def name_of(tool: Tool) -> str:
    while isinstance(tool, functools.partial) and not hasattr(tool, "__name__"):
        tool = tool.func
    return getattr(tool, "__name__", type(tool).__name__)


def own_rewards(environment: Factories | None, agent: Any = None) -> list[OwnReward]:
    if callable(agent):
        return [OwnReward(AGENT)] if _may_return_a_value(agent) else []
    kinds = map(class_of, factories_of(environment))
    return list(map(OwnReward, dict.fromkeys(kind.__name__ for kind in kinds if hasattr(kind, "get_reward"))))


def has_other_rewards(given: Any) -> bool:
    functions = given.functions if isinstance(given, Bundle) else [given] if given else []
    return not all(isinstance(function, OwnReward) for function in functions)


def with_own(given: Bundle | None, own: Sequence[OwnReward]) -> Bundle:
    """The rewards with this environment's own, at the weights that they have had, and with no other environment's."""
    members = list(given or ())
    weights = {member.name: member.weight for member in members if isinstance(member.function, OwnReward)}
    if given and not (own or weights):
        return given
    others = [member for member in members if member.name not in weights]
    weighted = [(reward, weights.get(reward.__name__, 1.0)) for reward in own]
    return Bundle([*others, *weighted], given.layout if given else None)


def require_usable(tools: Sequence[Tool], environment: Factories | None) -> None:
    if isinstance(environment, Mapping) and not environment:
        raise UsageError("Recipe.environment is an empty dict. Give it a class for each name, or leave it out.")
    for methods in [methods_of(class_of(factory)) for factory in factories_of(environment)] or [{}]:
        names = [*map(name_of, tools), *methods]
        if len(names) > MOST_TOOLS:
            raise UsageError(f"A recipe may have up to {MOST_TOOLS} tools; this one has {len(names)}.")
        for name, count in Counter(names).items():
            if not re.fullmatch(r"[\w./-]+", name):
                raise UsageError(
                    f"A tool needs a name that the model can call; got {name}. Define it with def, "
                    "or give its schema a name of letters, digits and _-./ alone."
                )
            if count > 1:
                raise UsageError(f"Two tools are called {name}. Rename one, or pick a server's with only=.")
    for tool in tools:
        if getattr(tool, "__module__", None) == "kit.tools" and "<locals>" not in tool.__qualname__:
            raise UsageError(f"tools.{name_of(tool)} makes a tool when called: write tools.{name_of(tool)}().")
        if isinstance(tool, type):
            raise UsageError(f"{tool.__name__} is a class. Give it as Recipe(environment={tool.__name__}).")


def _may_return_a_value(function: Callable[..., Any]) -> bool:
    """False only where the function's own source has no `return` with a value, which leaves scoring to `rewards`."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (AttributeError, OSError, SyntaxError, TypeError):
        return True
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef) or definition.name != function.__name__:
        return True

    def returns(node: ast.AST) -> bool:
        if isinstance(node, ast.Return):
            return node.value is not None and ast.unparse(node.value) != "None"
        is_inner = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        return not is_inner and any(map(returns, ast.iter_child_nodes(node)))

    return any(map(returns, definition.body))


@functools.cache
def _class_made_by(factory: Factory) -> type:
    try:
        instance = factory()
        if hasattr(instance, "close") and not inspect.iscoroutinefunction(instance.close):
            instance.close()
    except Exception as error:
        raise UsageError(f"Recipe.environment failed when called with no arguments: {one_line(error)}") from error
    return type(instance)
