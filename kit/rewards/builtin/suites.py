"""A row's tests, from the shapes that code datasets keep them in."""

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kit.sandbox.suite import any_digits
from kit.support.errors import UsageError

Case = str | tuple[str, str]
"""Python that raises on a wrong solution, or a program's input and output."""

COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output", "public_tests", "verification_info")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
TOLERANCE = 1e-6  # for floats, absolute or relative, as contest judges have it
# The expected result was stored as JSON, which has no tuples.
_BY_NAME = """import json, math
def _agree(a, b):
    if type(a) is type(b) is list:
        return len(a) == len(b) and all(map(_agree, a, b))
    if type(a) is type(b) is dict:
        return a.keys() == b.keys() and all(_agree(a[key], b[key]) for key in b)
    if type(b) is float and type(a) in (int, float):
        return math.isclose(a, b, rel_tol={tolerance}, abs_tol={tolerance})
    return a == b
_found, _expected = json.loads(json.dumps({function}(*{arguments}))), json.loads({result!r})
assert _agree(_found, _expected)"""


class _Call(NamedTuple):
    function: str
    arguments: Any
    result: Any
    may_be_wrapped: bool


@any_digits()
def cases_of(row: Mapping[str, Any], column: str | None) -> list[Case]:
    present = [name for name in ([column] if column else COLUMNS) if name in row]
    if not present and (column or not ({"inputs", "outputs"} <= row.keys() or {"input", "output"} <= row.keys())):
        raise UsageError(
            f"python_tests finds no tests. The data has the columns: {', '.join(row) or 'none'}. "
            'Name the right one, as in python_tests(tests="checks").'
        )
    cell = next((row[name] for name in present if row[name]), None) if present else row
    try:
        cases = [*_read(cell), *([] if column else _read(row.get("private_tests")))]
        # APPS wraps each of a row's results in a list, or none.
        are_wrapped = all(case.may_be_wrapped for case in cases if isinstance(case, _Call))
        return [_by_name(case, are_wrapped) if isinstance(case, _Call) else case for case in cases]
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"python_tests cannot read the tests {repr(cell)[:100]}. Give asserts, or objects with an input and an "
            "output."
        ) from None


def setup_of(row: Mapping[str, Any]) -> str:
    return "\n".join(_as_text(row[name]) for name in _SETUP_COLUMNS if row.get(name))


def parsed(source: str) -> ast.Module | None:
    """Parse the data's code; None if it is invalid. A reply's is never parsed in this process."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(source)
    return None


def _read(cell: Any) -> Sequence[Case | _Call]:
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):  # a list in a CSV cell
        cell = literal(cell)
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
        return [_call(function, given, wanted) for given, wanted in pairs]
    return [(_as_text(given), _as_text(wanted)) for given, wanted in pairs]


def _call(function: str, arguments: Any, result: Any) -> _Call:
    if isinstance(arguments, str):  # LiveCodeBench writes each as a line of JSON
        return _Call(function, list(map(literal, arguments.strip().splitlines())), literal(result), False)
    return _Call(function, arguments, result, isinstance(result, list) and len(result) == 1)


def _by_name(call: _Call, is_wrapped: bool) -> str:
    result = json.dumps(call.result[0] if is_wrapped else call.result)
    return _BY_NAME.format(function=call.function, arguments=repr(call.arguments), result=result, tolerance=TOLERANCE)


def _statements(source: str) -> list[str]:
    """Split test code that is nothing but asserts into a test for each. Other test code is one test."""
    tree = parsed(source)
    if tree and tree.body and all(isinstance(statement, ast.Assert) for statement in tree.body):
        return [ast.unparse(statement) for statement in tree.body]
    return [source]


def literal(text: Any) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            return read(text)
    return text


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
