"""A sweep's grid: from the values to try to a checked recipe for each trial."""

import itertools
import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from kit.recipe.fields import Recipe
from kit.recipe.frozen import Part, Typed
from kit.recipe.labels import label_of, short_path, value_digest, value_text
from kit.support.arguments import refuse_bool
from kit.support.errors import UsageError
from kit.support.text import shorten

MOST_TRIALS = 1000
_LONGEST_NAME = 100
_QUOTING = """Write a value that holds a comma as JSON, as in --try 'PATH="Yes, please","No"' or 'PATH=["a","b"],[]'."""


@dataclass(frozen=True)
class Setting:
    """One combination of the tried values."""

    values: dict[str, Any]
    """By path, as the recipe read them."""
    trials: tuple["Trial", ...]

    @property
    def label(self) -> str:
        return label_of(self.values) or "the recipe"

    def changed(self, changes: dict[str, Any]) -> "Setting":
        """The same setting, with these changes in every trial."""
        trials = (Trial(trial.name, trial.changes | changes, trial.recipe.replace(changes)) for trial in self.trials)
        return Setting(self.values, tuple(trials))


@dataclass(frozen=True)
class Trial:
    name: str
    """Of its folder. It depends on the tried values and the seed alone, so that a grid can grow."""
    changes: dict[str, Any]
    recipe: Recipe


def parse_tries(tries: Iterable[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for text in tries:
        path, equals, values = text.partition("=")
        if not equals:
            raise UsageError(f"--try takes path=a,b, such as grpo.learning_rate=1e-5,1e-4; got {shorten(text, 80)!r}.")
        if (path := path.strip()) in grid:
            raise UsageError(f"--try names {path} twice. Give all its values in one, with commas between them.")
        grid[path] = _split(path, values)
    return grid


def settings_of(
    recipe: Recipe, grid: Mapping[str, Iterable[Any]], seeds: int, changes: Mapping[str, Any]
) -> list[Setting]:
    """Every combination, each with a trial for each seed. `changes` apply to all."""
    refuse_bool("seeds", seeds)
    if not isinstance(seeds, int) or seeds < 1:
        raise UsageError(f"--seeds is how many seeds each setting gets: a whole number, 1 or more; got {seeds!r}.")
    if not isinstance(grid, Mapping):
        raise UsageError('The grid maps paths to values, as in {"grpo.learning_rate": [1e-5, 1e-4]}.')
    if not grid and seeds == 1:
        raise UsageError(
            "There is nothing to sweep. Add --try, such as --try grpo.learning_rate=1e-5,1e-4, or --seeds."
        )
    axes = {path: _axis(path, values, changes) for path, values in grid.items()}
    if (count := seeds * math.prod(map(len, axes.values()))) > MOST_TRIALS:
        raise UsageError(f"A sweep may have up to {MOST_TRIALS:,} trials; this one has {count:,} or more. Try fewer.")
    settings: dict[str, Setting] = {}
    for combination in itertools.product(*axes.values()):
        setting = _setting(recipe, dict(zip(axes, combination, strict=True)), seeds, changes)
        if settings.setdefault(setting.trials[0].name, setting) is not setting:
            raise UsageError(f"{setting.label} is in the grid twice. Take one out; for repeats, use --seeds.")
    return list(settings.values())


def _split(path: str, text: str) -> list[str]:
    values: list[str] = []
    while True:
        value, text = _first_value(path, text.lstrip())
        values.append(value)
        if not text:
            return values
        text = text.removeprefix(",")


def _first_value(path: str, text: str) -> tuple[str, str]:
    """Split off the first value to try; the rest of the text starts at its comma."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        if (rest := text[end:].lstrip())[:1] in ("", ","):
            return value if isinstance(value, str) else Typed(text[:end]), rest  # what is in quotes stays text
    except (ValueError, RecursionError):
        pass
    word, comma, rest = text.partition(",")
    if not word.strip():
        raise UsageError(f'--try {path} has an empty value. Take out the stray comma, or write "" for empty text.')
    is_cut = any(word.count(left) > word.count(right) for left, right in ("()", "[]", "{}")) or word.count('"') % 2
    if comma and is_cut:
        raise UsageError(f"--try {path} has a comma inside a value, after {shorten(word, 40)!r}. {_QUOTING}")
    return Typed(word.strip()), comma + rest


def _axis(path: str, values: Any, changes: Mapping[str, Any]) -> list[Any]:
    if path == "grpo.seed":
        raise UsageError("A seed is luck, and no setting to pick. Use --seeds, which counts up from grpo.seed.")
    if path in changes:
        raise UsageError(f"{path} is both set and tried. Take it out of --set or of --try.")
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    if not (listed := list(itertools.islice(values, MOST_TRIALS + 1)) if is_list else []):
        raise UsageError(f"Give a list of the values to try for {path}; got {shorten(repr(values), 80)}.")
    return listed


def _setting(base: Recipe, tried: dict[str, Any], seeds: int, changes: Mapping[str, Any]) -> Setting:
    try:
        recipe = base.replace({**changes, **tried})
    except UsageError as error:
        raise UsageError(f"{error}\nNothing was trained.") from None
    values = {path: _plain(path, _value_at(recipe, path)) for path in tried}
    trials = []
    for seed in ((recipe.grpo.seed + number) % 2**32 for number in range(seeds)):
        own = {"grpo.seed": seed}
        trials.append(Trial(_folder_name(values, seed), {**changes, **tried, **own}, recipe.replace(own)))
    return Setting(values, tuple(trials))


def _value_at(recipe: Recipe, path: str) -> Any:
    part, _, rest = path.partition(".")
    if part == "rewards" and rest:
        return next(weight for name, _, weight in recipe.rewards if name == rest.removesuffix(".weight"))
    value: Any = recipe
    for name in path.split("."):
        value = getattr(value, name)
    return value


def _plain(path: str, value: Any) -> Any:
    """A tried value as JSON holds it, since it names a folder, and must be known again by a later process."""
    if isinstance(value, Part | Mapping):
        return {name: _plain(path, inner) for name, inner in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_plain(path, inner) for inner in value]
    if isinstance(value, str | PurePath):
        return str(value)
    if isinstance(value, int | None):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise UsageError(
        f"A sweep tries numbers, text and lists of them, and {path} got a {type(value).__name__}. To try a reward, "
        "try its weight, as rewards.NAME.weight; for other code, train each recipe and use kit compare."
    )


def _folder_name(values: Mapping[str, Any], seed: int) -> str:
    words = [(short_path(path, values), value_text(values[path])) for path in sorted(values)]
    name = "_".join(f"{path}={value}" for path, value in words)
    safe = re.sub(r"[^a-z0-9_.=+-]+", "-", name.lower())[:_LONGEST_NAME]  # some filesystems ignore case
    if safe != name or any("=" in value or value == "null" for _, value in words):  # the name could be another's
        safe += "_" + value_digest(values)
    return f"{safe}_seed={seed}".lstrip("_")
