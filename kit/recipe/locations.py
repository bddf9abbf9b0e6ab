"""What a data source names: files, a folder, a hub id, or nothing, when its rows were made in Python."""

# pathlib raises on a prompt that is too long to be a file's name, and cannot glob from the root.
# ruff: noqa: PTH109, PTH110, PTH111, PTH113, PTH118, PTH122, PTH207

import glob
import os
import re
from pathlib import Path
from typing import Any

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
DATA_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".xlsx")


def suffix_of(name: str | Path) -> str:
    """The suffix that gives a file's format: ".csv" for a.CSV.gz."""
    return os.path.splitext(str(name).lower().removesuffix(".gz"))[1]


def is_local(source: Any) -> bool:
    """Whether a data source is anything but a hub id."""
    return not isinstance(source, str) or _is_data_name(source) or os.path.exists(source) or is_glob(source)


def is_glob(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name)) and not os.path.exists(name)


def matches(name: str) -> list[str]:
    """The file of this name, or the data files that this glob matches, in order of name."""
    if not is_glob(name):
        return [name] if os.path.isfile(name) else []
    found = sorted(file for file in glob.glob(name, recursive=True) if _is_data_name(file) and os.path.isfile(file))
    return [file for file in found if not Path(file).name.startswith("~$")]  # Excel's lock on an open workbook


def listed_files(source: Any, home: Path = Path()) -> list[str] | None:
    """The names in a list of files or globs, which may be in `home`. None for any other source.

    A list of strings may also be bare prompts, so one that holds a sentence is a list of files only if the
    sentence ends as a file's name does, and some file of the list exists.
    """
    if not isinstance(source, list | tuple) or not source:
        return None
    if not all(isinstance(item, str | os.PathLike) for item in source):
        return None
    names = [os.path.expanduser(item) for item in source]
    if all(isinstance(item, str) for item in source):
        if not all(_is_word(name) or _is_data_name(name) for name in names):
            return None
        is_plain = all(_is_word(name) and _is_data_name(name) for name in names)
        candidates = (name for name in names if _is_data_name(name) or name.endswith("/*"))
        if not is_plain and not any(matches(_name_beside(name, home)) for name in candidates):
            return None
    return [_name_beside(name, home) for name in names]


def beside(source: Any, home: Path) -> Any:
    """The source, with each name that exists only in `home` pointed there."""
    if isinstance(source, str):
        return _name_beside(source, home)
    return listed_files(source, home) or source


def recorded(source: Any) -> str | list[str] | None:
    """The absolute name or names that find a source again from any folder. None for rows made in Python."""
    if isinstance(source, str):
        return _absolute(source)
    names = listed_files(source)
    return [_absolute(name) for name in names] if names else None


def _name_beside(name: str, home: Path) -> str:
    if os.path.exists(name) or matches(name):
        return name
    if os.path.exists(home / name):
        return str(home / name)
    pattern = os.path.join(glob.escape(str(home)), name)
    return pattern if matches(pattern) else name


def _absolute(name: str) -> str:
    if is_glob(name):
        return os.path.join(glob.escape(os.getcwd()), name)
    path = Path(name)
    if os.path.isfile(name):
        return str(path.parent.resolve() / path.name)  # a link's target may have no suffix, as in the hub's cache
    return str(path.resolve()) if os.path.exists(name) else name


def _is_data_name(name: str) -> bool:
    return suffix_of(name) in DATA_SUFFIXES


def _is_word(text: str) -> bool:
    return len(text.split()) == 1
