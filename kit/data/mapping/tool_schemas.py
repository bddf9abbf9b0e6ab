"""The JSON schemas of the tools that a row shows the model: the recipe's, or those in its `tools` column."""

import contextlib
import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.columns import cell, first_of
from kit.data.mapping.messages import plain
from kit.recipe import Recipe
from kit.recipe.environment import Factory, Tool, class_of, factories_of, methods_of, name_of
from kit.recipe.schema_tool import SchemaTool
from kit.rendering import tool_worker
from kit.rendering.tool_format import WORKER, Schema
from kit.rendering.tool_signatures import doc_of, own_schema, signature_of
from kit.support.errors import Dropped, KitError, UsageError, one_line

TOOL_SCHEMAS = "tool_schemas"
"""Where a row holds them, in transformers' form."""
COLUMN_NAMES = ("tools", "functions", "function")
NO_SUCH_ENVIRONMENT = "its `environment` column names none of the recipe's"


def factory_for(recipe: Recipe, row: Row) -> Factory | None:
    if not isinstance(recipe.environment, Mapping):
        return recipe.environment
    if (name := str(row.get("environment"))) not in recipe.environment:
        raise Dropped(NO_SUCH_ENVIRONMENT)
    return recipe.environment[name]


def schemas_for(recipe: Recipe, factory: Factory | None) -> list[Schema]:
    """The tool schemas of an episode in this environment."""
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


def tools_column(sample: Sequence[Row]) -> str | None:
    columns = (first_of([name], sample) for name in COLUMN_NAMES)
    return next((column for column in columns if any(schemas_in(cell(row, column)) for row in sample)), None)


def schemas_in(value: Any) -> list[Schema] | None:
    """A cell's tool schemas, in OpenAI's form or bare, as a list or as JSON text. None if it holds something else."""
    value = plain(value)
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return []
    value = _loaded(value)
    schemas = []
    for item in map(_loaded, value if isinstance(value, list) else [value]):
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
    """A tool's parameters with `properties`, where most chat templates look. xLAM's are the properties alone."""
    is_whole = isinstance(given.get("type"), str) or "properties" in given
    return given | {"properties": given.get("properties", {})} if is_whole else {"type": "object", "properties": given}


def _loaded(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return plain(value)


def _without_nulls(value: Any) -> Any:
    """Drop nulls: Parquet gives every tool every other tool's parameters, as null."""
    value = plain(value)
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _schema(name: str, tool: Tool) -> Schema:
    if isinstance(tool, SchemaTool):
        return tool.schema
    try:
        return _described(name, doc_of(tool), signature_of(tool))
    except (KitError, NameError, TypeError, ValueError) as error:
        raise UsageError(
            f"The tool {name} cannot be described to the model ({one_line(error)}). It needs a type hint for each "
            "argument, and a docstring with a line for each under `Args:`. A method that is no tool starts with _."
        ) from None


@functools.cache
def _described(name: str, doc: str, signature: inspect.Signature) -> Schema:
    annotations = {key: parameter.annotation for key, parameter in signature.parameters.items()}
    hints = {
        k: v for k, v in (annotations | {"return": signature.return_annotation}).items() if v is not signature.empty
    }
    schema = WORKER.call(tool_worker.schema, name, doc, hints, signature)
    properties = schema["function"]["parameters"]["properties"]
    for key in properties:
        if own := own_schema(hints[key]):
            properties[key] = own | {"description": properties[key]["description"]}
    return schema
