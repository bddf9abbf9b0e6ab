"""Tools' schemas and models' calls, by transformers and TRL.

These functions run in a worker, since Unsloth must be the first to import transformers in the process that trains.
"""

import functools
import inspect
import json
from pathlib import Path
from typing import Any

Template = dict[str, Any]


def schema(name: str, doc: str | None, hints: dict[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """A tool's JSON schema, from its signature. The tool itself may hold a connection, which cannot be sent here."""
    from transformers.utils.chat_template_utils import get_json_schema

    def outline() -> None: ...

    outline.__name__, outline.__doc__, outline.__annotations__ = name, doc, hints
    outline.__signature__ = signature  # type: ignore[attr-defined]
    return get_json_schema(outline)


def template_that_reads(text: str, call: dict[str, Any], own: Template | None) -> Template | None:
    """The response template that gets this call back from this text, if any does.

    TRL goes by a chat template's exact text, and so knows none of Unsloth's corrected copies.
    """
    for template in [*([own] if own else []), *shipped_templates().values()]:
        message = parse(text, None, template)
        if isinstance(message, dict) and [each.get("function") for each in message.get("tool_calls", [])] == [call]:
            return template
    return None


def parse(text: str, schemas: Any, template: Template) -> dict[str, Any] | str:
    """Parse a turn by a response template: its message, or else what is wrong with it."""
    from transformers.utils.chat_parsing import parse_response

    try:
        return parse_response(text, template, prefix="", tools=schemas)
    except Exception as error:
        return str(error.__cause__ or error).partition("\n")[0]


@functools.cache
def shipped_templates() -> dict[str, Template]:
    """TRL's response templates, which `make lock` copies: their module takes 15 s to import, with torch."""
    return json.loads(Path(__file__).with_name("response_templates.json").read_bytes())
