"""Plain data as JSON, with its types. Unlike a pickle, reading it runs nothing and makes only built-in types."""

import collections
import datetime
import decimal
import fractions
import sys
from collections.abc import Callable
from typing import Any

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
# By name: the type, how it is written, and how it is read. A subclass comes before its base.
_ATOMS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "complex": (complex, complex.__repr__, complex),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda ends: range(*ends)),
    "Decimal": (decimal.Decimal, str, decimal.Decimal),
    "Fraction": (fractions.Fraction, lambda value: value.as_integer_ratio(), lambda pair: fractions.Fraction(*pair)),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
}


def encode(value: Any) -> Any:
    """Encode a value as JSON. A plain type's subclass becomes that type."""
    if value is None or isinstance(value, bool | float | str) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    for name, (kind, write, _) in _ATOMS.items():
        if isinstance(value, kind):
            return [name, write(value)]
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [name, [[encode(key), encode(item)] for key, item in value.items()]]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        plain = encode(value.tolist())
        return ["array", plain] if isinstance(value, numpy.ndarray) else plain
    raise TypeError(f"a {type(value).__name__} is not plain data, so it cannot enter or leave the sandbox")


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if name in _ATOMS:
        return _ATOMS[name][2](content)
    if name in _SEQUENCES:
        return _SEQUENCES[name](decode(item) for item in content)
    if name in _MAPPINGS:
        return _MAPPINGS[name]({decode(key): decode(item) for key, item in content})
    import numpy

    return numpy.array(decode(content))
