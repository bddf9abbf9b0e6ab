"""Which repository Unsloth loads for a model's name, from its own table and without importing it."""

import functools
import importlib.util
import runpy
from pathlib import Path
from typing import Any


def mirror(name: str, bits: int) -> str:
    """What a GPU loads for `name`. With 16 bits, this is also a 4-bit repository's unquantised twin."""
    key = name.lower()
    if Path(name).exists() or (bits == 4 and key.endswith("-bnb-4bit")):
        return name
    for table in ["FLOAT_TO_INT_MAPPER"] if bits == 4 else ["INT_TO_FLOAT_MAPPER", "MAP_TO_UNSLOTH_16bit"]:
        if key in _tables().get(table, {}):
            return _tables()[table][key]
    return name


@functools.cache
def _tables() -> dict[str, Any]:
    spec = importlib.util.find_spec("unsloth")
    return runpy.run_path(str(Path(spec.origin).parent / "models" / "mapper.py")) if spec and spec.origin else {}
