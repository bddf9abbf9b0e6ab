"""Tools to give a model, as in `Recipe(tools=[tools.python()])`."""

import functools
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.recipe.schema_tool import SchemaTool
from kit.sandbox import Sandbox
from kit.support.errors import ToolError, UsageError, did_you_mean

__all__ = ["mcp", "python"]

# As a notebook does, since models are trained to expect that.
_PRINTING_THE_LAST_VALUE = """
import ast, sys
tree, names = ast.parse(sys.stdin.read(), "<code>"), {"__name__": "__main__"}
last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
exec(compile(tree, "<code>", "exec"), names)
if last and (value := eval(compile(ast.Expression(last.value), "<code>", "eval"), names)) is not None:
    print(value)
"""


def python(sandbox: Sandbox | None = None) -> Callable[[str], str]:
    """A tool that runs the model's code in the sandbox, in a fresh process each time."""
    limits = sandbox or Sandbox()

    def python(code: str) -> str:
        """Run Python, and get what it prints. Nothing is kept between calls.

        Args:
            code: A whole program.
        """
        outcome = limits.run(_PRINTING_THE_LAST_VALUE, stdin=str(code))
        if not outcome.ok:
            raise ToolError(f"{outcome.error}\n{outcome.stdout}".strip())
        return outcome.stdout.rstrip() or "(no output)"

    python.keeps_its_own_time = True  # type: ignore[attr-defined]  # its wait for a free core is not a hang
    return python


def mcp(
    command_or_url: str | Sequence[str | Path],
    *,
    only: str | Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> list[SchemaTool]:
    """An MCP server's tools, or `only` those named. `env` and `cwd` are for a command, and `headers` for a URL.

    The server is asked for its tools now, and is not kept running until one is called. It has `timeout` seconds to
    start.
    """
    from kit.execution.mcp_client import Address, McpServer  # the SDK is slow to import

    target = _target(command_or_url)
    if (env or cwd) if isinstance(target, str) else headers:
        raise UsageError("tools.mcp takes env and cwd with a command, and headers with a URL. Leave the others out.")
    for name, value in [*(env or {}).items(), *(headers or {}).items()]:
        if not isinstance(value, str):
            raise UsageError(f"tools.mcp needs text for {name}; got {type(value).__name__}. Is its variable set?")
    if type(timeout) not in (int, float) or not timeout > 0:
        raise UsageError(f"tools.mcp's timeout is a number of seconds above 0; got {timeout!r}.")
    folder = str(Path(cwd or ".").expanduser().resolve())
    server = McpServer(Address(target, dict(env or {}), dict(headers or {}), folder, timeout))
    schemas = {schema["name"]: schema for schema in server.schemas()}
    # Sorted, since a server may list them in another order each time, which would change every prompt.
    names = sorted(schemas) if only is None else [only] if isinstance(only, str) else list(only)
    if not names:
        raise UsageError(f"There is no tool to take from {server}. Check its settings, and `only`.")
    for name in names:
        if name not in schemas:
            raise UsageError(f"There is no tool {name!r} on {server}. {did_you_mean(str(name), schemas)}")
    return [SchemaTool.of(schemas[name], functools.partial(mcp_call, server, name), server.ready) for name in names]


async def mcp_call(server: Any, name: str, /, **arguments: Any) -> str:
    """Call a server's tool. Runs have this function's name on record, in place of an address that may hold a key."""
    return await server.call(name, arguments)


def _target(given: Any) -> str | list[str]:
    """A URL, or a command's words."""
    if isinstance(given, str) and given.strip().lower().startswith(("http://", "https://")):
        return given.strip()
    try:
        words = shlex.split(given) if isinstance(given, str) else [given] if isinstance(given, Path) else given
        if isinstance(words, list | tuple) and words and "://" not in str(words[0]):
            return [os.fspath(word) for word in words]
    except (TypeError, ValueError):
        pass
    raise UsageError(
        'tools.mcp takes an http(s) URL, or a command as text or a list of text: ["python", "server.py"]. '
        "Close any quotes."
    )
