"""A folder of tables. `datasets` says which files make a split, but would read 007 as 7, and NA as nothing."""

import dataclasses
import glob
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kit.data.hub_datasets import dataset_rows, is_saved
from kit.data.textfile import Warn
from kit.recipe.locations import matches, suffix_of
from kit.support import hub
from kit.support.errors import UsageError, did_you_mean
from kit.support.text import shorten

ReadFiles = Callable[[Sequence[str]], Iterator[Any]]
_READ_AS_FILES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_NOT_ABOUT_PARSING = {"name", "version", "data_dir", "data_files", "description", "sep"}


def folder_rows(folder: Path, config: str | None, split: str, read: ReadFiles, warn: Warn) -> Iterator[Any]:
    import datasets

    if is_saved(folder):
        return dataset_rows(str(folder), config, split, None)
    is_plain = not (folder / "README.md").exists()
    present = matches(str(Path(glob.escape(str(folder.resolve())), "**", "*"))) if is_plain else []
    if present and {suffix_of(file) for file in present} == {".xlsx"} and (config, split) == (None, "train"):
        return read(present)
    try:
        builder = datasets.load_dataset_builder(str(folder), config)
    except Exception as error:
        raise hub.explain(error, "dataset", str(folder)) from error
    files = {str(name): [str(file) for file in part] for name, part in (builder.config.data_files or {}).items()}
    used = list(itertools.chain(*files.values()))
    if not used or not {suffix_of(file) for file in used} <= _READ_AS_FILES or _says_how_to_parse(builder):
        return dataset_rows(str(folder), config, split, None)
    if unused := {Path(file).resolve() for file in present} - {Path(file).resolve() for file in used}:
        names = shorten(", ".join(sorted(file.name for file in unused)), 200)
        warn(f"{folder.name} holds files that are in no split and were not read: {names}. A list or a glob reads any.")
    return _split_rows(folder, files, split, read)


def _says_how_to_parse(builder: Any) -> bool:
    """Whether the repository's README gives the columns' types, or options such as their names."""
    usual = type(builder.config)()
    options = {field.name for field in dataclasses.fields(usual)} - _NOT_ABOUT_PARSING
    return bool(builder.info.features) or any(getattr(builder.config, name) != getattr(usual, name) for name in options)


def _split_rows(folder: Path, files: dict[str, list[str]], split: str, read: ReadFiles) -> Iterator[Any]:
    """`split` is a name, or names and slices such as train[:10%]+test."""
    from datasets import ReadInstruction

    if split in files or split == "all":
        return read(files.get(split) or list(itertools.chain(*files.values())))
    names = [part.partition("[")[0].strip() for part in split.split("+")]
    for name in names:
        if name not in files:
            raise UsageError(f"{folder} has no split {name!r}. {did_you_mean(name, files)}")
    sizes = {name: sum(1 for _ in read(files[name])) for name in names}
    try:
        parts = ReadInstruction.from_spec(split).to_absolute(sizes)
    except ValueError as error:
        raise hub.explain(error, "dataset", str(folder)) from error
    return itertools.chain(*(itertools.islice(read(files[p.splitname]), p.from_, p.to) for p in parts))
