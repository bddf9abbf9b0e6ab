"""The commands that find or write a recipe."""

from typing import Annotated

from typer import Argument, Option

from kit.cli import completion
from kit.cli.app import Json, Settings, app, show
from kit.support.errors import UsageError

_PARENT = "qwen-gsm8k"
_TASKS = ["maths", "code", "sql", "json", "choice", "tools", "vision"]


@app.command()
def recipes(json: Json = False) -> None:
    """List the recipes."""
    from kit.support.display import Page, Table
    from kit.support.listing import recipe_files, summary

    rows = [{"name": name, "summary": summary(file), "file": str(file)} for name, file in recipe_files().items()]
    show({"recipes": rows} if json else Page([Table(["recipe", ""], [(r["name"], r["summary"]) for r in rows])]), json)


@app.command()
def new(
    name: Annotated[str | None, Argument(metavar="NAME", help="With --data, the file's name by default.")] = None,
    parent: Annotated[
        str | None,
        Option(
            "--from", metavar="RECIPE", help=f"What to copy: {_PARENT} by default.", autocompletion=completion.recipes
        ),
    ] = None,
    model: Annotated[str | None, Option(help="The model to train.")] = None,
    task: Annotated[
        str | None,
        Option(help=f"One of {', '.join(_TASKS)}. By default, what --data shows.", autocompletion=lambda: _TASKS),
    ] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="A data file, a folder or a hub id.")] = None,
    database: Annotated[str | None, Option(help="For sql: a SQLite file, a folder of them, or a column.")] = None,
    tests: Annotated[str | None, Option(metavar="COLUMN", help="For code: the column with the tests.")] = None,
    reasoning: Annotated[bool, Option("--reasoning", help="Have the model reason before a short answer.")] = False,
    settings: Settings = None,
) -> None:
    """Start a recipe of your own in ./recipes: for your data, or as a copy of another."""
    from kit.recipe.loading import new_recipe, parse_settings

    if task or data or database or tests or reasoning or settings:
        if parent or not data:
            raise UsageError("To fit a recipe to data, give --data FILE, and no --from.")
        from kit.scaffold.writing import new_for_task

        changes = parse_settings(settings or [])
        written = new_for_task(
            name, task, data, model=model, database=database, tests=tests, reasoning=reasoning, changes=changes
        )
        show(written, as_json=False)
    elif name:
        path = new_recipe(name, parent or _PARENT, model)
        print(f"Wrote {path}. Edit it, then: kit check {name} && kit train {name}")
    else:
        raise UsageError("Give --data FILE, or a name for a copy: kit new NAME --from RECIPE")
