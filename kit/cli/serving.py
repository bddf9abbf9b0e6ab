"""The command that starts a sampling server."""

from typing import Annotated

from typer import Argument, Option

from kit.cli.app import RecipeName, Settings, app, recipe_from


@app.command()
def serve(
    recipe: RecipeName,
    extra: Annotated[
        list[str] | None, Argument(metavar="[-- VLLM_ARGUMENTS]", help="More arguments for `vllm serve`.")
    ] = None,
    host: Annotated[
        str | None, Option(help="The address to listen on. Any but loopback needs your own key in VLLM_API_KEY.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Start the vLLM server that the URL in model.sampler names."""
    from kit.commands.serve import serve as start_server

    start_server(recipe_from(recipe, settings), host, extra or [])
