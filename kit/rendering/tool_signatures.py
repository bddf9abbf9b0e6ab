"""A tool's parameters: the types that the model is told of, and to which its arguments are converted."""

import functools
import inspect
import re
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from kit.recipe.environment import Tool
from kit.support.errors import ToolError

_LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
_PLAIN_MODULES = ("builtins", "typing", "types", "collections.abc")


def signature_of(tool: Tool) -> inspect.Signature:
    """A tool's signature with its hints resolved, less what a `partial` has bound, which the model may not choose."""
    hints, bound = typing.get_type_hints(_definition(tool)), getattr(tool, "keywords", {})
    parameters = [
        p.replace(annotation=hints.get(p.name, p.empty), default=p.empty if p.default is p.empty else None)
        for p in inspect.signature(tool).parameters.values()
        if p.name not in bound and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return inspect.Signature(parameters, return_annotation=hints.get("return", inspect.Signature.empty))


def doc_of(tool: Tool) -> str:
    """A tool's docstring, without the `name (type):` that Google's style allows and transformers does not."""
    doc = inspect.cleandoc(_definition(tool).__doc__ or inspect.getdoc(getattr(tool, "func", tool)) or "")
    return re.sub(r"(?m)^(\s+\w+) ?\([^\n:]*\):", r"\1:", doc)


def own_schema(hint: Any) -> dict[str, Any] | None:
    """The JSON schema of a hint with a class, such as an Enum or a pydantic model: "object", to transformers."""
    if _is_plain(hint):
        return None
    try:
        return _adapter(hint).json_schema()
    except PydanticUserError:
        return None


def converted(tool: Tool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arguments to a tool's types. Unconverted, "12" * 3 would be a wrong answer and not an error."""
    parameters, result = signature_of(tool).parameters, {}
    for name, value in arguments.items():
        if name not in parameters:
            raise ToolError(f"there is no argument {name!r}. The arguments are: {', '.join(parameters) or 'none'}.")
        try:
            is_unset = value is None and parameters[name].default is None
            result[name] = value if is_unset else _adapter(parameters[name].annotation).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            raise ToolError(f"{'.'.join(map(str, [name, *first['loc']]))}: {first['msg']}.") from None
    return result


def _definition(tool: Tool) -> Any:
    inner = tool.func if isinstance(tool, functools.partial) else tool
    return inner if inspect.isroutine(inner) else type(inner).__call__


def _is_plain(hint: Any) -> bool:
    if typing.get_origin(hint) is typing.Literal:
        return True
    is_own_class = isinstance(hint, type) and hint.__module__ not in _PLAIN_MODULES
    return not is_own_class and all(map(_is_plain, typing.get_args(hint)))


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(hint, config=_LENIENT)
    except PydanticUserError:  # a model or a dataclass has settings of its own
        return TypeAdapter(hint)
