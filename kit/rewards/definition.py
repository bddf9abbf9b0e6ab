"""Describe a user's function by its name and digests. The values that it holds may be keys, and are never shown."""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Container, Iterable, Iterator
from operator import itemgetter
from pathlib import PurePath
from types import CodeType, SimpleNamespace
from typing import Any

from kit.recipe.bundle import RewardFunction
from kit.recipe.environment import AGENT, OwnReward
from kit.recipe.schema_tool import SchemaTool
from kit.rewards.base import Reward
from kit.support.text import is_key, redact, secret_values

_DEEPEST = 12
_MOST_ITEMS = 10_000  # of one container
_MOST_SETTINGS = 50  # a larger container is data, whose ids are no keys
_COMMENTS_AND_SPACE = re.compile(r"(?<!\S)# .*|\s")
_MUTATED = re.compile(
    r"(\.?\w+)(?:\[.*\] *[-+]?=(?!=)| *[-+]=|\.(?:append|add|extend|update|setdefault|pop|popleft|remove|clear)\()"
)
_Path = tuple[str, ...]


def definition_of(function: RewardFunction) -> str:
    """The function's name and the digest of its source. Runs have this text on record, so it must stay as it is."""
    if isinstance(function, Reward):
        return repr(function)
    if isinstance(function, OwnReward):
        return "the agent's score" if function.__name__ == AGENT else "the environment's get_reward"
    if getattr(function, "__module__", None) == "kit.tools":  # whose source may change between releases
        return f"tools.{function.__name__}"
    if isinstance(function, SchemaTool):
        return definition_of(function.function)
    if isinstance(function, functools.partial):
        return definition_of(function.func)
    definition = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    return f"{definition.__name__} (source {_digest(_source(definition))})"


def checksum_of(values: str) -> str:
    """An eight-bit checksum: enough to notice an edit, and too few to confirm a guess at even a short secret."""
    return _digest(values)[:2]


class Reach:
    """The user's own code that a function reaches, and the values that this code holds or reads.

    Keys among them are left out, since they get renewed, and are blanked in all messages from then on.
    """

    def __init__(self, function: Any, without: Container[str] = ()) -> None:
        """Walk all that a function reaches, except through the variables named in `without`."""
        self.code, self._function, self._without = "", function, without
        self._written: set[str] = set()
        self._seen: dict[int, Any] = {}
        self.values = list(self._walk(function, (), False))

    @property
    def keeps_state(self) -> bool:
        return any(self._written.intersection(path) for path, _ in self.values)

    @property
    def checksum(self) -> str:
        """A checksum that is the same in every process, whatever the comments, the keys, and state such as a cache."""
        fixed = Reach(self._function, without=self._written) if self.keeps_state else self
        return f"{_digest(fixed.code)[:6]}-{checksum_of(str(fixed.values))}"

    def _walk(self, value: Any, path: _Path, is_data: bool) -> Iterator[tuple[_Path, str]]:
        if isinstance(value, str) and not is_data and is_key(path[-1].lstrip(".[") if path else "", value):
            secret_values.add(redact(value).split()[-1])  # as in "Bearer ..."
            yield path, "a key"
        elif isinstance(value, str | PurePath) and not is_data and _is_folder(str(value)):
            yield path, "a folder"  # which may be a temporary one
        elif isinstance(value, str | int | float | complex | bytes | range | enum.Enum | PurePath | re.Pattern | None):
            yield path, repr(value.pattern if isinstance(value, re.Pattern) else value)
        else:
            named = value if isinstance(value, type) or inspect.ismodule(value) else type(value)
            yield path, repr(value) if isinstance(value, Reward) and not value.parts else named.__name__
            if id(value) not in self._seen and len(path) < _DEEPEST:
                self._seen[id(value)] = value
                inside = [(name, inner) for name, inner in self._inside(value) if name not in self._without]
                for name, inner in inside:
                    yield from self._walk(inner, (*path, str(name)), is_data or len(inside) > _MOST_SETTINGS)

    def _inside(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, dict):
            return sorted(((f"[{key}", inner) for key, inner in list(value.items())[:_MOST_ITEMS]), key=itemgetter(0))
        if isinstance(value, list | tuple | set | frozenset):
            return enumerate((value if isinstance(value, list | tuple) else sorted(value, key=str))[:_MOST_ITEMS])
        if hasattr(type(value), "tolist"):  # NumPy's and torch's arrays
            return [("items", value.reshape(-1)[:_MOST_ITEMS].tolist())] if hasattr(value, "reshape") else []
        if isinstance(value, Reward):
            return enumerate(value.parts)
        if isinstance(value, functools.partial):
            return [("function", value.func), ("arguments", value.args), *sorted(value.keywords.items())]
        if inspect.ismethod(value):
            return [("function", value.__func__), ("self", value.__self__)]
        if inspect.isfunction(value) and _is_own(value.__globals__.get("__name__", "")):
            return self._read_by(value)
        if isinstance(value, type):
            own = [kind for kind in value.__mro__ if _is_own(kind.__module__)]
            members = [(f".{name}", inner) for kind in own for name, inner in sorted(vars(kind).items())]
            return [(name, inner) for name, inner in members if name[1:3] != "__" or inspect.isfunction(inner)]
        attributes = {} if inspect.ismodule(value) else getattr(value, "__dict__", {})
        if wrapped := value.fget if isinstance(value, property) else inspect.getattr_static(value, "__wrapped__", None):
            return [("function", getattr(value, "__wrapped__", wrapped))]
        is_settings = isinstance(value, SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(value)
        if is_settings or _is_own(type(value).__module__):  # a library's object may hold anything
            return [("class", type(value)), *((f".{name}", inner) for name, inner in sorted(attributes.items()))]
        return []

    def _read_by(self, function: Any) -> Iterator[tuple[str, Any]]:
        """A function's defaults, closure and globals, and what it uses of the user's own modules."""
        source, code = _source(function.__code__), function.__code__
        steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
        # A function that was typed at a prompt has no source.
        self.code += _COMMENTS_AND_SPACE.sub("", source) or str([(s.opname, s.argrepr.split(" at ")[0]) for s in steps])
        self._written |= set(_MUTATED.findall(source)) - {step.argval for step in steps if step.opname == "STORE_FAST"}
        self._written |= {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        self._written |= {step.argval for step in steps if step.opname == "STORE_DEREF"} & set(code.co_freevars)
        if code.co_name not in ("__init__", "__post_init__"):
            self._written |= {f".{step.argval}" for step in steps if step.opname == "STORE_ATTR"}

        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        read = {p.name: p.default for p in parameters if p.default is not p.empty}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable is not set yet
                read[name] = cell.cell_contents
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
        read |= {name: function.__globals__[name] for name in sorted(loaded) if not name.startswith("__")}
        yield from read.items()
        names = sorted({name for inner in _nested(code) for name in inner.co_names if not name.startswith("__")})
        for module in (value for value in read.values() if inspect.ismodule(value) and _is_own(value.__name__)):
            yield from ((name, vars(module)[name]) for name in names if name in vars(module))


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _nested(inner))]


def _is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in {"kit", *sys.stdlib_module_names} and "-packages" not in file


def _is_folder(text: str) -> bool:
    return text.startswith("/") and os.path.isdir(text)  # noqa: PTH112, as Path's raises for a long text


def _source(definition: Any) -> str:
    try:
        return inspect.getsource(definition)
    except (OSError, TypeError):
        return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
