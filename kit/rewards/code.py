"""A reward for Python that passes tests."""

import ast
import contextlib
import itertools
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kit.rewards.base import Batch, Failure, Reward, Score, question_of
from kit.rewards.fences import fenced, final_part
from kit.sandbox.running import HANGS_IN_A_ROW, Sandbox
from kit.sandbox.server import CORES
from kit.support.errors import UsageError

LONGEST_CODE = 200_000  # characters
_LANGUAGES = ("python", "python3", "py")
_COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output", "public_tests", "verification_info")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solution")
_UNITTEST = """import unittest
assert unittest.TestLoader().loadTestsFromTestCase({}).run(unittest.TestResult()).wasSuccessful()"""
_USUAL = Sandbox()


def python_tests(*, tests: str | None = None, sandbox: Sandbox = _USUAL) -> Reward:
    """The share of its row's tests that the reply's code passes. `tests` names their column, if it is unusual."""

    def one(text: str, question: str, row: Mapping[str, Any]) -> Score:
        cases = _cases(row, tests)
        if not cases:
            return None
        code = _code_in(text, row.get("entry_point"))
        if not code.strip() or len(code) > LONGEST_CODE:
            return 0.0
        if all(isinstance(case, str) for case in cases):
            return _asserted(sandbox, code, cases, question, row)
        return _printed(sandbox, code, cases)

    def score(batch: Batch) -> list[Score]:
        with ThreadPoolExecutor(CORES) as pool:
            return list(pool.map(one, batch.texts, map(question_of, batch.prompts), batch.rows))

    options = {"tests": tests, "sandbox": sandbox}
    return Reward(
        "python_tests", score, options, waits=True, is_task=True, needs_an_example=True, good_reply=_known_solution
    )


def _known_solution(row: Mapping[str, Any]) -> str | None:
    """Only a guess, from a column's name, so the check trusts it no further than it passes."""
    code = next((row[name] for name in _SOLUTION_COLUMNS if isinstance(row.get(name), str)), None)
    return code and (code if "```" in code else f"```python\n{code}\n```")


def _code_in(text: str, entry_point: str | None) -> str:
    """The last block that defines something, since an example of its use often follows it."""
    said = final_part(text)
    found = fenced(said, _LANGUAGES) or [said]
    name = re.escape(entry_point) if entry_point else r"\w+"
    defining = [code for code in found if re.search(rf"^[ \t]{{0,40}}(?:def|class) {name}\b", code, re.MULTILINE)]
    return textwrap.dedent(defining[-1]) if defining else found[-1]


def _cases(row: Mapping[str, Any], column: str | None) -> Sequence[Any]:
    """Pieces of Python that raise on a wrong solution, or pairs of a program's input and output."""
    present = [name for name in ([column] if column else _COLUMNS) if name in row]
    if not present and not (column or {"inputs", "outputs"} <= row.keys() or {"input", "output"} <= row.keys()):
        raise UsageError(
            f"python_tests finds no tests. The data has the columns: {', '.join(row) or 'none'}. "
            'Name the right one, as in python_tests(tests="checks").'
        )
    if column and not present:
        raise UsageError(f"python_tests names the column {column!r}, but the data has: {', '.join(row) or 'none'}.")
    cell = next((row[name] for name in present if row[name]), None) if present else row
    try:
        return _read(cell)
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"python_tests cannot read the tests {repr(cell)[:100]}. Give asserts, or objects with an input and an "
            "output."
        ) from None


def _read(cell: Any) -> Sequence[Any]:
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):  # a list in a CSV cell
        try:
            cell = json.loads(cell)
        except ValueError:
            with contextlib.suppress(SyntaxError, ValueError):
                cell = ast.literal_eval(cell)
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
    if function := cell.get("fn_name"):  # APPS wraps some results in a list
        return [f"r = {function}(*{given!r}); assert r == {want!r} or [r] == {want!r}" for given, want in pairs]
    return [(_as_text(given), _as_text(want)) for given, want in pairs]


def _statements(source: str) -> list[str]:
    """Each assert is a test where there is nothing else. Other test code is one test."""
    tree = _parsed(source)
    if tree and tree.body and all(isinstance(statement, ast.Assert) for statement in tree.body):
        return [ast.unparse(statement) for statement in tree.body]
    return [source]


def _asserted(sandbox: Sandbox, code: str, cases: Sequence[str], question: str, row: Mapping[str, Any]) -> Score:
    entry_point, given = row.get("entry_point"), ""
    setup = "\n".join(_as_text(row[name]) for name in _SETUP_COLUMNS if row.get(name))
    if entry_point:
        given = _stub_in(question, entry_point)
        code = _completed(given, code)
    runnable = [_with_calls(case, entry_point) for case in cases]
    if None in runnable or not _parsed(setup):
        return Failure("a test in this row is not valid Python, or checks nothing")
    targets = [entry_point] if entry_point and entry_point.isidentifier() else []
    passed = sandbox.test(code, list(filter(None, runnable)), setup=setup, given=given, targets=targets)
    return sum(passed) / len(passed)


def _with_calls(case: str, entry_point: str | None) -> str | None:
    """Code that only defines `check`, `test_...` functions or unittest classes would pass any solution."""
    tree = _parsed(case)
    if tree is None:
        return None
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    rest = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    used = {node.id for statement in rest for node in ast.walk(statement) if isinstance(node, ast.Name)}
    calls = [f"{name}()" for name in defined if name.startswith("test") and name not in used]
    if entry_point and "check" in set(defined) - used:
        calls.append(f"check({entry_point})")
    suites = [node for node in tree.body if isinstance(node, ast.ClassDef) and "TestCase" in ast.unparse(node)]
    calls += [_UNITTEST.format(suite.name) for suite in suites]
    checks = (node for statement in rest for node in ast.walk(statement))
    does_something = any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in checks)
    return "\n".join([case, *calls]) if calls or does_something else None


def _stub_in(question: str, entry_point: str) -> str:
    """The code that the prompt shows and the reply completes, without any words before it."""
    for shown in [*fenced(question, _LANGUAGES), question]:
        starts = (match.start() for match in re.finditer(r"^(?:from|import|def|class) ", shown, re.MULTILINE))
        for start in itertools.islice(starts, 5):
            if f"def {entry_point}" in shown[start:] and _parsed(shown[start:]):
                return shown[start:]
    return ""


def _completed(stub: str, code: str) -> str:
    """An indented reply is the function's body. A whole function replaces the stub's, and keeps its imports."""
    futures = "".join(re.findall(r"^from __future__ .*\n", code, re.MULTILINE))
    return f"{futures}{stub}\n{code.replace(futures, '', 1)}"


def _printed(sandbox: Sandbox, code: str, cases: Sequence[tuple[str, str]]) -> float:
    passed = hangs = 0
    for given, wanted in cases:
        outcome = sandbox.run(textwrap.dedent(code), given)
        passed += outcome.ok and _lines(outcome.stdout) == _lines(wanted)
        hangs = hangs + 1 if outcome.status == "timeout" else 0
        if hangs == HANGS_IN_A_ROW:
            break
    return passed / len(cases)


def _lines(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _parsed(source: str) -> ast.Module | None:
    """For the data's code. A reply's is never parsed in this process."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(source)
    return None
