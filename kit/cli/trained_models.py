"""The commands that use a trained model."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kit
from kit.cli.app import Checkpoint, Json, RunPath, Trust, app, show, show_result


@app.command()
def report(
    run: RunPath,
    out: Annotated[Path | None, Option(help="By default, report.html in the run folder.")] = None,
    json: Json = False,
) -> None:
    """Write a run's HTML report."""
    path = kit.Run(run).report(out)
    show({"report": str(path)} if json else str(path), json)


@app.command()
def chat(
    run: RunPath,
    prompt: Annotated[str | None, Option(help="Answer this once, and exit.")] = None,
    base: Annotated[bool, Option("--base", help="Show the base model's answer beside it.")] = False,
    temperature: Annotated[float, Option(help="0 decodes greedily.")] = 0.0,
    checkpoint: Checkpoint = None,
    trust_remote_code: Trust = False,
    json: Json = False,
    recipe: Annotated[str | None, Option(help="Run this recipe's data.map, tools, environment or agent.")] = None,
    image: Annotated[list[Path] | None, Option(help="Show it this image with the first message.")] = None,
) -> None:
    """Talk to the trained model, under its training system prompt."""
    from kit.commands.chat import Conversation

    conversation = Conversation(run, base, checkpoint, temperature, trust_remote_code, recipe)
    if prompt is not None:
        show_result(lambda: conversation.say(prompt, image), json)
        return
    with contextlib.suppress(EOFError):
        while True:
            if line := input("you (Ctrl-D ends)> " if sys.stdin.isatty() else "").strip():
                show_result(functools.partial(conversation.say, line, image), json)
                image = None


@app.command()
def predict(
    run: RunPath,
    file: Annotated[str, Argument(metavar="FILE", help="A data file, a glob, a folder or a hub id.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .csv, .jsonl or .parquet file.")],
    base: Annotated[bool, Option("--base", help="Let the base model answer instead.")] = False,
    temperature: Annotated[float | None, Option(help="By default, the run's eval.temperature.")] = None,
    checkpoint: Checkpoint = None,
    trust_remote_code: Trust = False,
    json: Json = False,
    recipe: Annotated[str | None, Option(help="Run this recipe's data.map, tools, environment or agent.")] = None,
    split: Annotated[str | None, Option(help="A dataset's split. By default, train.")] = None,
    config: Annotated[str | None, Option(help="A dataset's configuration, or a workbook's sheet.")] = None,
    encoding: Annotated[str | None, Option(help="A text file's encoding, such as cp1252.")] = None,
) -> None:
    """Answer every row of a file, and write the rows back with a reply and a prediction."""
    options: dict[str, Any] = {"base": base, "checkpoint": checkpoint, "temperature": temperature, "recipe": recipe}
    options |= {"split": split, "config": config, "encoding": encoding}
    show_result(lambda: kit.predict(run, file, out, trust_remote_code=trust_remote_code, **options), json)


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
    show(
        {"out": str(path), "pushed": push} if json else f"Wrote {path}{f' and pushed it to {push}' if push else ''}.",
        json,
    )
