"""The command that serves a trained model, or starts a recipe's sampling server."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kit.cli import completion
from kit.cli.app import Checkpoint, Settings, Trust, app, recipe_from
from kit.support.errors import UsageError, did_you_mean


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

    path, recipes = Path(target).expanduser(), recipe_files()
    is_recipe = path.is_file() or target.replace("_", "-") in recipes
    if not (is_recipe or path.is_dir()):
        runs = [str(file.parent) for folder in {path.parent, Path("runs")} for file in folder.glob("*/run.json")]
        raise UsageError(f"There is no run or recipe {target!r}. {did_you_mean(target, [*runs, *recipes])}")
    if (path / "run.json").is_file() or not is_recipe:
        from kit.commands.serve_run import serve_run

        if settings or extra:
            raise UsageError(f"--set and vLLM's arguments are for a recipe, and {target} is a run. Leave them out.")
        serve_run(str(path), host, port, checkpoint, trust_remote_code, recipe)
    elif port is not None or checkpoint or trust_remote_code or recipe:
        raise UsageError(
            f"--port, --checkpoint, --trust-remote-code and --recipe are for a run, and {target} is a recipe. Give the "
            "folder that training wrote; a recipe's sampling server takes its port from model.sampler."
        )
    else:
        from kit.commands.serve import serve as start_server

        start_server(recipe_from(target, settings), host, extra or [])
