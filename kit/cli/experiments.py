"""The commands about several runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kit
from kit.cli.app import Json, RecipeName, Settings, app, show_result


@app.command()
def sweep(
    recipe: RecipeName,
    tries: Annotated[
        list[str] | None,
        Option("--try", metavar="PATH=A,B", help="Values to try for a field. Write one that holds a comma as JSON."),
    ] = None,
    seeds: Annotated[int, Option(help="Trials of each setting, counting up from grpo.seed.")] = 1,
    out: Annotated[Path | None, Option(metavar="DIR", help="The sweep's folder. By default, runs/NAME-sweep.")] = None,
    halving: Annotated[bool, Option("--halving", help="Stop clear losers at 1/4 and 1/2 of the steps.")] = False,
    no_check: Annotated[bool, Option("--no-check", help="Skip the model-free checks.")] = False,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Train every combination of some values, and pick the best. Run it again to resume."""
    from kit.recipe.loading import parse_settings
    from kit.sweeps.grid import parse_tries

    grid, changes = parse_tries(tries or []), parse_settings(settings or [])
    show_result(
        lambda: kit.sweep(recipe, grid, out, seeds=seeds, halving=halving, changes=changes, check=not no_check), json
    )


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or sweeps' folders.")],
    json: Json = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page with the curves overlaid.")] = None,
) -> None:
    """Set runs side by side, with the seeds of one setting taken together."""
    show_result(lambda: kit.compare(*runs, html=html), json)
