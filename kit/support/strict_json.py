"""JSON that any reader takes, and that is safe to print."""

import json
import math
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN becomes null, and anything else that JSON lacks becomes text."""
    try:
        text = json.dumps(value, indent=indent, default=str, allow_nan=False, ensure_ascii=False)
    except ValueError:
        text = json.dumps(_finite(value), indent=indent, default=str, ensure_ascii=False)
    # Terminals act on these controls, and some readers take the separators for line ends.
    return text.translate(_ESCAPES).encode(errors="backslashreplace").decode()


_ESCAPES = {code: f"\\u{code:04x}" for code in [*range(0x7F, 0xA0), 0x2028, 0x2029]}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
