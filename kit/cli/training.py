"""The commands that train, evaluate and list runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

import kit
from kit.cli.app import Checkpoint, Json, RecipeName, RunPath, Settings, app, recipe_from, show_result


@app.command()
def train(
    recipe: RecipeName,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, one under ./runs.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last whole checkpoint.")] = False,
    no_check: Annotated[bool, Option("--no-check", help="Skip the model-free checks.")] = False,
    settings: Settings = None,
) -> None:
    """Train a recipe."""
    from kit.workflow.training import train_from_command

    command = ["train", recipe, *(part for setting in settings or [] for part in ("--set", setting))]
    if no_check:
        command.append("--no-check")
    train_from_command(recipe_from(recipe, settings), out, resume, not no_check, command)


@app.command("eval")
def evaluate(
    run: RunPath,
    data: Annotated[str | None, Option(help="Other prompts: a file or a hub id.")] = None,
    checkpoint: Checkpoint = None,
    recipe: Annotated[str | None, Option(help="Take the rewards and any tools from this recipe.")] = None,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Score the base and the trained model again. This executes the run's recipe.py."""
    from kit.recipe.files import parse_settings

    changes = parse_settings(settings or [])
    show_result(lambda: kit.evaluate(run, data=data, checkpoint=checkpoint, recipe=recipe, changes=changes), json)
