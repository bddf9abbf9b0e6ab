"""A reward for Python that passes tests."""

import itertools
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kit.rewards.answers.fences import fenced, final_part
from kit.rewards.base import Batch, Failure, Reward, Score, question_of
from kit.rewards.builtin import suites
from kit.sandbox.readable import package_files
from kit.sandbox.running import HANGS_IN_A_ROW, Sandbox
from kit.support.env_vars import CORES

LONGEST_CODE = 200_000  # characters
_LANGUAGES = ("python", "python3", "py")
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solution")
_DEFINITION = re.compile(r"^[ \t]{0,40}(?:def|async def|class) (\w+)", re.MULTILINE)
_USUAL = Sandbox()


def python_tests(*, tests: str | None = None, sandbox: Sandbox = _USUAL) -> Reward:
    """The share of its row's tests that the reply's code passes. `tests` names their column, if it is unusual."""

    def one(text: str, question: str, row: Mapping[str, Any]) -> Score:
        cases = suites.cases_of(row, tests)
        if not cases:
            return None
        asserts = [case for case in cases if isinstance(case, str)]
        code = code_in(text, row.get("entry_point") or " ".join(asserts))
        if not code.strip() or len(code) > LONGEST_CODE:
            return 0.0
        if asserts:
            return _asserted(sandbox, code, asserts, question, row)
        return _printed(sandbox, code, [case for case in cases if isinstance(case, tuple)])

    def score(batch: Batch) -> list[Score]:
        with ThreadPoolExecutor(CORES) as pool:
            return list(pool.map(one, batch.texts, map(question_of, batch.prompts), batch.rows))

    options = {"tests": tests, "sandbox": sandbox}
    return Reward(
        "python_tests", score, options, waits=True, is_task=True, needs_an_example=True, good_reply=_known_solution
    )


def _known_solution(row: Mapping[str, Any]) -> str | None:
    """A row's reference solution, guessed from a column's name, so the check trusts it no further than it passes."""
    code = next((row[name] for name in _SOLUTION_COLUMNS if isinstance(row.get(name), str)), None)
    return code and (code if "```" in code else f"```python\n{code}\n```")


def code_in(text: str, defining: str = "") -> str:
    """A reply's Python: the last block that defines a name in `defining`, since examples of its use often follow.

    Failing that, its last block, or else all that it says outside its thinking.
    """
    visible = final_part(text)
    found = fenced(visible, _LANGUAGES) or [visible]
    named = set(re.findall(r"\w+", defining))
    definitions = [code for code in found if _DEFINITION.search(code)]
    fitting = [code for code in definitions if named & set(_DEFINITION.findall(code))]
    return (fitting or definitions or found)[-1]


def _asserted(sandbox: Sandbox, code: str, cases: Sequence[str], question: str, row: Mapping[str, Any]) -> Score:
    entry_point, setup = row.get("entry_point"), suites.setup_of(row)
    tests = list(filter(None, (suites.runnable(case, entry_point) for case in cases)))
    if len(tests) < len(cases) or not suites.parsed(setup):
        return Failure("a test in this row is not valid Python, or checks nothing")
    allowed = {*sys.stdlib_module_names, *package_files(sandbox.packages), *sandbox.packages, "solution"}
    if missing := sorted({name for source in [setup, *tests] for name in suites.imports_of(source)} - allowed):
        return Failure(f"the tests import {missing[0]}. Give python_tests sandbox=Sandbox(packages={missing})")
    given = _stub_in(question, entry_point) if entry_point else ""
    targets = [entry_point] if entry_point and entry_point.isidentifier() else []
    passed = sandbox.test(_completed(given, code, entry_point), tests, setup=setup, given=given, targets=targets)
    return sum(passed) / len(passed)


def _stub_in(question: str, entry_point: str) -> str:
    """The code that the prompt shows and the reply completes, without any words before it."""
    for shown in [*fenced(question, _LANGUAGES), question]:
        starts = (match.start() for match in re.finditer(r"^(?:from|import|def|class) ", shown, re.MULTILINE))
        for start in itertools.islice(starts, 5):
            if f"def {entry_point}" in shown[start:] and suites.parsed(shown[start:]):
                return shown[start:]
    return ""


def _completed(stub: str, code: str, entry_point: str | None) -> str:
    """A reply's code joined to the prompt's stub: as its body if indented, or as a whole function with its imports."""
    if not stub or entry_point in _DEFINITION.findall(code):
        code = textwrap.dedent(code)
    futures = "".join(re.findall(r"^from __future__ .*\n", code, re.MULTILINE))
    # Starter code names List and its like without importing them.
    return f"{futures}from typing import Dict, List, Optional, Set, Tuple\n{stub}\n{code.replace(futures, '', 1)}"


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
