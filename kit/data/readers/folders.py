"""A folder of tables. `datasets` says which files make a split, but would read 007 as 7, and NA as nothing."""

import dataclasses
import glob
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kit.data.readers.delimited import DELIMITERS
from kit.data.readers.hub_datasets import dataset_rows, is_saved
from kit.data.readers.textfile import Warn
from kit.recipe.locations import matches, suffix_of
from kit.support import hub
from kit.support.errors import UsageError, did_you_mean
from kit.support.text import shorten

ReadFiles = Callable[[Sequence[str]], Iterator[Any]]
_READ_AS_FILES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_NOT_ABOUT_PARSING = {"name", "version", "data_dir", "data_files", "description"}


def folder_rows(folder: Path, config: str | None, split: str, read: ReadFiles, warn: Warn) -> Iterable[Any]:
    import datasets
    from datasets.data_files import DataFilesDict, get_data_patterns

    if is_saved(folder):
        return dataset_rows(str(folder), config, split, None)
    root = str(folder.resolve())
    pattern = glob.escape(root)
    present = matches(f"{pattern}/**/*")
    suffixes = {suffix_of(file) for file in present}
    describes_media = any(Path(file).name == "metadata.csv" for file in present)  # as in an image folder
    is_plain = not (config or describes_media or (folder / "README.md").exists())
    try:
        if suffixes == {".xlsx"} or (is_plain and suffixes in ({".csv"}, {".tsv"})):  # no builder takes .xlsx or .CSV
            builder, found = None, DataFilesDict.from_patterns(get_data_patterns(pattern), pattern)
            found = {name: [file for file in files if file in present] for name, files in found.items()}
        else:
            builder = datasets.load_dataset_builder(root, config)
            found = builder.config.data_files or {}
    except Exception as error:
        raise hub.explain(error, "dataset", str(folder)) from error
    splits = {str(name): list(files) for name, files in found.items()}
    used = {file for files in splits.values() for file in files}
    if builder and (not {suffix_of(file) for file in used} <= _READ_AS_FILES or _says_how_to_parse(builder)):
        is_silent_on_gaps = builder.name == "csv" and builder.config.na_values is None
        options = {"keep_default_na": False, "na_values": [""]} if is_silent_on_gaps else {}
        return dataset_rows(str(folder), config, split, None, **options)
    if (unused := set(present) - used) and is_plain:
        names = shorten(", ".join(sorted(Path(file).name for file in unused)), 200)
        warn(f"{folder} holds files that are in no split and were not read: {names}. A list or a glob reads any.")
    return _split_rows(folder, splits, split, read)


def _says_how_to_parse(builder: Any) -> bool:
    """Whether the repository's README gives the columns' types, or options such as their names."""
    usual = type(builder.config)()
    options = {field.name for field in dataclasses.fields(usual)} - _NOT_ABOUT_PARSING
    if getattr(builder.config, "sep", ",") in list(DELIMITERS):
        options.discard("sep")
    return bool(builder.info.features) or any(getattr(builder.config, name) != getattr(usual, name) for name in options)


def _split_rows(folder: Path, files: dict[str, list[str]], split: str, read: ReadFiles) -> Iterator[Any]:
    """The rows of a split: a name, or names and slices such as train[:10%]+test."""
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
