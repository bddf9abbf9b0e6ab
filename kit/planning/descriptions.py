"""Model descriptions: parameter counts and KV cache sizes, traced in a worker and cached on disk."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kit import backends
from kit.execution.worker import Worker
from kit.runs.files import write_json
from kit.support.env_vars import cache_folder
from kit.support.errors import KitError, UsageError

Description = dict[str, Any]
"""As `meta_model.describe` returns it."""

_LIBRARIES = ("transformers", "torch", "unsloth", "unsloth-zoo")
_SOURCES = ("sizing/meta_model.py", "sizing/quantised_layers.py", "loading/lora_layers.py")
_MOST_SECONDS = 300
_IDLE_SECONDS = 20  # its imports are slow, and hold RAM that a run wants

_worker = Worker("The plan's worker")
_idle: threading.Timer | None = None
_remembered: dict[str, Description] = {}


def describe(config: dict[str, Any], targets: Sequence[str] | None, code: dict[str, Any] | None = None) -> Description:
    """Describe a model from its config, through the cache. `code` locates its remote code, if that is trusted."""
    key = hashlib.sha256(json.dumps([config, targets, code, _versions()], sort_keys=True).encode()).hexdigest()
    if key in _remembered:
        return _remembered[key]

    file = cache_folder() / "shapes" / f"{key}.json"
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError):
        found = ask(config, targets, code)
        if found.get("is_final", True) and not code:  # code can change while its config does not
            with contextlib.suppress(OSError):  # a read-only home costs only time
                write_json(file, found)
    return _remembered.setdefault(key, found)


def ask(config: dict[str, Any], targets: Sequence[str] | None, code: dict[str, Any] | None = None) -> Description:
    try:
        with lent_worker() as worker:
            return worker.call_within(_MOST_SECONDS, _describe, config, targets, code)
    except UsageError:
        raise
    except KitError as error:
        return {"why_rough": f"transformers could not build it ({error})", "is_final": False}


def _describe(config: dict[str, Any], targets: Sequence[str] | None, code: dict[str, Any] | None) -> Description:
    from kit.backends.sizing import meta_model

    return meta_model.describe(config, targets, code)


@contextlib.contextmanager
def lent_worker() -> Iterator[Worker]:
    """The plan's worker, which has plain transformers and never uses the GPU. It stays a while for the next call."""
    global _idle
    if _idle:
        _idle.cancel()
        _idle.join()
    try:
        yield _worker
    finally:
        _idle = threading.Timer(_IDLE_SECONDS, _worker.close)
        _idle.daemon = True
        _idle.start()


def close_worker() -> None:
    _worker.close()


@functools.cache
def _versions() -> list[str]:
    """The cache key's versions: of the libraries, and of the kit's own counting code."""
    folder = Path(backends.__file__).parent
    sources = [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in _SOURCES]
    return [*map(importlib.metadata.version, _LIBRARIES), *sources]
