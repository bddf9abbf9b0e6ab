"""The commands. Each imports what it needs when it runs."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

import kit

if TYPE_CHECKING:
    from kit.recipe import Recipe

T = TypeVar("T")
app = typer.Typer(
    help="GRPO on one GPU: check a recipe, train it, see whether it helped, and export it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A name from `kit recipes`, or a file.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="PATH=VALUE", help="Override a field of the recipe.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]
Checkpoint = Annotated[str | None, Option(help="A step, best or last, in place of the final weights.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the model's own code, as its training did.")]


@app.command()
def recipes(json: Json = False) -> None:
    """List the recipes."""
    from kit.support.display import Page, Table
    from kit.support.listing import recipe_files, summary

    rows = [{"name": name, "summary": summary(file), "file": str(file)} for name, file in recipe_files().items()]
    _print(
        {"recipes": rows} if json else Page([Table(["recipe", ""], [(r["name"], r["summary"]) for r in rows])]), json
    )


@app.command()
def new(
    name: str,
    parent: Annotated[str, Option("--from", metavar="RECIPE", help="The recipe to copy.")] = "qwen-gsm8k",
    model: Annotated[str | None, Option(help="The model to put in its place.")] = None,
) -> None:
    """Start a recipe of your own in ./recipes."""
    from kit.recipe.files import new_recipe

    print(f"Wrote {new_recipe(name, parent, model)}. Edit it, then: kit check {name} && kit train {name}")


@app.command()
def data(
    recipe: RecipeName,
    every_row: Annotated[bool, Option("--all", help="Show every row, in source order.")] = False,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Show prompts as the model will see them, and what was dropped."""
    _report(lambda: kit.preview(_load(recipe, settings), rows=None if every_row else 3), json)


@app.command()
def score(
    recipe: RecipeName,
    completions: Annotated[Path, Argument(help="A run folder, or a data file with a `completion` column.")],
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Score existing completions with a recipe's rewards."""
    _report(lambda: kit.score(_load(recipe, settings), completions), json)


@app.command()
def check(
    recipe: RecipeName,
    no_model: Annotated[bool, Option("--no-model", help="Try the rewards and the data alone.")] = False,
    groups: Annotated[int, Option(help="How many groups to sample.")] = 8,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Find out whether a recipe can learn."""
    result = _report(lambda: kit.check(_load(recipe, settings), model=not no_model, groups=groups), json)
    raise typer.Exit(1 if result.errors else 0)


@app.command()
def plan(
    recipe: RecipeName,
    gpu: Annotated[str | None, Option(help="t4, l4, 3090, 4090, 5090, a100-40, a100-80 or h100.")] = None,
    vram: Annotated[float | None, Option(help="A GPU's memory in GiB.")] = None,
    settings: Settings = None,
    json: Json = False,
    measure: Annotated[
        bool, Option("--measure", help="Also run one worst-case step here, with random weights and that much memory.")
    ] = False,
) -> None:
    """Find out whether a recipe fits. The exit status is 1 if it does not."""
    result = _report(lambda: kit.plan(_load(recipe, settings), gpu=gpu, vram=vram, measure=measure), json)
    raise typer.Exit(0 if result.fits else 1)


@app.command()
def doctor(
    train: Annotated[bool, Option("--train", help="Also train for a few minutes on the GPU.")] = False,
    json: Json = False,
    model: Annotated[str | None, Option(help="With --train: this model, in place of a small one made here.")] = None,
) -> None:
    """Examine the GPU, the driver, the packages, the disk and the hub."""
    from kit.workflow.gpu_check import gpu_check

    if model and not train:
        raise typer.BadParameter("--model goes with --train.")
    result = _report(lambda: gpu_check(model) if train else kit.doctor(), json)
    raise typer.Exit(0 if result.is_healthy else 1)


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
    train_from_command(_load(recipe, settings), out, resume, not no_check, command)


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
    _report(lambda: kit.evaluate(run, data=data, checkpoint=checkpoint, recipe=recipe, changes=changes), json)


@app.command()
def compare(runs: Annotated[list[Path], Argument(metavar="RUN...")], json: Json = False) -> None:
    """Set runs side by side."""
    _report(lambda: kit.compare(*runs), json)


@app.command()
def report(
    run: RunPath,
    out: Annotated[Path | None, Option(help="By default, report.html in the run folder.")] = None,
    json: Json = False,
) -> None:
    """Write a run's HTML report."""
    path = kit.Run(run).report(out)
    _print({"report": str(path)} if json else str(path), json)


@app.command()
def chat(
    run: RunPath,
    prompt: Annotated[str | None, Option(help="Answer this once, and exit.")] = None,
    base: Annotated[bool, Option("--base", help="Show the base model's answer beside it.")] = False,
    temperature: Annotated[float, Option(help="0 decodes greedily.")] = 0.0,
    checkpoint: Checkpoint = None,
    trust_remote_code: Trust = False,
    json: Json = False,
    recipe: Annotated[str | None, Option(help="Run this recipe's tools or environment.")] = None,
    image: Annotated[list[Path] | None, Option(help="Show it this image with the first message.")] = None,
) -> None:
    """Talk to the trained model, under its training system prompt."""
    from kit.workflow.chatting import Conversation

    conversation = Conversation(run, base, checkpoint, temperature, trust_remote_code, recipe)
    if prompt is not None:
        _report(lambda: conversation.say(prompt, image), json)
        return
    with contextlib.suppress(EOFError):
        while True:
            if line := input("you (Ctrl-D ends)> " if sys.stdin.isatty() else "").strip():
                _report(functools.partial(conversation.say, line, image), json)
                image = None


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[str, Option(help="adapter, merged or gguf.")] = "adapter",
    quantization: Annotated[str | None, Option(help="For gguf: q4_k_m (the default), q8_0, f16 and so on.")] = None,
    llama_cpp: Annotated[Path | None, Option(metavar="DIR", help="For gguf: an existing llama.cpp folder.")] = None,
    install_llama_cpp: Annotated[
        bool, Option("--install-llama-cpp", help="Let Unsloth install it, with system packages.")
    ] = False,
    push: Annotated[str | None, Option(metavar="REPO", help="Upload to this hub repository.")] = None,
    public: Annotated[bool, Option("--public", help="Make the repository public.")] = False,
    checkpoint: Checkpoint = None,
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Write the result in a form that needs no grpo-kit."""
    path = kit.export(
        run,
        out,
        format=format,
        quantization=quantization,
        llama_cpp=llama_cpp,
        install_llama_cpp=install_llama_cpp,
        push=push,
        public=public,
        checkpoint=checkpoint,
        trust_remote_code=trust_remote_code,
    )
    _print(
        {"out": str(path), "pushed": push} if json else f"Wrote {path}{f' and pushed it to {push}' if push else ''}.",
        json,
    )


def _load(recipe: str, settings: list[str] | None) -> "Recipe":
    from kit.recipe.files import load_recipe, parse_settings

    return load_recipe(recipe, parse_settings(settings or []))


def _report(work: Callable[[], T], as_json: bool) -> T:
    with contextlib.redirect_stdout(sys.stderr):  # a reward's own prints are not the result
        result = work()
    _print(result, as_json)
    return result


def _print(result: Any, as_json: bool) -> None:
    if as_json:
        from kit.runs.files import to_json

        text = to_json(result if isinstance(result, dict) else result.as_json())
        sys.stdout.buffer.write(f"{text}\n".encode())
        sys.stdout.flush()
        return
    from rich.console import Console

    from kit.support.display import literal

    console = Console(width=None if sys.stdout.isatty() else 120)
    console.print(literal(result) if isinstance(result, str) else result, soft_wrap=isinstance(result, str))
