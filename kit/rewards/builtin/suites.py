"""A row's tests, from the shapes that code datasets keep them in."""

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from kit.support.errors import UsageError

Case = str | tuple[str, str]
"""Python that raises on a wrong solution, or a program's input and output."""

COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output", "public_tests", "verification_info")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_UNITTEST = """import unittest
assert unittest.TestLoader().loadTestsFromTestCase({}).run(unittest.TestResult()).wasSuccessful()"""
# The expected result was stored as JSON, which has no tuples; and APPS wraps some results in a list.
_BY_NAME = """import json
found = json.loads(json.dumps({function}(*{arguments!r})))
assert found in {results!r} or [found] in {results!r}"""


def cases_of(row: Mapping[str, Any], column: str | None) -> list[Case]:
    present = [name for name in ([column] if column else COLUMNS) if name in row]
    if not present and (column or not ({"inputs", "outputs"} <= row.keys() or {"input", "output"} <= row.keys())):
        raise UsageError(
            f"python_tests finds no tests. The data has the columns: {', '.join(row) or 'none'}. "
            'Name the right one, as in python_tests(tests="checks").'
        )
    cell = next((row[name] for name in present if row[name]), None) if present else row
    try:
        return [*_read(cell), *([] if column else _read(row.get("private_tests")))]
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"python_tests cannot read the tests {repr(cell)[:100]}. Give asserts, or objects with an input and an "
            "output."
        ) from None


def setup_of(row: Mapping[str, Any]) -> str:
    return "\n".join(_as_text(row[name]) for name in _SETUP_COLUMNS if row.get(name))


def runnable(case: str, entry_point: str | None) -> str | None:
    """A test, with calls to the `check`, `test_...` functions and unittest classes that it only defines, since it
    would otherwise pass any solution. None if it does not parse, or checks nothing."""
    tree = parsed(case)
    if tree is None:
        return None
    if len(tree.body) == 1 and isinstance(only := tree.body[0], ast.Expr) and isinstance(only.value, ast.Compare):
        return f"assert {ast.unparse(only)}"
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    rest = [node for node in tree.body if node not in functions and not isinstance(node, ast.ClassDef)]
    executed = [node for statement in rest for node in ast.walk(statement)]
    used = {node.id for node in executed if isinstance(node, ast.Name)}
    calls = [
        f"{node.name}()" if isinstance(node, ast.FunctionDef) else f"import asyncio; asyncio.run({node.name}())"
        for node in functions
        if node.name.startswith("test") and node.name not in used
    ]
    if entry_point and "check" in {node.name for node in functions} - used:
        calls.append(f"check({entry_point})")
    suites = [node for node in tree.body if isinstance(node, ast.ClassDef) and "TestCase" in ast.unparse(node)]
    calls += [_UNITTEST.format(suite.name) for suite in suites]
    is_run = calls or any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in executed)
    can_fail = any(word in case for word in ("assert", "raise", "fail", "exit"))
    return "\n".join([case, *calls]) if is_run and can_fail else None


def imports_of(source: str) -> set[str]:
    nodes = list(ast.walk(parsed(source) or ast.Pass()))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {module.partition(".")[0] for module in modules}


def parsed(source: str) -> ast.Module | None:
    """Parse the data's code; None if it is invalid. A reply's is never parsed in this process."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(source)
    return None


def _read(cell: Any) -> Sequence[Case]:
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):  # a list in a CSV cell
        cell = _literal(cell)
    if not cell:
        return []
    if isinstance(cell, str):
        return _statements(cell)
    if not isinstance(cell, Mapping):
        return [case for each in cell for case in ([each] if isinstance(each, str) else _read(each))]
    if "test_cases" in cell:
        return _read(cell["test_cases"])
    inputs, outputs = (cell["inputs"], cell["outputs"]) if "inputs" in cell else (cell["input"], cell["output"])
    is_one_call = "input" in cell and cell.get("fn_name")  # whose input lists its arguments
    is_several = isinstance(inputs, list) and isinstance(outputs, list) and not is_one_call
    pairs = list(zip(inputs, outputs, strict=True)) if is_several else [(inputs, outputs)]
    if function := cell.get("fn_name"):
        return [_by_name(function, given, wanted) for given, wanted in pairs]
    return [(_as_text(given), _as_text(wanted)) for given, wanted in pairs]


def _by_name(function: str, arguments: Any, result: Any) -> str:
    if isinstance(arguments, str):  # LiveCodeBench writes each as a line of JSON
        arguments, result = list(map(_literal, arguments.strip().splitlines())), _literal(result)
    return _BY_NAME.format(function=function, arguments=arguments, results=[result])


def _statements(source: str) -> list[str]:
    """Split test code that is nothing but asserts into a test for each. Other test code is one test."""
    tree = parsed(source)
    if tree and tree.body and all(isinstance(statement, ast.Assert) for statement in tree.body):
        return [ast.unparse(statement) for statement in tree.body]
    return [source]


def _literal(text: Any) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(SyntaxError, TypeError, ValueError):
            return read(text)
    return text


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
