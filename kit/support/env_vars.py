"""The process's environment: its cores, its place in a launch, and variables that libraries read or set."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

STANDBY = "UNSLOTH_VLLM_STANDBY"
"""With this, vLLM gives up its KV cache during updates. Unsloth reads it once, as it is imported."""
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""What makes a process one rank of a launch. LOCAL_RANK only picks its GPU."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def global_rank() -> int:
    return int(os.environ.get("RANK", 0))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grpo-kit")


def library_defaults() -> dict[str, str]:
    """Default variables: no usage pings, no generated code in the current folder, no spinning. A user's own wins."""
    defaults = {
        "UNSLOTH_COMPILE_LOCATION": str(cache_folder() / "unsloth_compiled_cache"),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if "OMP_WAIT_POLICY" not in os.environ:  # which this would override
        defaults["GOMP_SPINCOUNT"] = "3000"  # threads that spin for longer starve each other on a busy machine
    return {name: value for name, value in defaults.items() if name not in os.environ}


@contextlib.contextmanager
def ready_for_unsloth() -> Iterator[None]:
    """Set Unsloth's variables around a user's code that may import it early. If it does not, none of them stays."""
    if "unsloth" in sys.modules:
        yield
        return
    added = library_defaults()
    if STANDBY not in os.environ:
        added[STANDBY] = "1"
    os.environ.update(added)
    try:
        yield
    finally:
        if "unsloth" not in sys.modules:
            for name, value in added.items():
                if os.environ.get(name) == value:
                    del os.environ[name]


@contextlib.contextmanager
def restoring(names: Iterable[str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
