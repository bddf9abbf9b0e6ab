"""Checkpoints that are whole or absent, and known to be whole before they are used."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kit.runs.files import remove, replacing, write_json

_MANIFEST = "checkpoint.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    @contextlib.contextmanager
    def writing(self, step: int, *, reward: float | None, held_out: float | None) -> Iterator[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.path(step)) as partial:
            partial.mkdir()
            yield partial
            files = {str(f.relative_to(partial)): _digest(f) for f in sorted(partial.rglob("*")) if f.is_file()}
            write_json(partial / _MANIFEST, {"step": step, "reward": reward, "held_out": held_out, "sha256": files})

    def is_whole(self, step: int) -> bool:
        files = self._manifest(step).get("sha256")
        folder = self.path(step)
        return isinstance(files, dict) and all(
            (folder / name).is_file() and _digest(folder / name) == digest for name, digest in files.items()
        )

    def latest(self, warn: Callable[[str], None] = lambda message: None) -> int | None:
        for step in reversed(self.steps()):
            if self.is_whole(step):
                return step
            warn(f"The checkpoint {self.path(step)} is damaged, so it was skipped.")
        return None

    def best(self) -> int | None:
        """The best checkpoint's step: by held-out score, else by the mean training reward since the one before."""
        return next(iter(self._ranked("held_out") or self._ranked("reward")), None)

    def best_whole(self) -> int | None:
        """The step of the best whole checkpoint, by held-out score alone."""
        return next(filter(self.is_whole, self._ranked("held_out")), None)

    def prune(self, keep: int) -> None:
        for step in set(self.steps()[:-keep]) - {self.best()}:
            remove(self.path(step))

    def drop_after(self, last: int) -> None:
        for step in self.steps():
            if step > last:
                remove(self.path(step))

    def _ranked(self, key: str) -> list[int]:
        scores = {step: score for step in self.steps() if (score := self._manifest(step).get(key)) is not None}
        return sorted(scores, key=lambda step: (scores[step], step), reverse=True)

    def _manifest(self, step: int) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path(step) / _MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
