"""Writing files so that a kill at any moment leaves the old one or the new one."""

import contextlib
import errno
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kit.support.errors import UsageError

PARTIAL = ".partial"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN becomes null, and anything else that JSON lacks becomes text."""
    try:
        text = json.dumps(value, indent=indent, default=str, allow_nan=False, ensure_ascii=False)
    except ValueError:
        text = json.dumps(_finite(value), indent=indent, default=str, ensure_ascii=False)
    # Terminals act on these controls, and some readers take the separators for line ends.
    return text.translate(_ESCAPES).encode(errors="backslashreplace").decode()


_ESCAPES = {code: f"\\u{code:04x}" for code in [*range(0x7F, 0xA0), 0x2028, 0x2029]}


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
    except ValueError as error:
        raise UsageError(
            f"{path} is damaged ({error}). Restore it from a copy; --resume writes eval.json again."
        ) from None


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Whole lines only: a run that is going on, or was killed, may end in half of one."""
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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which takes the name `path` only when it is whole and on disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    remove(partial)
    try:
        yield partial
        for file in [partial] if partial.is_file() else partial.rglob("*"):
            sync(file)
        if path.is_dir():
            remove(path)
        partial.replace(path)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a kill half way leaves nothing that looks whole.
        shutil.rmtree(path if path.suffix == PARTIAL else path.rename(f"{path}.{os.getpid()}.old{PARTIAL}"))
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("r+b") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:  # some network drives refuse to sync; only these errors mean that data was lost
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
