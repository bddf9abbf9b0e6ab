"""Tools' schemas and models' calls, by transformers and TRL.

It runs in a worker, since Unsloth must be the first to import transformers in the process that trains.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import get_json_schema

Template = dict[str, Any]


def schema(name: str, doc: str | None, hints: dict[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """The tool itself stays where it is: it may hold a connection, which cannot be sent here."""

    def outline() -> None: ...

    outline.__name__, outline.__doc__, outline.__annotations__ = name, doc, hints
    outline.__signature__ = signature  # type: ignore[attr-defined]
    return get_json_schema(outline)


def template_that_reads(text: str, call: dict[str, Any], own: Template | None) -> Template | None:
    """The response template that gets this call back from this text, if any does.

    TRL goes by a chat template's exact text, and so knows none of Unsloth's corrected copies.
    """
    for template in [*([own] if own else []), *shipped_templates().values()]:
        (message,) = parse([(text, None)], template)
        if isinstance(message, dict) and [each.get("function") for each in message.get("tool_calls", [])] == [call]:
            return template
    return None


def parse(turns: Sequence[tuple[str, Any]], template: Template) -> list[dict[str, Any] | str]:
    """For each text and its tools' schemas: the message, or else what is wrong with it."""
    messages: list[dict[str, Any] | str] = []
    for text, schemas in turns:
        try:
            messages.append(parse_response(text, template, prefix="", tools=schemas))
        except Exception as error:
            messages.append(str(error.__cause__ or error).partition("\n")[0])
    return messages


@functools.cache
def shipped_templates() -> dict[str, Template]:
    """TRL's, which are plain data in a module that would take a quarter of a minute to import, with torch."""
    spec = importlib.util.find_spec("trl")
    assert spec and spec.origin
    file = Path(spec.origin).with_name("chat_template_utils.py")
    names: dict[str, Any] = {}
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.Assign | ast.For):
            with contextlib.suppress(NameError):  # it needs one of the imports, so it is not data
                exec(compile(ast.Module([statement], []), file, "exec"), names)
    return {name: value for name, value in names.items() if name.endswith("_template") and isinstance(value, dict)}
