"""Refusing a bool where a number is meant: Python would take True as 1."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from kit.support.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

reading_a_run = ContextVar("reading_a_run", default=False)
"""Set while a run's copy of its recipe is executed. That must open as the release which trained it read it."""


def plain(value: Any) -> Any:
    """A numpy scalar as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def refuse_bool(name: str, value: Any, annotation: Any = float) -> None:
    if isinstance(plain(value), bool) and not reading_a_run.get():
        kinds = _kinds(annotation)
        if kinds & {int, float} and bool not in kinds:
            raise UsageError(f"{name} is a number, and not a switch; got {value}. Give a number, or leave it out.")


def refusing_bools(function: Callable[P, T]) -> Callable[P, T]:
    """The function, with a bool refused for each parameter that is annotated as a number."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            refuse_bool(f"{function.__name__}'s {name}", value, signature.parameters[name].annotation)
        return function(*args, **kwargs)

    return checked


def _kinds(annotation: Any) -> set[Any]:
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, inner))
    if origin is Annotated:
        return _kinds(inner[0])
    return set().union(*map(_kinds, inner)) if origin in (Union, UnionType) else {annotation}
