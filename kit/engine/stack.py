"""Importing the training stack in the order, and with the environment, that it needs."""

import importlib.util
import os
import sys
from pathlib import Path

from kit.engine.setup import Setup
from kit.support.card import USE_CPU
from kit.support.errors import KitError, one_line

RESTART = "Restart the notebook's kernel (in Colab, from the Runtime menu), or use a new process."


def environment(setup: Setup) -> dict[str, str]:
    """What Unsloth reads while it is imported."""
    if setup.card is None:
        return {"UNSLOTH_FORCE_CPU": "1"}
    variables = {
        "UNSLOTH_DISABLE_CPU_FALLBACK": "1",
        "UNSLOTH_VLLM_STANDBY": "1",  # vLLM gives up its KV cache during updates
        "UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE": "1",  # or standby would replace the planned memory share
    }
    if not setup.card.has_bfloat16:
        variables["UNSLOTH_VLLM_NO_FLASHINFER"] = "1"  # its sampler raises on a T4
    return variables


def start(setup: Setup) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grpo-kit", "unsloth_compiled_cache")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(cache))
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if setup.card:
        _require_cuda(setup)
    else:
        # oneDNN and torch each keep a kernel for every shape, and a batch's shapes seldom come twice.
        for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(capacity, "128")
    if setup.uses_unsloth:
        _import_unsloth(setup)
    if not setup.uses_vllm and _patched_for_gpu():
        raise KitError(f"This run needs plain transformers, which Unsloth has patched in this process. {RESTART}")


def _require_cuda(setup: Setup) -> None:
    import torch

    assert setup.card
    if not torch.cuda.is_available():
        raise KitError(
            f"There is a {setup.card.name} (driver {setup.card.driver}), but torch {torch.__version__} cannot "
            f"use it. `kit doctor` says why. {USE_CPU}"
        )


def _import_unsloth(setup: Setup) -> None:
    wanted = environment(setup)
    if setup.uses_vllm:
        for module in ("vllm", "vllm_bnb_plugin"):
            if importlib.util.find_spec(module) is None:
                raise KitError(f"{module} is not installed. Run `make install`, or: pip install '.[gpu]'")
        is_late = "unsloth" in sys.modules or "trl" in sys.modules
        if is_late and any(os.environ.get(name) != value for name, value in wanted.items()):
            raise KitError(f"Unsloth or TRL was imported before the kit could set it up. {RESTART}")
    os.environ.update(wanted)
    try:
        import unsloth  # noqa: F401
    except Exception as error:
        raise KitError(f"Importing Unsloth failed ({one_line(error)}). Run: kit doctor") from error
    if setup.uses_vllm and not _patched_for_gpu():
        raise KitError("Unsloth did not patch TRL's GRPOTrainer, so vLLM would not see the adapter. Run: kit doctor")


def _patched_for_gpu() -> bool:
    import trl

    return trl.GRPOTrainer.__name__ == "UnslothGRPOTrainer"
