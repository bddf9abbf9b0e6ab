"""Finding, loading and copying recipe files."""

import ast
import contextlib
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.recipe.fields import Recipe
from kit.recipe.frozen import Typed
from kit.recipe.locations import beside
from kit.support.env_vars import ready_for_unsloth
from kit.support.errors import UsageError, did_you_mean, one_line
from kit.support.listing import recipe_files, source_of

_NAME_FIELDS = ("model.name", "model.adapter", "teacher.model")
_TEXT_OR_PATH_FIELDS = ("data.system", "model.chat_template")
_SOURCE_FIELDS = ("data.source", "data.held_out_source", "warm_start.data.source", "eval.retain.source")
MODULE_PREFIX = "kit_recipe_"
_loading: list[Path] = []

RecipeLike = Recipe | str | Path


def load_recipe(recipe: RecipeLike, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe by name or path, with fields changed by dotted path: `{"grpo.steps": 50}`."""
    if not isinstance(recipe, Recipe):
        recipe = run_file(find(recipe))
    return recipe.replace(changes) if changes else recipe


def parse_settings(settings: Iterable[str]) -> dict[str, Typed]:
    changes = {}
    for setting in settings:
        path, equals, value = setting.partition("=")
        if not equals:
            raise UsageError(f"--set takes path=value, such as grpo.steps=50; got {setting!r}.")
        changes[path.strip()] = Typed(value)
    return changes


def find(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if path.suffix == ".py" or len(path.parts) > 1:
        raise UsageError(f"There is no recipe file {path}. `kit recipes` lists the known ones.")
    known, wanted = recipe_files(), str(name).replace("_", "-")
    if wanted not in known:
        raise UsageError(f"There is no recipe {wanted!r}. {did_you_mean(wanted, known)}")
    return known[wanted]


def run_file(
    path: Path, home: Path | None = None, edit: Callable[[ast.Module], ast.Module] = lambda tree: tree
) -> Recipe:
    """Execute a recipe file. Its imports and relative paths are also looked for in `home`, or beside it."""
    if path in _loading:
        raise UsageError(f"{path} loads itself. Give the new recipe a name of its own.")
    home = home or path.parent
    module = types.ModuleType(f"{MODULE_PREFIX}{path.stem}")
    module.__file__ = str(home / path.name)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up
    if str(home) not in sys.path:
        sys.path.append(str(home))
    _loading.append(path)
    try:
        with contextlib.redirect_stdout(sys.stderr), ready_for_unsloth():  # a stray print must not spoil --json
            exec(compile(edit(ast.parse(source_of(path), path)), path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise UsageError(f"{path}{f', line {line}' if line else ''}: {one_line(error)}") from error
    finally:
        _loading.pop()
    recipe = getattr(module, "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{path} must set `recipe = Recipe(...)`. `kit new NAME` writes a file to start from.")
    return recipe.replace({"file": path, **_paths_beside(recipe, home)})


def _paths_beside(recipe: Recipe, home: Path) -> dict[str, Any]:
    found = {}
    for dotted in (*_NAME_FIELDS, *_TEXT_OR_PATH_FIELDS):
        value = _field(recipe, dotted)
        is_path = isinstance(value, Path) or (isinstance(value, str) and dotted in _NAME_FIELDS)
        if is_path and not Path(value).exists() and (home / value).exists():
            found[dotted] = type(value)(home / value)
    for dotted in _SOURCE_FIELDS:
        source = _field(recipe, dotted)
        if (moved := beside(source, home)) is not source:
            found[dotted] = moved
            owner = dotted.rpartition(".")[0]
            for name in ("config", "split", "held_out_split"):  # the same source, so it keeps them
                found[f"{owner}.{name}"] = _field(recipe, f"{owner}.{name}")
    return found


def _field(recipe: Recipe, dotted: str) -> Any:
    value: Any = recipe
    for name in dotted.split("."):
        value = getattr(value, name, None)
    return value


def new_recipe(name: str, parent: str, model: str | None) -> Path:
    """Copy a recipe into ./recipes, to be edited."""
    path, source = free_path(name), find(parent)
    text = source_of(source)
    if model:
        old = f'"{run_file(source).model.name}"'
        if text.count(old) == 1:
            text = text.replace(old, literal(model))
        else:
            text += f'\nrecipe = recipe.replace({{"model.name": {literal(model)}}})\n'
    return write_recipe(path, text)


def free_path(name: str) -> Path:
    """Where a new recipe of this name goes."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise UsageError(f"A recipe's name is up to 100 letters, digits and dashes, such as my-task; got {name!r}.")
    if name.replace("_", "-") in recipe_files():
        raise UsageError(f"The recipe {name!r} exists. Choose another name: kit new NAME ...")
    return Path("recipes", f"{name.replace('-', '_')}.py")


def write_recipe(path: Path, text: str) -> Path:
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError as error:
        raise UsageError(f"{error.filename} exists, so nothing was written. Move it, or choose another name.") from None
    return path


def literal(value: Any) -> str:
    """A plain value as Python source. Text is in double quotes, and all that is not printable is escaped."""
    if not isinstance(value, str):
        return repr(value)
    shown = (each if each.isprintable() and each != "\\" else each.encode("unicode_escape").decode() for each in value)
    return '"' + "".join(shown).replace('"', r"\"") + '"'
