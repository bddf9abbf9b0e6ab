"""The commands that find or write a recipe."""

from typing import Annotated

from typer import Option

from kit.cli.app import Json, app, show


@app.command()
def recipes(json: Json = False) -> None:
    """List the recipes."""
    from kit.support.display import Page, Table
    from kit.support.listing import recipe_files, summary

    rows = [{"name": name, "summary": summary(file), "file": str(file)} for name, file in recipe_files().items()]
    show({"recipes": rows} if json else Page([Table(["recipe", ""], [(r["name"], r["summary"]) for r in rows])]), json)


@app.command()
def new(
    name: str,
    parent: Annotated[str, Option("--from", metavar="RECIPE", help="The recipe to copy.")] = "qwen-gsm8k",
    model: Annotated[str | None, Option(help="The model to put in its place.")] = None,
) -> None:
    """Start a recipe of your own in ./recipes."""
    from kit.recipe.files import new_recipe

    print(f"Wrote {new_recipe(name, parent, model)}. Edit it, then: kit check {name} && kit train {name}")
