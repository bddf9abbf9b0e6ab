"""Global random states for a generator or a map alone.

Training reseeds the global generators at each step and rewards draw from them, while a resumed run skips
through the rows with neither. Only a stream that sees none of this is the same both times.
"""

import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class OwnRandomness:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: dict[str, Any] = {}

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        outer = _states()
        try:
            for name, (_, set_state, set_seed) in _generators().items():
                if name in self._states:
                    set_state(self._states[name])
                else:
                    set_seed(self._seed)
            return function(*arguments)
        finally:
            self._states = _states()
            generators = _generators()
            for name, state in outer.items():
                generators[name][1](state)


def _numpy_state() -> Any:
    state: Any = np.random.get_state()
    if isinstance(state, dict):  # the user has set another bit generator
        return state
    name, key, *rest = state
    return name, key.tolist(), *rest  # NumPy takes a list back several times faster than its own array


def _states() -> dict[str, Any]:
    return {name: get_state() for name, (get_state, _, _) in _generators().items()}


def _generators() -> dict[str, tuple[Any, Any, Any]]:
    """How to get, set and seed each. torch may be imported at any time, and is not imported here."""
    found: dict[str, tuple[Any, Any, Any]] = {
        "random": (random.getstate, random.setstate, random.seed),
        "numpy": (_numpy_state, np.random.set_state, np.random.seed),
    }
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = (torch.get_state, torch.set_state, torch.manual_seed)
    return found
