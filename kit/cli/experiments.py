"""The commands about several runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import kit
from kit.cli.app import Json, app, show_result


@app.command()
def compare(runs: Annotated[list[Path], Argument(metavar="RUN...")], json: Json = False) -> None:
    """Set runs side by side."""
    show_result(lambda: kit.compare(*runs), json)
