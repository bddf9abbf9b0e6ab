"""A dataset from the hub, or from a folder laid out as one."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.support import hub
from kit.support.env_vars import cache_folder


def dataset_rows(name: str, config: str | None, split: str, limit: int | None, **options: Any) -> Iterable[Any]:
    """Load a dataset's split. Where only its first rows are wanted, only they are downloaded.

    `options` are for a folder's builder.
    """
    import datasets

    try:
        if is_saved(Path(name)):
            saved = datasets.load_from_disk(name)
            return saved[split] if isinstance(saved, Mapping) else saved
        leading = re.fullmatch(r"(\w+)(?:\[0?:(\d+)\])?", split)
        counts = [int(count) for count in (leading and leading[2], limit) if count]
        if leading and counts and not Path(name).exists():
            return _first_rows(name, config, leading[1], min(counts))
        return datasets.load_dataset(name, config, split=split, **options)
    except Exception as error:
        raise hub.explain(error, "dataset", name) from error


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def _first_rows(name: str, config: str | None, split: str, count: int) -> Any:
    """A split's first rows, streamed once for each commit and cached, so that a run can resume with no network."""
    import datasets

    kept = cache_folder() / "datasets" / hashlib.sha256(repr((name, config, split, count)).encode()).hexdigest()[:16]
    commit = _latest_commit(name)
    if commit is None:
        copies = sorted(kept.glob("*.parquet"), key=lambda file: file.stat().st_mtime)
        if not copies:  # the whole dataset may be in the library's own cache; if not, this says what is wrong
            return datasets.load_dataset(name, config, split=f"{split}[:{count}]")
        file = copies[-1]
    elif not (file := kept / f"{commit}.parquet").exists():
        stream = datasets.load_dataset(name, config, split=split, streaming=True, revision=commit)
        rows = datasets.Dataset.from_list(list(itertools.islice(stream, count)), features=stream.features)
        kept.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        rows.to_parquet(partial)
        partial.replace(file)
    return datasets.Dataset.from_parquet(str(file))


def _latest_commit(name: str) -> str | None:
    from huggingface_hub import HfApi

    try:
        return HfApi().dataset_info(name, timeout=30).sha
    except Exception:
        return None
