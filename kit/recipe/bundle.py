"""A recipe's rewards: functions, their weights, and the layout that they expect."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kit.recipe.layout import Layout
from kit.support.arguments import refuse_bool
from kit.support.errors import UsageError, did_you_mean
from kit.support.text import quoted

RewardFunction = Callable[..., Any]
Entry = RewardFunction | tuple[RewardFunction, float]


class _Triple(NamedTuple):
    name: str
    function: RewardFunction
    weight: float


class Member(_Triple):
    layout: Layout | None = None
    """Its bundle's, so that `[*bundle, mine]` keeps the system prompt."""


class Bundle:
    """Reward functions, each alone or as `(function, weight)`. Add more with `bundle + [...]`."""

    layout: Layout | None
    """It yields the system prompt, where the recipe gives none."""

    def __init__(self, rewards: Iterable["Entry | Member | Bundle"], layout: Layout | None = None) -> None:
        pairs: list[tuple[RewardFunction, float]] = []
        for entry in rewards:
            if isinstance(entry, Bundle | Member):
                if layout and entry.layout and entry.layout != layout:
                    raise UsageError(
                        f"These bundles ask for different layouts, {layout.tags} and {entry.layout.tags}. "
                        "Keep one bundle, and add single rewards to it."
                    )
                layout = layout or entry.layout
                inner = [entry] if isinstance(entry, Member) else entry
                pairs += [(member.function, member.weight) for member in inner]
            else:
                pairs.append(_with_weight(entry))
        members: dict[str, Member] = {}
        for function, weight in pairs:
            stem = name = _name_of(function)
            copies = 1
            while name in members:
                copies += 1
                name = f"{stem}_{copies}"
            members[name] = Member(name, function, weight)
            members[name].layout = layout
        self._members = tuple(members.values())
        self.layout = layout

    @property
    def functions(self) -> list[RewardFunction]:
        """For a plain GRPOTrainer's `reward_funcs`."""
        return [member.function for member in self]

    @property
    def weights(self) -> list[float]:
        """For a plain GRPOConfig's `reward_weights`."""
        return [member.weight for member in self]

    def _reweighted(self, changes: Mapping[str, Any]) -> "Bundle":
        """Each key is a reward's name, alone or with `.weight`."""
        weights = {member.name: member.weight for member in self}
        for path, weight in changes.items():
            name = path.removesuffix(".weight")
            if name not in weights:
                raise UsageError(f"rewards.{path} names no reward's weight. {did_you_mean(name, weights)}")
            refuse_bool(f"The weight of {name}", weight)
            try:
                weights[name] = float(weight)
            except (TypeError, ValueError):
                raise UsageError(f"The weight of {name} must be a finite number; got {weight!r}.") from None
        return Bundle([(member.function, weights[member.name]) for member in self], self.layout)

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members)

    def __add__(self, more: "Bundle | list[Entry]") -> "Bundle":
        return Bundle([self, *more] if isinstance(more, list) else [self, more])

    def __radd__(self, more: list[Entry]) -> "Bundle":
        return Bundle([*more, self])

    def __repr__(self) -> str:
        return f"Bundle({', '.join(f'{member.name} x {member.weight:g}' for member in self)})"


def _with_weight(entry: Any) -> tuple[RewardFunction, float]:
    function, weight = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, 1.0)
    if not callable(function):
        raise UsageError(f"A reward is a function or a (function, weight) pair; got {quoted(entry, 80)}.")
    if getattr(function, "__module__", "").startswith("kit.rewards") and not hasattr(function, "options"):
        raise UsageError(f"{function.__name__} makes a reward when called: write {function.__name__}().")
    refuse_bool(f"The weight of {_name_of(function)}", weight)
    if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
        raise UsageError(f"The weight of {_name_of(function)} must be a finite number; got {quoted(weight, 80)}.")
    return function, float(weight)


def _name_of(function: RewardFunction) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")
