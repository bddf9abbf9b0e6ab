"""Checks on output paths, so that nothing which the kit writes replaces a folder, a run's file or an input."""

import re
from pathlib import Path

from kit.recipe import Recipe
from kit.recipe.locations import recorded
from kit.runs import files
from kit.runs.lock import LOCK_FILES
from kit.support.errors import UsageError

# What a run may write or delete in its folder, now or when it is resumed. All else in there is the user's.
RUN_NAMES = (
    "run.json", "recipe.py", "metrics.jsonl", "rollouts.jsonl", "events.jsonl", "eval.json", "held_out.jsonl",
    "report.html", "train.log", "warm_start", "parent", "checkpoints", "adapter", "model", "replies", "evals",
    "images", "thumbnails", "wandb_id.txt", "retention.json", *LOCK_FILES,
)  # fmt: skip
_PAGE = re.compile(rb'\s*<!doctype html>\s*<html lang="en">\s*<head>.*? \xc2\xb7 grpo-kit</title>', re.DOTALL)


def located(path: str | Path) -> Path:
    """The path without `~`. `new/../old` seems not to exist until `new` is made, so that is resolved too."""
    path = Path(path).expanduser()
    return path.resolve() if ".." in path.parts and not path.exists() else path


def run_owning(path: Path) -> Path | None:
    """The run folder that keeps this path for its own files, whether or not they are there yet."""
    for spelt in (path.absolute(), path.resolve()):  # a run's checkpoints may be a link to another disk
        for part in (spelt, *spelt.parents):
            is_below = ".." not in spelt.relative_to(part).parts
            info = part.parent / "run.json"
            if is_below and part.name.lower() in RUN_NAMES and b'"format_version"' in _head(info):
                return part.parent.resolve()
    return None


def require_usable(path: Path, option: str) -> None:
    """Refuse an output that is among a run's own files, or under a file."""
    if run := run_owning(path):
        raise UsageError(f"{path} belongs to the run {run}. Give {option} a path outside it.")
    if not (above := next(each for each in (*path.absolute().parents, Path("/")) if each.exists())).is_dir():
        raise UsageError(f"{path} cannot be made, since {above} is a file. Give {option} another path.")


def require_no_run(model: str) -> None:
    """Refuse a run, or its weights, as `model.name`: it keeps them without a tokenizer."""
    path = Path(model).expanduser()
    run = path if (path / "run.json").is_file() else path.is_dir() and run_owning(path)
    if run and not (path / "tokenizer.json").exists():
        raise UsageError(
            f"{model} holds a run's weights, and no whole model. To train on from them, name the run's base model and "
            f"add `--from {run}`; or name the folder that `kit export {run} --format merged --out DIR` writes."
        )


def require_apart(run: Path, recipe: Recipe) -> None:
    """Refuse to train into a folder whose own files the recipe reads, since training writes them anew."""
    stage = recipe.fixed_warm_start
    parts = [recipe.data, *([stage.data] if stage and stage.data else [])]
    sources = [recorded(source) for data in parts for source in (data.source, data.held_out_source)]
    names = [name for source in sources for name in (source if isinstance(source, list) else [source])]
    teacher = recipe.teacher.model if recipe.teacher else None
    for name in filter(None, [recipe.model.name, recipe.model.adapter, teacher, *names]):
        if Path(name).exists() and run.resolve() in (run_owning(Path(name)), name is teacher and Path(name).resolve()):
            raise UsageError(f"The recipe reads {name}, which training in {run} would replace. Use another --out.")


def is_vacant(folder: Path) -> bool:
    """Whether a folder is new or empty, or holds only what a kill leaves before the first file is whole."""
    if not folder.is_dir():
        return not (folder.exists() or folder.is_symlink())
    first = ("run.json", "sweep.json", files.STAGED)
    return all(each.name in LOCK_FILES or files.meant_for(each) in first for each in folder.iterdir())


def page_file(out: str | Path, option: str) -> Path:
    """Where an HTML page may be written: a new file, or over a page of the kit's that is no run's report.html."""
    path = located(out)
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give {option} a file's name, such as {path / 'page.html'}.")
    require_usable(path, option)
    if path.exists() and not _PAGE.match(_head(path)):
        raise UsageError(f"{path} exists, and is not a page that grpo-kit wrote. Give {option} another name.")
    return path


def _head(file: Path) -> bytes:
    try:
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(4096)
    except PermissionError:
        pass
    return b""
