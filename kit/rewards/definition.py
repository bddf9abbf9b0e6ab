"""What a reward is, in a form that changes when the reward does, so that resuming can tell."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from kit.recipe.bundle import RewardFunction
from kit.recipe.environment import OwnReward
from kit.rewards.base import Reward
from kit.support.text import redact

_DEEPEST = 8  # values may refer to themselves


def describe(function: RewardFunction) -> str:
    """Runs have this text on record, so it must stay as it is."""
    if isinstance(function, Reward):
        return repr(function)
    if isinstance(function, OwnReward):
        return "the environment's get_reward"
    if getattr(function, "__module__", None) == "kit.tools":  # whose source may change between releases
        return f"tools.{function.__name__}"
    if isinstance(function, functools.partial):
        plain = {k: v for k, v in function.keywords.items() if isinstance(v, int | float | str | tuple | None)}
        return f"{describe(function.func)} with {plain}"
    definition = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    try:
        source = inspect.getsource(definition)
    except (OSError, TypeError):
        source = ""
    return f"{definition.__name__} (source {_digest(source)})"


def bound_values(function: RewardFunction) -> dict[str, Any]:
    """By name, the values that its source does not show: numbers as they are, and the rest as digests.

    Keys are left out, since they get renewed.
    """
    return {
        name: value if type(value) in (bool, int, float) else _digest(redact(_spelt(value, _DEEPEST)))
        for name, value in _bound(function)
    }


def state_of(instance: Any) -> str:
    """Its attributes, as far as they are plain data."""
    return _spelt(dict(_attributes(instance)), _DEEPEST)


def _bound(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, Reward):
        for part in function.parts:
            yield from ((f"{getattr(part, '__name__', 'part')}.{name}", value) for name, value in _bound(part))
    elif isinstance(function, functools.partial):
        yield from _bound(function.func)
        yield from {"arguments": function.args, "keywords": sorted(function.keywords), **function.keywords}.items()
    elif inspect.ismethod(function):
        yield from _bound(function.__func__)
        yield from _attributes(function.__self__)
    elif inspect.isfunction(function):
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        yield from ((p.name, p.default) for p in parameters if p.default is not p.empty)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable is not set yet
                yield name, cell.cell_contents
    else:
        yield from _attributes(function)


def _attributes(instance: Any) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in getattr(instance, "__dict__", {}).items() if not name.startswith("__"))


def _spelt(value: Any, depth: int) -> str:
    """The same text in every process. A client or a model is only its type."""

    def each(values: Any) -> list[str]:
        return [_spelt(inner, depth - 1) for inner in values] if depth else []

    if isinstance(value, str | int | float | complex | bytes | range | enum.Enum | PurePath | None):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, list | tuple):
        return f"[{', '.join(each(value))}]"
    if isinstance(value, set | frozenset | Mapping):
        return f"{{{', '.join(sorted(each(value.items() if isinstance(value, Mapping) else value)))}}}"
    if hasattr(type(value), "tolist"):  # NumPy's and torch's arrays
        return str(each([value.tolist()]))
    if inspect.isroutine(value) or isinstance(value, Reward | functools.partial):
        return f"{describe(value)} {each(_bound(value))}"
    if _holds_settings(value):
        return str(each(_attributes(value)))
    return type(value).__name__


def _holds_settings(value: Any) -> bool:
    """A namespace, a dataclass, or an instance of the user's own class. A library's object may hold anything."""
    if isinstance(value, SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(type(value)):
        return True
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in sys.stdlib_module_names and "-packages" not in file


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
