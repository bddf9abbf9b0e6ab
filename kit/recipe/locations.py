"""Telling a data source on disk from one on the hub."""

from pathlib import Path
from typing import Any

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")


def is_local(source: Any) -> bool:
    """Whether a data source is anything but a hub id."""
    return not isinstance(source, str) or source.lower().endswith(DATA_SUFFIXES) or Path(source).exists()
