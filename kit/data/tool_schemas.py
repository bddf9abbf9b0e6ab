"""The JSON schemas of the tools that a row shows the model: the recipe's, or those in its `tools` column."""

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Mapping
from typing import Any

from kit.core.episodes import Row
from kit.data.turns import Dropped, plain
from kit.recipe import Recipe
from kit.recipe.environment import Factory, Tool, class_of, factories_of, methods_of, name_of
from kit.support.errors import KitError, UsageError, one_line
from kit.support.worker import Worker

Schema = dict[str, Any]
TOOL_SCHEMAS = "tool_schemas"
"""Where a row holds them, in transformers' form."""
COLUMN_NAMES = ("tools", "functions")
NO_SUCH_ENVIRONMENT = "its `environment` column names none of the recipe's"
WORKER = Worker("kit.backends.tool_worker")


def factory_for(recipe: Recipe, row: Row) -> Factory | None:
    if not isinstance(recipe.environment, Mapping):
        return recipe.environment
    if (name := str(row.get("environment"))) not in recipe.environment:
        raise Dropped(NO_SUCH_ENVIRONMENT)
    return recipe.environment[name]


def schemas_for(recipe: Recipe, factory: Factory | None) -> list[Schema]:
    """Those of an episode in this environment."""
    methods = methods_of(class_of(factory)) if factory else {}
    return [*(_schema(name_of(tool), tool) for tool in recipe.tools), *map(_schema, methods, methods.values())]


def with_schemas(recipe: Recipe, row: Row) -> Row:
    try:
        schemas = schemas_for(recipe, factory_for(recipe, row))
    except Dropped as reason:
        raise UsageError(f"A row cannot be played: {reason}.") from None
    return row | {TOOL_SCHEMAS: schemas} if schemas else row


def all_schemas(recipe: Recipe) -> list[Schema]:
    found = [schemas_for(recipe, factory) for factory in factories_of(recipe.environment) or [None]]  # type: ignore[list-item]
    return list({schema["function"]["name"]: schema for schemas in found for schema in schemas}.values())


def schemas_in(cell: Any) -> list[Schema] | None:
    """From OpenAI's form or a bare one, as a list or as JSON text. None if the cell holds something else."""
    cell = plain(cell)
    if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
        return []
    cell = _loaded(cell)
    schemas = []
    for item in map(_loaded, cell if isinstance(cell, list) else [cell]):
        function = (item.get("function") or item) if isinstance(item, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        given = _loaded(function.get("parameters") or function.get("input_schema")) or {}
        if not isinstance(given, dict):
            return None
        described = {"name": function["name"], "description": function.get("description") or ""}
        schemas.append({"type": "function", "function": described | {"parameters": _parameters(_without_nulls(given))}})
    return schemas


def _parameters(given: dict[str, Any]) -> dict[str, Any]:
    """xLAM's are the properties alone, and most chat templates look for them under `properties`."""
    is_whole = isinstance(given.get("type"), str) or "properties" in given
    return given | {"properties": given.get("properties", {})} if is_whole else {"type": "object", "properties": given}


def _loaded(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return plain(value)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool every other tool's parameters, as null."""
    value = plain(value)
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _schema(name: str, tool: Tool) -> Schema:
    inner, bound = (tool.func, tool.keywords) if isinstance(tool, functools.partial) else (tool, {})
    doc = inspect.getdoc(inner)
    if not inspect.isroutine(inner):
        inner = type(inner).__call__
        doc = inner.__doc__ or doc
    try:
        hints = typing.get_type_hints(inner)
        shown = tuple(
            p.replace(annotation=hints.get(p.name, p.empty), default=p.empty if p.default is p.empty else None)
            for p in inspect.signature(tool).parameters.values()
            if p.name not in bound and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        )
        return _described(name, doc, shown, hints.get("return", inspect.Signature.empty))
    except (KitError, NameError, TypeError, ValueError) as error:
        raise UsageError(
            f"The tool {name} cannot be described to the model ({one_line(error)}). It needs a type hint for each "
            "argument, and a docstring with a line for each under `Args:`. A method that is no tool starts with _."
        ) from None


@functools.cache
def _described(name: str, doc: str | None, parameters: tuple[inspect.Parameter, ...], returns: Any) -> Schema:
    annotations = {parameter.name: parameter.annotation for parameter in parameters} | {"return": returns}
    hints = {key: hint for key, hint in annotations.items() if hint is not inspect.Signature.empty}
    return WORKER.call("schema", name, doc, hints, inspect.Signature(parameters))
