"""The commands that train, evaluate and list runs."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kit
from kit.cli import completion
from kit.cli.app import Checkpoint, Json, RecipeName, Settings, app, recipe_from, show_result


@app.command()
def train(
    recipe: RecipeName,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, one under ./runs.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last whole checkpoint.")] = False,
    no_check: Annotated[bool, Option("--no-check", help="Skip the model-free checks.")] = False,
    settings: Settings = None,
    parent: Annotated[Path | None, Option("--from", metavar="RUN", help="Start from this run's weights.")] = None,
    checkpoint: Annotated[str | None, Option(help="With --from: a step, best, last or warm_start.")] = None,
) -> None:
    """Train a recipe."""
    started = time.perf_counter()  # grpo.hours counts the imports too
    from kit.commands.train.command import train_from_command

    command = ["train", recipe, *(part for setting in settings or [] for part in ("--set", setting))]
    if no_check:
        command.append("--no-check")
    # A run remembers its parent, so the command that resumes it has no --from.
    train_from_command(recipe_from(recipe, settings), out, resume, not no_check, command, parent, checkpoint, started)


@app.command("eval")
def evaluate(
    run: Annotated[
        str,
        Argument(
            metavar="RUN|RECIPE", help="A run folder, or a recipe's name or file.", autocompletion=completion.recipes
        ),
    ],
    data: Annotated[str | None, Option(help="Other prompts: a file or a hub id.")] = None,
    checkpoint: Checkpoint = None,
    recipe: Annotated[str | None, Option(help="Take the rewards and any tools from this recipe.")] = None,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Score a recipe's untrained model, or a run before and after training (which executes its recipe.py)."""
    from kit.recipe.loading import parse_settings

    changes = parse_settings(settings or [])
    show_result(lambda: kit.evaluate(run, data=data, checkpoint=checkpoint, recipe=recipe, changes=changes), json)


@app.command()
def runs(
    folder: Annotated[Path | None, Argument(help="Where to look, at any depth. By default, ./runs.")] = None,
    json: Json = False,
) -> None:
    """List run folders, with their status, step, metric and age."""
    from kit.commands.list_runs import list_runs

    show_result(lambda: list_runs(folder), json)
