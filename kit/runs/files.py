"""Atomic writes: a kill at any moment leaves the old file or the new one."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from kit.support.errors import UsageError
from kit.support.strict_json import to_json

PARTIAL = ".partial"
STAGED = "staged"


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_lines(path: Path, records: Iterable[Any]) -> None:
    write_text(path, "".join(to_json(record) + "\n" for record in records))


def append_lines(path: Path, records: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(to_json(record) + "\n" for record in records))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged ({error}). Restore it from a copy; --resume writes eval.json again."
        ) from None


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Read a JSONL file's whole lines: a run that is going on, or was killed, may end in half of one."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    if isinstance(record := json.loads(line), dict):
                        yield record


def drop_steps_after(path: Path, step: int) -> None:
    if not path.exists():
        return
    with path.open("r+b") as file:
        end = 0
        for line in file:
            with contextlib.suppress(ValueError):
                if not line.endswith(b"\n") or json.loads(line).get("step", 0) > step:
                    break
            end += len(line)
        file.truncate(end)


def dated(folder: Path, prefix: str = "", suffix: str = "") -> Path:
    """A free name in the folder, from the time. Where this second's is taken, it is a later second's."""
    times = (datetime.now() + timedelta(seconds=late) for late in itertools.count())
    return next(path for at in times if not (path := folder / f"{prefix}{at:%Y%m%d-%H%M%S}{suffix}").exists())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which takes the name `path` only when it is whole and on disk.

    A file never takes a folder's place, and a folder takes only that of one that `remove` may delete.
    """
    with _partial(path) as partial:
        yield partial
        _sync_all(partial)
        if path.exists() and path.is_dir() != partial.is_dir():
            raise UsageError(f"{path} is in the way, and was left as it is. Move it, and try again.")
        if path.is_dir():
            remove(path)
        partial.replace(path)


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A place to write the files of a new or empty folder. One that exists stays, as it may be a mount or in use."""
    with _partial(folder / STAGED if folder.is_dir() else folder) as partial:
        partial.mkdir(parents=True)
        yield partial
        _sync_all(partial)
        if not folder.exists():
            partial.rename(folder)
        elif any((folder / each.name).exists() for each in partial.iterdir()):
            raise UsageError(f"{folder} was written to meanwhile, and was left as it is. Use another folder.")
        else:
            for each in list(partial.iterdir()):
                each.rename(folder / each.name)


def meant_for(path: Path) -> str | None:
    """The name that one of the kit's partial files was to take, or had. None for any other file."""
    found = re.fullmatch(rf"(.+)\.\d+(?:\.old)?\{PARTIAL}", path.name)
    return found[1] if found else None


def remove(path: Path) -> None:
    """Delete a file, or a folder that is partial or inside a run. No caller can delete any other folder."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif meant_for(path):
        shutil.rmtree(path)
    elif not (path / "run.json").exists() and any(meant_for(up) or (up / "run.json").exists() for up in path.parents):
        # Renamed first, so that a kill half way leaves nothing that looks whole.
        shutil.rmtree(path.rename(f"{path}.{os.getpid()}.old{PARTIAL}"))
    else:
        raise UsageError(f"The folder {path} is in the way, and was left as it is. Move it, and try again.")


@contextlib.contextmanager
def _partial(path: Path) -> Iterator[Path]:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    remove(partial)
    try:
        yield partial
    finally:
        remove(partial)


def _sync_all(path: Path) -> None:
    for file in [path] if path.is_file() else path.rglob("*"):
        sync(file)


def sync(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("r+b") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:  # some network drives refuse to sync; only these errors mean that data was lost
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
