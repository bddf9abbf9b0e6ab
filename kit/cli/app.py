"""The Typer app, and the options that commands share. Commands import lazily, so that `kit --help` is quick."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from kit.cli import completion

if TYPE_CHECKING:
    from kit.recipe import Recipe

T = TypeVar("T")
app = typer.Typer(
    help="GRPO on one GPU: check a recipe, train it, see whether it helped, and export it.",
    no_args_is_help=True,
    add_completion=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A name from `kit recipes`, or a file.", autocompletion=completion.recipes)
]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Override a field of the recipe.", autocompletion=completion.fields),
]
GpuName = Annotated[
    str | None, Option(help="t4, l4, 3090, 4090, 5090, a100-40, a100-80 or h100.", autocompletion=completion.gpus)
]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]
Checkpoint = Annotated[str | None, Option(help="A step, best, last or warm_start, in place of the final weights.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the model's own code, as its training did.")]


def recipe_from(recipe: str, settings: list[str] | None) -> "Recipe":
    from kit.recipe.loading import load_recipe, parse_settings
    from kit.runs.migrate import migrated_recipe

    return load_recipe(migrated_recipe(recipe), parse_settings(settings or []))


def show_result(work: Callable[[], T], as_json: bool) -> T:
    with contextlib.redirect_stdout(sys.stderr):  # a reward's own prints are not the result
        result = work()
    show(result, as_json)
    return result


def show(result: Any, as_json: bool) -> None:
    if as_json:
        from kit.support.strict_json import to_json

        text = to_json(result if isinstance(result, dict) else result.as_json())
        sys.stdout.buffer.write(f"{text}\n".encode())
        sys.stdout.flush()
        return
    from rich.console import Console

    from kit.support.display import literal

    console = Console(width=None if sys.stdout.isatty() else 120)
    console.print(literal(result) if isinstance(result, str) else result, soft_wrap=isinstance(result, str))
