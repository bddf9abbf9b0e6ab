"""Tools to give a model, as in `Recipe(tools=[tools.python()])`."""

from collections.abc import Callable

from kit.sandbox import Sandbox
from kit.support.errors import ToolError

__all__ = ["python"]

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
