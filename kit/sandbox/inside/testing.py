"""Running a reply and its tests in one module, as plain Python, unittest or pytest would."""

import builtins
import contextlib
import functools
import importlib
import marshal
import os
import sys
import types
import unittest
from collections.abc import Callable
from inspect import isroutine
from pathlib import Path
from typing import Any

from .guards import ENTERED, OWN, REPLY, VET, forbid_prying, is_the_replys, vet, watch
from .jobs import REPORT, execute, lookup, new_module

globals()["__builtins__"] = dict(vars(builtins))  # a copy, which the reply cannot patch

_PYTEST = "-c /dev/null --rootdir . --confcutdir . --noconftest --basetemp tmp --assert plain --capture sys --tb no -qx"
_PYTEST += " --disable-plugin-autoload -p no:cacheprovider -p no:faulthandler -p no:junitxml -p no:unraisableexception"


def tests(request: dict[str, Any], report: Callable[[Any], None]) -> None:
    """Report on each test. A pass is the host's token, which the reply is never given."""
    passed, write = f'{{"token": "{request.pop("token")}"}}\n'.encode(), os.write
    given, setup, *programs = (
        marshal.loads(bytes.fromhex(each))
        for each in [request["given"], request["setup"], *(test.pop("code") for test in request["tests"])]
    )
    for name in request["imports"]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    modules = {name: sys.modules[name] for name in request["imports"] if name in sys.modules}
    spaces = [(vars(module), request["used"]) for module in [builtins, *modules.values()]]
    classes = [(vars(kind), list(vars(kind))) for kind in (unittest.TestCase, unittest.TestSuite, unittest.TestResult)]
    is_intact = watch([*spaces, *classes, (sys.modules, list(modules))])
    may_exit = bool({"exit", "quit", "SystemExit"} & {*request["used"]})
    for name in [name for name in sys.modules if name.partition(".")[0] == "inside"]:
        del sys.modules[name]
    forbid_prying()

    names, shared = _loaded(request, given, setup, modules)
    for test, program in zip(request["tests"], programs, strict=True):
        before = dict(names)
        (entered := names[ENTERED]).clear()
        try:
            try:
                exec(program, names)
            except SystemExit as stop:
                if stop.code or not may_exit or is_the_replys(stop):
                    raise
            is_pass = not test["collected"] or _run_collected(test, names, shared | _changed(names, before))
            is_pass &= bool(entered) or test["checks_outside_functions"]
        except BaseException:
            is_pass = False
        write(REPORT, passed if is_pass and is_intact() else b'{"token": null}\n')


def _loaded(request: dict[str, Any], given: Any, setup: Any, modules: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Run the preamble, the reply and the set-up. Returns the tests' namespace, and what the set-up put there."""
    names = new_module("solution")
    sys.modules[request["module"] or "solution"] = main = sys.modules["solution"]
    trusted = ["_ANY"] if "ANY" in request["used"] else []
    # The preamble's functions keep globals of their own, so that a reply cannot replace one that they call.
    preamble = {"__name__": "solution", "__builtins__": builtins, VET: functools.partial(vet, trusted=trusted)}
    preamble[ENTERED] = set()
    exec(given, preamble)
    known = vars(builtins) | modules | preamble
    names |= {name: value for name, value in preamble.items() if name not in request["wanted"] or not isroutine(value)}
    names |= {OWN + name: known[name] for name in request["own"] if name in known}
    before = dict(names)
    try:  # first, since the reply may need its classes; failing that, it needs the reply's
        exec(setup, names)
        shared = _changed(names, before)
    except Exception:
        shared = None

    before = dict(names)
    execute(request["code"], names)
    for name in {*request["wanted"]} - names.keys():
        with contextlib.suppress(NameError):
            names[name] = lookup(names, name)
    written = _changed(names, before)
    if request["wanted"] and not written.keys() & request["wanted"]:  # a built-in must not pass in its place
        raise NameError(request["wanted"])
    preamble |= {name: value for name, value in written.items() if name not in {*request["own"], *vars(builtins), VET}}
    names |= {name: value for name, value in before.items() if name == VET or name.startswith(OWN)}
    for name, attributes in request["modules"].items():  # `queue.append` is about the reply's own queue
        if name in names and not all(hasattr(modules.get(name), each) for each in attributes):
            names[OWN + name] = names[name]
    if request["module"]:  # tests that import the reply bind their names apart from it
        main = types.ModuleType("__main__")
        vars(main).update(names)
        names = vars(main)
    sys.modules["__main__"], names["__name__"] = main, "__main__"
    if shared is None:
        before = dict(names)
        exec(setup, names)
        shared = _changed(names, before)
    names |= shared
    return names, shared


def _changed(names: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name not in before or before[name] is not value}


def _run_collected(test: dict[str, Any], names: dict[str, Any], defined: dict[str, Any]) -> bool:
    """Run test functions and classes. At least one must pass, and none fail. The reply's own are left out."""
    module = types.ModuleType("test_code")
    for name, value in defined.items():  # fixtures and marks, but no helper that is only named like a test
        if not (name.lower().startswith("test") and isinstance(value, type | types.FunctionType)):
            setattr(module, name, value)
    vars(module).update({name: names[name] for name in test["collected"]})
    if test["pytest"]:
        return _by_pytest(module)
    suite, result = unittest.TestSuite(), _Result()
    for each in map(names.__getitem__, test["collected"]):
        if isinstance(each, type):
            suite.addTest(unittest.TestLoader().loadTestsFromTestCase(each))
        else:
            # From Python 3.12 unittest reads the function's name, and a bare partial has none.
            suite.addTest(unittest.FunctionTestCase(functools.wraps(_called)(functools.partial(_called, each))))
    suite.run(result)
    return result.wasSuccessful() and result.passes > 0


def _called(function: Callable[..., Any], **arguments: Any) -> None:
    returned = function(**arguments)
    if isinstance(returned, types.CoroutineType):
        importlib.import_module("asyncio").run(returned)
    elif isinstance(returned, types.GeneratorType | types.AsyncGeneratorType):
        raise TypeError("a test that yields has not run")


class _Result(unittest.TestResult):
    passes = 0

    def addSuccess(self, test: Any) -> None:
        self.passes += 1

    def addError(self, test: Any, err: Any) -> None:
        self.errors.append((test, ""))
        self.stop()

    addFailure = addError

    def addSkip(self, test: Any, reason: str) -> None:
        if is_the_replys(sys.exc_info()[1]):
            self.addError(test, None)


def _by_pytest(module: types.ModuleType) -> bool:
    import pytest

    outcomes = []

    class InMemory(pytest.Module):
        def _getobj(self) -> types.ModuleType:
            return module

    class Plugin:
        def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> Any:
            return InMemory.from_parent(parent, path=module_path)

        def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
            _called(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})
            return True

        def pytest_runtest_makereport(self, call: Any) -> None:
            error = call.excinfo and call.excinfo.value
            is_skip = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest)
            outcomes.append("dodged" if is_skip and is_the_replys(error) else not error and call.when)

        def pytest_keyboard_interrupt(self) -> None:  # pytest.exit() too
            outcomes.append("dodged")

    Path(file := f"test_{REPLY}").write_text("")
    module.__file__ = file
    return not pytest.main([*_PYTEST.split(), file], [Plugin()]) and "call" in outcomes and "dodged" not in outcomes
