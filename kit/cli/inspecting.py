"""The commands that look at a recipe, or the machine, before training."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import kit
from kit.cli.app import GpuName, Json, RecipeName, Settings, app, recipe_from, show_result


@app.command()
def data(
    recipe: RecipeName,
    every_row: Annotated[bool, Option("--all", help="Show every row, in source order.")] = False,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Show prompts as the model will see them, and what was dropped."""
    show_result(lambda: kit.preview(recipe_from(recipe, settings), rows=None if every_row else 3), json)


@app.command()
def score(
    recipe: RecipeName,
    completions: Annotated[Path, Argument(help="A run folder, or a data file with a `completion` column.")],
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Score existing completions with a recipe's rewards."""
    show_result(lambda: kit.score(recipe_from(recipe, settings), completions), json)


@app.command()
def check(
    recipe: RecipeName,
    no_model: Annotated[bool, Option("--no-model", help="Try the rewards and the data alone.")] = False,
    groups: Annotated[int, Option(help="How many groups to sample.")] = 8,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Find out whether a recipe can learn."""
    result = show_result(lambda: kit.check(recipe_from(recipe, settings), model=not no_model, groups=groups), json)
    raise typer.Exit(1 if result.errors else 0)


@app.command()
def plan(
    recipe: RecipeName,
    gpu: GpuName = None,
    vram: Annotated[float | None, Option(help="A GPU's memory in GiB.")] = None,
    settings: Settings = None,
    json: Json = False,
    measure: Annotated[
        bool, Option("--measure", help="Also run one worst-case step here, with random weights and that much memory.")
    ] = False,
    gpus: Annotated[int | None, Option(help="How many such GPUs train, with a process on each.")] = None,
) -> None:
    """Find out whether a recipe fits. The exit status is 1 if it does not."""
    result = show_result(
        lambda: kit.plan(recipe_from(recipe, settings), gpu=gpu, vram=vram, measure=measure, gpus=gpus), json
    )
    raise typer.Exit(0 if result.fits else 1)


@app.command()
def doctor(
    train: Annotated[bool, Option("--train", help="Also train for a few minutes on the GPU.")] = False,
    json: Json = False,
    model: Annotated[str | None, Option(help="With --train: this model, in place of a small one made here.")] = None,
) -> None:
    """Examine the GPU, the driver, the packages, the disk and the hub."""
    from kit.commands.gpu_check import gpu_check

    if model and not train:
        raise typer.BadParameter("--model goes with --train.")
    result = show_result(lambda: gpu_check(model) if train else kit.doctor(), json)
    raise typer.Exit(0 if result.is_healthy else 1)
