"""Short labels for settings that are given by dotted path."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from kit.support.text import shorten

_LONGEST_VALUE = 60


def label_of(values: Mapping[str, Any]) -> str:
    """With each path cut to its end, where that says which it is."""
    return ", ".join(f"{short_path(path, values)}={_brief(value)}" for path, value in values.items())


def short_path(path: str, among: Iterable[str]) -> str:
    if path.startswith(("rewards.", "warm_start.", "eval.")):
        return path.removeprefix("rewards.")
    end = path.rpartition(".")[2]
    return end if sum(other.rpartition(".")[2] == end for other in among) == 1 else path


def _brief(value: Any) -> str:
    """Two long prompts may differ only at their ends."""
    text = value_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{shorten(text, _LONGEST_VALUE - 10)} ({value_digest(value)[:6]})"


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def value_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
