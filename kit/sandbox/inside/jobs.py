"""The jobs of a sandboxed process. Each gets its request, and a function that reports to the host."""

import ast
import builtins
import contextlib
import importlib
import linecache
import sys
import types
from collections.abc import Callable
from typing import Any

from .remote import BETWEEN_REMOTES, FORWARDED, Gone, Link
from .values import decode, encode

PEER = 5  # the descriptor that joins a solution and its tests
Report = Callable[[Any], None]


def run(request: dict[str, Any], report: Report) -> None:
    _load(request["code"], "__main__")


def call(request: dict[str, Any], report: Report) -> None:
    function = _lookup(_load(request["code"], "solution"), request["function"])
    arguments, keywords = decode(request["arguments"])
    report({"value": encode(function(*arguments, **keywords))})


def solution(request: dict[str, Any], report: Report) -> None:
    names = _load(request["code"], "solution")

    def module_name(name: str) -> str | None:
        return names[name].__name__ if isinstance(names.get(name), types.ModuleType) else None

    operations = {"lookup": lambda name: _lookup(names, name), "module": module_name, "state": _state}
    with contextlib.suppress(Gone):
        Link(PEER, {**FORWARDED, **BETWEEN_REMOTES, **operations}).serve()


def tests(request: dict[str, Any], report: Report) -> None:
    """Run the tests from the `first` on, and report whether each passed, until the solution is gone."""
    link = Link(PEER, {"iter": iter, "next": next})
    names = _load("", "__tests__")
    with contextlib.suppress(Exception):  # the problem's own imports and functions, which a solution could redefine
        exec(request["given"], names)
    for name in request["targets"]:
        names.pop(name, None)
    try:
        wanted, modules = _free_names([request["setup"], *request["tests"]], request["targets"])
        names |= {name: importlib.import_module(name) for name in modules - names.keys()}
        for name in wanted - names.keys():
            with contextlib.suppress(NameError, ImportError):
                module = link.ask("module", name)
                names[name] = importlib.import_module(module) if module else link.ask("lookup", name)
        if wanted and not wanted & names.keys():  # a built-in of the same name must not pass in its place
            raise NameError(wanted)
        sys.modules["solution"] = _Imported(link)
        sys.modules["__main__"], names["__name__"] = sys.modules["__tests__"], "__main__"
        exec(request["setup"], names)
    except (Exception, Gone):
        report({"loaded": False})
        return
    for test in request["tests"][request["first"] :]:
        try:
            exec(test, names)
        except Gone:
            return
        except SystemExit as stop:  # the tests' own, as from unittest.main()
            report({"passed": not stop.code})
        except Exception:
            report({"passed": False})
        else:
            report({"passed": True})


class _Imported(types.ModuleType):
    """The module behind `from solution import f`. A star brings nothing, since free names are looked up anyway."""

    def __init__(self, link: Link) -> None:
        super().__init__("solution")
        self._link = link

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._link.ask("lookup", name)


def _free_names(sources: list[str], targets: list[str]) -> tuple[set[str], set[str]]:
    """The names that tests take from the solution, and the standard modules that they use without an import.

    A solution cannot replace those modules, or the built-ins, with which it is checked.
    """
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = (owners & sys.stdlib_module_names) - bound - set(targets)
    free = read - bound - modules
    wanted = (free - vars(builtins).keys()) | set(targets)
    imports_it = any(isinstance(node, ast.ImportFrom) and node.module == "solution" for node in nodes)
    if wanted or imports_it or "solution" in bound:
        return wanted, modules
    return free - {"__name__"}, modules  # with nothing else to test, the function is named like a built-in, as `sum` is


def _load(code: str, name: str) -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = "code.py"
    linecache.cache["code.py"] = (len(code), None, code.splitlines(keepends=True), "code.py")  # for tracebacks
    exec(compile(code, "code.py", "exec"), vars(module))
    return vars(module)


def _lookup(names: dict[str, Any], name: str) -> Any:
    if name not in names and hasattr(names.get("Solution"), name):  # LeetCode's way
        return getattr(names["Solution"](), name)
    if name not in names:
        raise NameError(f"name {name!r} is not defined")
    return names[name]


def _state(value: Any) -> tuple[str, Any]:
    return type(value).__name__, vars(value) if hasattr(value, "__dict__") else repr(value)
