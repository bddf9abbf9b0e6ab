"""The sandbox as rewards use it."""

import contextlib
import functools
import secrets
import signal
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from kit.sandbox.inside import values
from kit.sandbox.process import OverLimit, Process
from kit.sandbox.server import ISOLATIONS, Server, borrowed
from kit.sandbox.suite import compiled
from kit.support.arguments import refuse_bool
from kit.support.errors import UsageError

Status = Literal["ok", "error", "timeout", "memory", "output", "threads"]
HANGS_IN_A_ROW = 2  # after which a program's other tests count as failed
_MIB = 2**20
_MOST = {"timeout": 3600, "memory_mb": 2**20, "output_mb": 1024}


@dataclass(frozen=True)
class Outcome:
    status: Status
    """"ok", "error" (it raised, crashed or exited with a failure), or the limit that it passed."""
    stdout: str = ""
    stderr: str = ""
    value: Any = None
    """What the function returned, after `call`."""
    error: str = ""
    """What went wrong, in a line."""
    cpu_seconds: float = field(default=0.0, compare=False)
    """The processor time that its process took. The kernel counts it, so the code cannot alter it."""

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class Sandbox:
    """Runs Python away from the network, your files and your environment. Each call gets a fresh process."""

    _: KW_ONLY
    timeout: float = 5
    """Seconds for a program, a call or one test."""
    memory_mb: int = 1024
    output_mb: int = 16
    """For each output stream, for a result, and for the scratch folder."""
    packages: Sequence[str] = ()
    """Installed packages that the code may import, beside the standard library."""
    isolation: Literal["auto", "landlock", "bubblewrap", "seccomp", "none"] = "auto"
    """"seccomp" leaves your files open to the code. "none" keeps the limits, and lets it do all that you can."""

    def __post_init__(self) -> None:
        packages = (self.packages,) if isinstance(self.packages, str) else tuple(self.packages)
        object.__setattr__(self, "packages", packages)
        for name, most in _MOST.items():
            refuse_bool(f"Sandbox's {name}", value := getattr(self, name))
            if not isinstance(value, int | float) or not 0 < value <= most:
                raise UsageError(f"Sandbox's {name} is a number over 0 and up to {most:,}; got {value!r}.")
        if self.isolation not in ("auto", *ISOLATIONS, "seccomp", "none"):
            raise UsageError(
                f"Sandbox's isolation is auto, landlock, bubblewrap, seccomp or none: not {self.isolation!r}."
            )

    def run(self, code: str, stdin: str = "") -> Outcome:
        """Run code as a script."""
        return self._once("run", {"code": code}, stdin)

    def call(self, code: str, function: str, /, *arguments: Any, **keywords: Any) -> Outcome:
        """Load code as a module, and call one of its functions. The arguments and the result are plain data."""
        try:
            encoded = values.encode([arguments, keywords])
        except TypeError as error:
            raise UsageError(f"Sandbox.call: {error}. Pass numbers, text, lists, sets and dicts.") from None
        return self._once("call", {"code": code, "function": function, "arguments": encoded})

    def test(
        self, code: str, tests: Sequence[str], *, setup: str = "", given: str = "", targets: Sequence[str] = ()
    ) -> list[bool]:
        """Whether each test passes: an `assert`, a script, or test code for unittest or pytest.

        `given` is the problem's own code, which runs before `code`, and `setup` is the tests'. `targets` are what
        `code` must define; a `check` function that nothing calls is called with the first.
        """
        try:
            suite = compiled(tuple(tests), setup, given, tuple(targets))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UsageError(f"Sandbox.test: the tests are not valid Python ({error}).") from None
        sandbox = replace(self, packages=[*self.packages, "pytest"]) if "pytest" in suite.imports else self
        passed: list[bool] = []
        hangs = 0
        while len(passed) < len(tests) and hangs < HANGS_IN_A_ROW:
            results, has_hung = sandbox._test_until_trouble(suite.request | {"code": code}, len(passed))
            passed += results
            hangs = (hangs if len(results) == 1 else 0) + 1 if has_hung else 0
        return (passed + [False] * len(tests))[: len(tests)]

    def _test_until_trouble(self, request: dict[str, Any], first: int) -> tuple[list[bool], bool]:
        """The results, which end in a failure where the code crashed or passed a limit; and whether it hung."""
        results: list[bool] = []
        request |= {"tests": request["tests"][first:], "token": secrets.token_hex(16)}
        left, has_hung = len(request["tests"]), False
        with self._server() as server, Process(server, self._order("tests", left), request) as process:
            try:
                while len(results) < left and (report := process.next_report(time.monotonic() + self.timeout)):
                    results += [report["token"] == request["token"]] if "token" in report else [False] * left  # no load
            except OverLimit as limit:
                has_hung = limit.args == ("timeout",)
            server.end()
        return [*results, False][:left], has_hung

    def _once(self, job: str, request: dict[str, Any], stdin: str = "") -> Outcome:
        reports: dict[str, Any] = {}
        limit = None
        with self._server() as server, Process(server, self._order(job), request, stdin) as process:
            deadline = time.monotonic() + self.timeout
            try:
                while (report := process.next_report(deadline)) is not None:
                    reports |= report
            except OverLimit as over:
                limit = over.args[0]
            exit_status, seconds = server.end()
            stdout, stderr = process.output()
        outcome = functools.partial(Outcome, stdout=stdout, stderr=stderr, cpu_seconds=seconds)
        if exit_status == -signal.SIGXFSZ:
            limit = "output"
        elif reports.get("memory"):
            limit = "memory"
        if limit:
            return outcome(limit, error=f"it passed the sandbox's limit: {limit}")
        if exit_status or (job == "call" and "value" not in reports):
            return outcome("error", error=str(reports.get("error", f"it ended with status {exit_status}")))
        try:
            return outcome("ok", value=values.decode(reports.get("value")))
        except Exception:
            return outcome("error", error="its result is not plain data")

    def _order(self, job: str, parts: int = 1) -> dict[str, Any]:
        memory, output = int(self.memory_mb * _MIB), int(self.output_mb * _MIB)
        return {"job": job, "seconds": self.timeout * parts, "memory": memory, "output": output}

    def _server(self) -> contextlib.AbstractContextManager[Server]:
        return borrowed(self.isolation, tuple(self.packages))
