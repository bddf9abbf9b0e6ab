"""A tool that is given as a JSON schema with a function."""

import contextlib
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kit.support.errors import ToolError, UsageError
from kit.support.text import quoted, shorten

_DEEPEST_REFERENCE = 4
_DEFINITIONS = ("$defs", "definitions")


@dataclass(frozen=True, eq=False)
class SchemaTool:
    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any]
    ready: Callable[[bool], Awaitable[None]] | None = None
    """Awaited outside a call's time limit: before it, and with True after one that hung. Its error stops the run."""

    @classmethod
    def of(cls, schema: Mapping[str, Any], function: Any, ready: Any = None) -> "SchemaTool":
        """Read a schema in OpenAI's form or bare. One of the arguments alone takes its function's name."""
        try:
            given = json.loads(json.dumps(schema.get("function") or schema))
            if "name" not in given and "properties" in given:
                about = given.pop("description", None) or inspect.getdoc(function)
                given = {"name": function.__name__, "description": about, "parameters": given}
            keys = given.keys() & {"parameters", "input_schema", "inputSchema"}
            name, parameters = given["name"], given[keys.pop()] or {} if keys else {}
            is_object = not parameters or parameters.get("type") == "object" or "properties" in parameters
            is_usable = isinstance(name, str) and is_object and "properties" not in given
        except (AttributeError, KeyError, TypeError, ValueError):
            is_usable = False
        if not is_usable:
            raise UsageError(
                'A tool\'s schema is JSON such as {"name": "add", "description": "Adds.", "parameters": '
                f'{{"type": "object", "properties": {{...}}}}}}; got {quoted(schema, 100)}.'
            )
        if not callable(function):
            raise UsageError(f"The tool {name} has a schema and no function. Write tools=[(schema, function)].")
        parameters = {"type": "object"} | parameters | {"properties": parameters.get("properties") or {}}
        return cls(name, given.get("description") or "", parameters, function, ready)

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def schema(self) -> dict[str, Any]:
        """What the model is shown. References are written out, since several chat templates show no `$defs`."""
        plain = {key: value for key, value in self.parameters.items() if key not in (*_DEFINITIONS, "$schema")}
        parameters = _inlined(plain, self.parameters, ())
        if '"$ref"' in json.dumps(parameters):
            parameters |= {key: self.parameters[key] for key in _DEFINITIONS if key in self.parameters}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def __call__(self, /, **arguments: Any) -> Any:
        import jsonschema  # slow to import
        import referencing

        error = None
        # A schema that Python cannot apply, such as one with JavaScript's patterns, leaves the check to the function.
        with contextlib.suppress(Exception):
            kind = jsonschema.validators.validator_for(self.parameters, jsonschema.Draft202012Validator)
            validator = kind(self.parameters, registry=referencing.Registry())  # empty, so no `$ref` is fetched
            error = jsonschema.exceptions.best_match(validator.iter_errors(arguments))
        if error:
            place = ".".join(map(str, error.absolute_path))
            raise ToolError(f"{place}{': ' if place else ''}{shorten(error.message, 300)}.")
        return self.function(**arguments)


def as_tools(given: Any) -> Any:
    """Flatten `Recipe(tools=)`: functions, `(schema, function)` pairs, and lists of these."""
    if isinstance(given, Mapping):
        return (SchemaTool.of(given, None),)
    if not isinstance(given, list | tuple):
        return (given,) if callable(given) else given
    if len(given) == 2 and isinstance(given[0], Mapping):
        return (SchemaTool.of(*given),)
    nested = [as_tools(each) if isinstance(each, list | tuple | Mapping) else [each] for each in given]
    return tuple(tool for tools in nested for tool in tools)


def _inlined(value: Any, root: dict[str, Any], inside: tuple[str, ...]) -> Any:
    """A schema with each `$ref` to its own definitions replaced, except where one refers to itself."""
    if isinstance(value, list):
        return [_inlined(each, root, inside) for each in value]
    if not isinstance(value, dict):
        return value
    result = {key: _inlined(inner, root, inside) for key, inner in value.items()}
    reference = value.get("$ref")
    if isinstance(reference, str) and reference not in inside and len(inside) < _DEEPEST_REFERENCE:
        section, _, name = reference.removeprefix("#/").partition("/")
        if section in _DEFINITIONS and isinstance(target := root.get(section, {}).get(name), dict):
            del result["$ref"]
            return _inlined(target, root, (*inside, reference)) | result
    return result
