"""Tools' schemas and models' calls, by transformers and TRL.

These functions run in a worker, since Unsloth must be the first to import transformers in the process that trains.
"""

import ast
import contextlib
import functools
import inspect
import json
import re
from pathlib import Path
from typing import Any

Template = dict[str, Any]
_TEXT_TYPE = re.compile(r"(?:optional\[)?(?:str|string|text|char)\b", re.IGNORECASE)  # xLAM's are "str, optional"
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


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

    # Gemma 4's and LFM2's read only a Python name, and MCP servers' tools have dashes and dots.
    template = json.loads(json.dumps(template).replace(r"(?P<name>\\w+)", r"(?P<name>[\\w./-]+)"))
    verbatim = _verbatim(template)
    try:
        message = parse_response(text, verbatim or template, prefix="", tools=None if verbatim else schemas)
        if verbatim:
            known = {each["function"]["name"]: each["function"].get("parameters", {}) for each in schemas or []}
            for call in (each["function"] for each in message.get("tool_calls", [])):
                properties = known.get(call["name"], {}).get("properties", {})
                call["arguments"] = {key: typed(value, properties.get(key)) for key, value in call["arguments"].items()}
    except Exception as error:
        return str(error.__cause__ or error).partition("\n")[0]
    return message


def _verbatim(template: Template) -> Template | None:
    """An XML format's template, changed to give each argument's text as written. None for a format that quotes text.

    TRL's strip each value and read it as JSON whatever its type, so "3.10" would be 3.1.
    """
    calls = template.get("fields", {}).get("tool_calls", {})
    options = calls.get("content_args", {})
    if calls.get("content") != "xml-inline" or "string_delims" in (options.get("value_parser") or {}).get("args", {}):
        return None
    pattern = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    return template | {
        "fields": template["fields"] | {"tool_calls": calls | {"content_args": {"tag_pattern": pattern}}}
    }


def typed(text: str, schema: Any) -> Any:
    """An unquoted argument's value. One that may be text stays text, unless it spells another of its types exactly."""
    types = _types(schema)
    may_be_text = any(map(_TEXT_TYPE.match, types))
    for read, write in ((json.loads, json.dumps), (ast.literal_eval, repr)):  # templates write True and None
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            json.dumps(value, allow_nan=False)  # which refuses a set, or NaN
            if not may_be_text or (_JSON_TYPES.get(type(value)) in types and write(value) == text):
                return value
    return text if may_be_text or not types else text.strip()


def _types(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    declared = schema.get("type") or [_JSON_TYPES.get(type(each), "string") for each in schema.get("enum", [])]
    inner = [name for each in schema.get("anyOf") or schema.get("oneOf") or [] for name in _types(each)]
    own = map(str, declared if isinstance(declared, list) else [declared])
    return [*own, *inner, *(["null"] if schema.get("nullable") else [])]


@functools.cache
def shipped_templates() -> dict[str, Template]:
    """TRL's response templates, which `make lock` copies: their module takes 15 s to import, with torch."""
    return json.loads(Path(__file__).with_name("response_templates.json").read_bytes())
