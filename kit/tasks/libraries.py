"""What the task libraries share: importing an optional package, and naming a task."""

import difflib
import importlib
import re
import zlib
from collections.abc import Collection
from typing import Any

from kit.support.errors import UsageError, one_line
from kit.support.text import quoted


def imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"tasks.{extra.replace('-', '_')} needs a package that cannot be imported ({one_line(error)}). "
            f"In the kit's folder, run: .venv/bin/uv pip install -c requirements.lock -e '.[{extra}]'"
        ) from error


def require_known(name: object, names: Collection[str], library: str) -> None:
    if not isinstance(name, str) or name not in names:
        nearest = difflib.get_close_matches(str(name)[:100], names, n=5, cutoff=0)
        raise UsageError(f"{library} has no task {quoted(name, 60)}. The nearest are: {', '.join(nearest)}.")


def named(base: type, name: str, **attributes: Any) -> type:
    """A subclass named after its task, since a run's record and its reward take their names from the class."""
    return type(re.sub(r"\W", "_", name), (base,), {"__module__": base.__module__, **attributes})


def whole(seed: object) -> int:
    """A seed of 32 bits. A row's own may be any value."""
    return seed % 2**32 if isinstance(seed, int) else zlib.crc32(str(seed).encode(errors="replace"))
