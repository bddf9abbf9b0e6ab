"""The jobs of a sandboxed process, beside `testing.tests`. Each gets its request, and a function that reports."""

import linecache
import sys
import types
from collections.abc import Callable
from typing import Any

from .guards import REPLY
from .values import decode, encode

REQUEST, REPORT = 3, 4  # descriptors


def run(request: dict[str, Any], report: Callable[[Any], None]) -> None:
    execute(request["code"], new_module("__main__"))


def call(request: dict[str, Any], report: Callable[[Any], None]) -> None:
    execute(request["code"], names := new_module("solution"))
    arguments, keywords = decode(request["arguments"])
    report({"value": encode(lookup(names, request["function"])(*arguments, **keywords))})


def new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = REPLY
    return vars(module)


def execute(code: str, names: dict[str, Any]) -> None:
    linecache.cache[REPLY] = (len(code), None, code.splitlines(keepends=True), REPLY)  # for tracebacks
    exec(compile(code, REPLY, "exec"), names)


def lookup(names: dict[str, Any], name: str) -> Any:
    if name not in names and hasattr(names.get("Solution"), name):  # LeetCode's way
        return getattr(names["Solution"](), name)
    if name not in names:
        raise NameError(f"name {name!r} is not defined")
    return names[name]
