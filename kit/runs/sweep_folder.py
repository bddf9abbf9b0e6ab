"""A sweep's folder: sweep.json, and a run folder for each trial."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kit.runs import files, lock, outputs
from kit.runs.folder import Record, RunFolder
from kit.support.errors import UsageError

FORMAT_VERSION = 1


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = outputs.located(path)
        self.info_file = self.path / "sweep.json"

    def info(self) -> Record:
        """The contents of sweep.json; empty before the sweep has begun."""
        if not self.info_file.exists():
            return {}
        info = files.read_json(self.info_file)
        if not (isinstance(info, dict) and info.get("format_version") == FORMAT_VERSION):
            raise UsageError(
                f"{self.info_file} is from a newer grpo-kit, or from none. Upgrade, or use another folder."
            )
        return info

    def write(self, trials: Sequence[str], **fields: Any) -> None:
        files.write_json(self.info_file, {"format_version": FORMAT_VERSION, "trials": list(trials), **fields})

    def trial(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def begun(self) -> list[str]:
        """The names of all the sweep's runs, of whatever grid."""
        return sorted(file.parent.name for file in self.path.glob("*/run.json"))

    def refuse_overwriting(self) -> None:
        is_run = RunFolder(self.path).info_file.exists()
        if is_run or not (self.info() or RunFolder(self.path).is_empty()):
            raise UsageError(f"{self.path} holds something other than a sweep. Give --out a new or empty folder.")

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return lock.locked(self.path)


def rung_stage(share: float) -> str:
    """The stage name under which a trial keeps its held-out replies after this share of its steps."""
    return f"at-{share:.0%}".removesuffix("%") + "-percent"


def runs_in(path: Path) -> list[RunFolder]:
    """The run that this folder is, or the trials that its sweep has begun."""
    sweep = SweepFolder(path)
    if not sweep.info_file.is_file():
        return [RunFolder.open(path)]
    begun = set(sweep.begun())
    if not (names := [name for name in sweep.info()["trials"] if name in begun]):
        raise UsageError(f"No trial of {sweep.path} has begun. Run the sweep first.")
    return [RunFolder.open(sweep.path / name) for name in names]
