"""The command that serves a trained model, or starts a recipe's sampling server."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kit.cli import completion
from kit.cli.app import Checkpoint, Settings, Trust, app, recipe_from
from kit.support.errors import UsageError


@app.command()
def serve(
    target: Annotated[
        str, Argument(metavar="RUN|RECIPE", help="A run folder, or else a recipe.", autocompletion=completion.recipes)
    ],
    extra: Annotated[
        list[str] | None, Argument(metavar="[-- VLLM_ARGUMENTS]", help="For a recipe: more arguments for `vllm serve`.")
    ] = None,
    host: Annotated[
        str | None,
        Option(help="The address to listen on. For a recipe, any but loopback needs your own key in VLLM_API_KEY."),
    ] = None,
    settings: Settings = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="For a run: 8000 by default; 0 takes a free one.")
    ] = None,
    checkpoint: Checkpoint = None,
    trust_remote_code: Trust = False,
    recipe: Annotated[str | None, Option(help="For a run whose prompts need its recipe's code: that recipe.")] = None,
) -> None:
    """Serve a run's model over OpenAI's chat API. Given a recipe, start the vLLM server that model.sampler names."""
    from kit.support.listing import recipe_files

    for_a_run = port is not None or checkpoint or trust_remote_code or recipe
    is_recipe = Path(target).is_file() or target in recipe_files()
    if Path(target, "run.json").is_file() or (not is_recipe and (for_a_run or Path(target).is_dir())):
        from kit.commands.serve_run import serve_run

        if settings or extra:
            raise UsageError(f"--set and vLLM's arguments are for a recipe, and {target} is a run. Leave them out.")
        serve_run(target, host, port, checkpoint, trust_remote_code, recipe)
    elif for_a_run:
        raise UsageError(
            f"--port, --checkpoint, --trust-remote-code and --recipe are for a run, and {target} is a recipe. Give the "
            "folder that training wrote; a recipe's sampling server takes its port from model.sampler."
        )
    else:
        from kit.commands.serve import serve as start_server

        start_server(recipe_from(target, settings), host, extra or [])
