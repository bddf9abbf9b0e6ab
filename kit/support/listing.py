"""The recipe files that exist. Listing them imports neither them nor pydantic, so it is quick."""

import ast
import json
from pathlib import Path

from kit.support.errors import UsageError

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "_recipes" if (_PACKAGE / "_recipes").is_dir() else _PACKAGE.parent / "recipes"


def recipe_files() -> dict[str, Path]:
    """Recipes by name. One in ./recipes hides a shipped one of the same name."""
    files = [*SHIPPED.glob("[!_]*.py"), *Path("recipes").glob("[!_]*.py")]
    return dict(sorted({file.stem.replace("_", "-"): file.resolve() for file in files}.items()))


def source_of(path: Path) -> str:
    raw = path.read_bytes()
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeError:
        raise UsageError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


def summary(path: Path) -> str:
    """The first line of a recipe's docstring, read without running the file."""
    try:
        return (ast.get_docstring(ast.parse(source_of(path))) or "").partition("\n")[0]
    except (SyntaxError, UsageError):
        return "(this file is not valid Python)"
