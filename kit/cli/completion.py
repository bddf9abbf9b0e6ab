"""Shell completion of recipes, GPUs and fields. It runs no recipe file. Where nothing is offered, bash offers files."""

from collections.abc import Iterator
from typing import Any, get_args


def recipes() -> list[tuple[str, str]]:
    from kit.support.listing import recipe_files, summary

    return [(name, summary(file)) for name, file in recipe_files().items()]


def gpus() -> list[str]:
    from kit.support.gpu import GPUS

    return list(GPUS)


def fields() -> list[str]:
    from kit.recipe import Recipe

    return [path for path in _paths(Recipe) if "." in path]


def _paths(part: Any, prefix: str = "") -> Iterator[str]:
    from kit.recipe.frozen import Part

    for name, field in part.model_fields.items():
        yield prefix + name
        for kind in get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Part):
                yield from _paths(kind, f"{prefix}{name}.")
