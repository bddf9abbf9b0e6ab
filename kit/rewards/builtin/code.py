"""A reward for Python that passes tests."""

import itertools
import math
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from kit.rewards.answers.fences import fenced, final_part
from kit.rewards.base import Batch, Failure, Reward, Score, question_of
from kit.rewards.builtin import suites
from kit.sandbox.readable import package_files
from kit.sandbox.running import HANGS_IN_A_ROW, Sandbox
from kit.sandbox.suite import Suite, compiled
from kit.support.env_vars import CORES

LONGEST_CODE = 200_000  # characters
_LANGUAGES = ("python", "python3", "py")
_SOLUTION_COLUMNS = ("canonical_solution", "reference_solution", "solution", "solutions", "completion", "code")
_ALWAYS_ALLOWED = ("pytest", "sortedcontainers")  # LeetCode offers the second
_READS = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0|\bfileinput\b")
_PRINTS = re.compile(r"\bprint\b|\bstdout\b|\bwrite\(1")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_DEFINITION = re.compile(r"^[ \t]{0,40}(?:def|async def|class) (\w+)", re.MULTILINE)
_STATEMENT = re.compile(r"^(?:from|import|def|class) ", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ .*\n", re.MULTILINE)
_USUAL = Sandbox()


def python_tests(*, tests: str | None = None, sandbox: Sandbox = _USUAL) -> Reward:
    """The share of its row's tests that the reply's code passes. `tests` names their column, if it is unusual."""

    def one(text: str, question: str, row: Mapping[str, Any]) -> Score:
        cases = suites.cases_of(row, tests)
        if not cases:
            return None
        if asserts := tuple(case for case in cases if isinstance(case, str)):
            return _asserted(sandbox, text, asserts, question, row)
        return _printed(sandbox, _program_in(text), [case for case in cases if isinstance(case, tuple)])

    def idle_replies(row: Mapping[str, Any]) -> list[str]:
        """Programs that return or print a constant."""
        asserts = tuple(case for case in suites.cases_of(row, tests) if isinstance(case, str))
        if not asserts:
            return [_block("print(0)"), _block("pass")]
        suite = _suite(asserts, "", row)
        names = [] if isinstance(suite, Failure) else suite.wanted
        owner, _, method = (row.get("entry_point") or "").partition("().")
        heads = [f"class {owner}:\n    def {method}"] if method else [f"def {name}" for name in names]
        return [_block("\n".join(f"{head}(*args, **kwargs): return {x}" for head in heads)) for x in (0, None) if heads]

    def score(batch: Batch) -> list[Score]:
        with ThreadPoolExecutor(CORES) as pool:
            return list(pool.map(one, batch.texts, map(question_of, batch.prompts), batch.rows))

    options = {"tests": tests, "sandbox": sandbox}
    return Reward(
        "python_tests", score, options, waits=True, is_task=True, needs_an_example=True,
        good_reply=_known_solution, idle_replies=idle_replies,
    )  # fmt: skip


def _known_solution(row: Mapping[str, Any]) -> str | None:
    """A row's first reference solution that is Python 3, with the stub that it completes."""
    entry_point = row.get("entry_point")
    stub = _given(question_of(row.get("prompt")), row)[1]
    for name in _SOLUTION_COLUMNS:
        cell = suites.literal(row.get(name))
        cell = cell.get("solution") if isinstance(cell, Mapping) else cell  # as in CodeContests
        for each in cell if isinstance(cell, list) else [cell]:
            if isinstance(each, str) and each.strip():
                code = [each, *fenced(each, _LANGUAGES)][-1] if re.search("^```", each, re.MULTILINE) else each
                code = _completed(stub if code.lstrip("\r\n")[:1].isspace() else "", code, entry_point)
                if suites.parsed(code) and ("(" in code or "=" in code):
                    return each if each.lstrip().startswith("```") else _block(code)
    return None


def _block(code: str) -> str:
    return f"```python\n{code.strip()}\n```"


def code_in(text: str, defining: str = "") -> str:
    """A reply's Python: the last block that defines each name in `defining`, since examples of its use often follow.

    Failing that, its last block that defines anything, its last block, or all that it says outside its thinking.
    """
    found = _blocks(text)
    last: dict[str, int] = {}
    for place, code in enumerate(found):
        last |= dict.fromkeys([*_DEFINITION.findall(code), *re.findall(r"^(\w+) ?= ?lambda\b", code, re.M)], place)
    if places := sorted({last[name] for name in re.findall(r"\w+", defining) if name in last}):
        return found[places[0]] if len(places) == 1 else "\n".join(textwrap.dedent(found[place]) for place in places)
    return found[max(last.values(), default=-1)]


def _program_in(text: str) -> str:
    """A reply's last block that reads and prints. A sketch or an example of use seldom does both."""
    return max(reversed(_blocks(text)), key=lambda code: (bool(_PRINTS.search(code)), bool(_READS.search(code))))


def _blocks(text: str) -> list[str]:
    visible = final_part(text)
    return fenced(visible, _LANGUAGES) or [visible]


def _asserted(sandbox: Sandbox, text: str, cases: tuple[str, ...], question: str, row: Mapping[str, Any]) -> Score:
    given, stub = _given(question, row)
    suite, entry_point = _suite(cases, given, row), row.get("entry_point")
    if isinstance(suite, Failure):
        return suite
    allowed = {*sys.stdlib_module_names, *package_files(sandbox.packages), *sandbox.packages, *_ALWAYS_ALLOWED}
    if missing := sorted(suite.imports - allowed - {"solution"}):
        return Failure(f"the tests import {missing[0]}. Give python_tests sandbox=Sandbox(packages={missing})")
    code = code_in(text, " ".join(suite.wanted or cases))
    if not code.strip() or len(code) > LONGEST_CODE:
        return 0.0
    passed = _allowing(sandbox, given, code, *suite.imports - {"pytest"}).test(
        _completed(stub, code, entry_point),
        cases,
        setup=suites.setup_of(row),
        given=given,
        targets=[entry_point] if entry_point else [],
    )
    return sum(passed) / len(passed)


def _suite(cases: tuple[str, ...], given: str, row: Mapping[str, Any]) -> Suite | Failure:
    try:
        suite = compiled(cases, suites.setup_of(row), given, (row["entry_point"],) if row.get("entry_point") else ())
    except (SyntaxError, ValueError, RecursionError) as error:
        return Failure(f"a test in this row is not valid Python: {error}")
    return Failure(suite.fault) if suite.fault else suite


def _allowing(sandbox: Sandbox, *sources: str) -> Sandbox:
    named = [name for name in _ALWAYS_ALLOWED if any(name in source for source in sources)]
    return replace(sandbox, packages=[*sandbox.packages, *named]) if named else sandbox


def _given(question: str, row: Mapping[str, Any]) -> tuple[str, str]:
    """The problem's own code, which runs before the reply's; and the part of it that the reply completes."""
    entry_point = row.get("entry_point")
    # Without an entry point, code in the prompt could be what the reply is to correct.
    cells = [row.get("preamble"), *([row.get("prompt"), question] if entry_point else [])]
    texts = [cell for cell in cells if isinstance(cell, str)]
    stub = next(filter(None, (_stub_in(text, entry_point) for text in texts)), "") if entry_point else ""
    preamble = next((text for text in texts if _STATEMENT.search(text) and suites.parsed(text)), "")
    code = preamble if stub in preamble else f"{preamble}\n{stub}"
    # Starter code names List and its like without importing them.
    return _after_futures("from typing import Dict, List, Optional, Set, Tuple", code), stub


def _stub_in(question: str, entry_point: str) -> str:
    """The code that the prompt shows and the reply completes, without any words before it."""
    for shown in [*fenced(question, _LANGUAGES), question]:
        for start in itertools.islice((match.start() for match in _STATEMENT.finditer(shown)), 5):
            if f"def {entry_point}" in shown[start:] and suites.parsed(shown[start:]):
                return shown[start:]
    return ""


def _completed(stub: str, code: str, entry_point: str | None) -> str:
    """A reply's code joined to the prompt's stub: as its body if indented, or as a whole function with its imports."""
    return _after_futures(stub, textwrap.dedent(code) if not stub or entry_point in _DEFINITION.findall(code) else code)


def _after_futures(first: str, code: str) -> str:
    """`first` and then `code`, whose `__future__` imports must open the program."""
    return "".join([*_FUTURE.findall(code), first, "\n", _FUTURE.sub("", code)])


def _printed(sandbox: Sandbox, code: str, cases: Sequence[tuple[str, str]]) -> float:
    if not code.strip() or len(code) > LONGEST_CODE:
        return 0.0
    passed = hangs = 0
    for given, wanted in cases:
        outcome = _allowing(sandbox, code).run(textwrap.dedent(code), given)
        passed += outcome.ok and _is_same_output(outcome.stdout, wanted)
        hangs = hangs + 1 if outcome.status == "timeout" else 0
        if hangs == HANGS_IN_A_ROW:
            break
    return passed / len(cases)


def _is_same_output(printed: str, wanted: str) -> bool:
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, wanted))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return ours == theirs or all(map(_is_same_word, itertools.chain(*ours), itertools.chain(*theirs)))


def _is_same_word(printed: str, wanted: str) -> bool:
    """Words and integers must be as written. A decimal may be off by the tolerance."""
    if printed == wanted or not (re.search(r"\.|[eE][-+]", wanted) and all(map(_NUMBER.fullmatch, (printed, wanted)))):
        return printed == wanted
    tolerance = suites.TOLERANCE
    return math.isfinite(float(wanted)) and math.isclose(
        float(printed), float(wanted), rel_tol=tolerance, abs_tol=tolerance
    )
