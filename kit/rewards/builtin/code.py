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

from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.fences import fenced
from kit.rewards.base import Batch, Failure, Reward, Score, question_of
from kit.rewards.builtin import suites
from kit.sandbox.readable import package_files
from kit.sandbox.running import HANGS_IN_A_ROW, Sandbox
from kit.sandbox.suite import Suite, compiled, is_installed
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
_TOP_LEVEL = re.compile(r"^(?:@.*+\n){0,20}+[^\s#)\]}].*+(?:\n(?:[ \t\r#)\]}].*+)?(?=\n|\Z))*+", re.MULTILINE)
_ASSIGNED = re.compile(r"^(\w++)(?:: [^=\n]++| *+)=(?!=)", re.MULTILINE)
_IMPORTED = re.compile(r"^(?:from \S++ )?import (\([^()]*+\)|[^#;\n]*+)", re.MULTILINE)
_NAME = re.compile(r"(?<![\w.])\w+")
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
        return _printed(sandbox, program_in(text), [case for case in cases if isinstance(case, tuple)])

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
        return _with_needs(found, places)
    return found[max(last.values(), default=-1)]


def program_in(text: str) -> str:
    """A reply's last block that reads and prints. A sketch or an example of use seldom does both."""
    found = _blocks(text)
    ranks = [(bool(_PRINTS.search(code)), bool(_READS.search(code)), place) for place, code in enumerate(found)]
    return _with_needs(found, [max(ranks)[-1]])


def _with_needs(blocks: list[str], places: list[int]) -> str:
    """These blocks, after the last definition or import, in any other, of each name that they use and lack."""
    if len(blocks) == 1:
        return blocks[0]
    code = "\n".join(textwrap.dedent(blocks[place]) for place in places)
    statements: list[str] = []
    for place, block in enumerate(blocks):
        parts = [] if place in places else _TOP_LEVEL.findall(textwrap.dedent(block))
        # A variable counts only in an earlier block that does nothing but define, and so is no example of use.
        is_set_up = place < places[0] and all(map(_bound_by, parts)) and not _READS.search(block)
        statements += [part for part in parts if is_set_up or not _ASSIGNED.match(part)]
    sources = {name: place for place, statement in enumerate(statements) for name in _bound_by(statement)}
    seen = {name for part in _TOP_LEVEL.findall(code) for name in _bound_by(part)} | {*_DEFINITION.findall(code)}
    pending, kept = ["*", *_NAME.findall(code)], set[int]()
    while pending:
        if (name := pending.pop()) in sources and name not in seen and sources[name] not in kept:
            kept.add(sources[name])
            pending += _NAME.findall(statements[sources[name]])
    return _after_futures("\n".join(statements[place] for place in sorted(kept)), code) if kept else code


def _bound_by(statement: str) -> list[str]:
    if imported := _IMPORTED.match(statement):
        return [each.split()[-1].partition(".")[0] for each in imported[1].strip("()").split(",") if each.strip()]
    is_definition = statement.startswith(("@", "def ", "async def ", "class "))
    found = _DEFINITION.search(statement) if is_definition else _ASSIGNED.match(statement)
    return [found[1]] if found else []


def packages_needed(row: Mapping[str, Any], tests: str | None) -> set[str]:
    """The installed packages that a row's tests import, and that the sandbox has to be told of."""
    asserts = tuple(case for case in suites.cases_of(row, tests) if isinstance(case, str))
    suite = _suite(asserts, _given(question_of(row.get("prompt")), row)[0], row)
    imports = set() if isinstance(suite, Failure) else suite.imports
    return set(filter(is_installed, imports - sys.stdlib_module_names - {*_ALWAYS_ALLOWED}))


def _blocks(text: str) -> list[str]:
    visible = final_answer(text).part
    return fenced(visible, _LANGUAGES) or [visible]


def _asserted(sandbox: Sandbox, text: str, cases: tuple[str, ...], question: str, row: Mapping[str, Any]) -> Score:
    given, stub = _given(question, row)
    suite, entry_point = _suite(cases, given, row), row.get("entry_point")
    if isinstance(suite, Failure):
        return suite
    allowed = {*sys.stdlib_module_names, *package_files(sandbox.packages), *sandbox.packages, *_ALWAYS_ALLOWED}
    if missing := sorted(suite.imports - allowed):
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
