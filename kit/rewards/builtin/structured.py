"""Rewards for JSON: its schema, its fields, and calls to tools."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kit.rendering.tags import blocks
from kit.rewards.answers.fences import fenced, final_part
from kit.rewards.base import Batch, Failure, Reward, Score, each_row
from kit.support.errors import UsageError, one_line
from kit.support.text import shorten

LONGEST_JSON = 200_000  # characters
_MOST_FALSE_STARTS = 200
_START_OF_A_CALL = re.compile(r'<\|?tool_call|\[TOOL_CALLS\]|to=functions\.|"name"')
_OPENING = re.compile(r"[{\[]")


def json_schema(schema: Any) -> Reward:
    """1 when the reply's JSON is valid under `schema`: a JSON Schema, a pydantic class, or a column that holds one."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    is_column = isinstance(schema, str) and not schema.lstrip().startswith("{")
    shared = None if is_column else _validator(schema)

    def score(text: str, row: Mapping[str, Any]) -> Score:
        validator = shared or _validator(row[schema])
        wants_list = isinstance(validator.schema, Mapping) and validator.schema.get("type") == "array"
        found = _last_value(text, list if wants_list else dict)
        try:
            return float(found is not None and validator.is_valid(found))
        except (RecursionError, OverflowError):
            return 0.0

    columns = [schema] if is_column else []
    return Reward("json_schema", each_row(score), {"schema": schema}, columns=columns, needs_an_example=True)


def json_fields() -> Reward:
    """The share of the gold's fields that the reply's JSON has right. A nested object's fields count one by one."""

    def score(text: str, row: Mapping[str, Any]) -> Score:
        gold = loaded(row.get("answer"))
        if gold is None:
            return None
        if not isinstance(gold, dict | list):
            return Failure(f"the gold is not a JSON object: {shorten(repr(gold), 60)}")
        found = _last_value(text, type(gold))
        if not isinstance(found, type(gold)):
            return 0.0
        wanted, given = _fields(gold), _fields(found)
        right = sum(path in given and _same(given[path], value) for path, value in wanted.items())
        return right / (max(len(wanted), len(given)) if isinstance(gold, list) else len(wanted))

    def good_reply(row: Mapping[str, Any]) -> str:
        return json.dumps(loaded(row.get("answer")), ensure_ascii=False, default=str)

    return Reward("json_fields", each_row(score), gold="text", is_task=True, good_reply=good_reply)


def tool_call() -> Reward:
    """The share of calls that match the gold's in name and arguments, in any order. A spare call counts against it."""

    def score(batch: Batch) -> list[Score]:
        return [one(batch.texts[i], batch.turns_of(i), row) for i, row in enumerate(batch.rows)]

    def one(text: str, turns: Sequence[Mapping[str, Any]], row: Mapping[str, Any]) -> Score:
        if row.get("answer") is None:
            return None
        wanted = gold_calls(row["answer"])
        if wanted is None or None in wanted:
            return Failure(f"the gold is not a list of names and arguments: {shorten(repr(row['answer']), 60)}")
        visible = final_part(text)
        # Calls that were read in the model's own format, which need not be JSON.
        made = [_call(call) for turn in turns for call in turn.get("tool_calls") or []] or _calls_in(visible)
        if not wanted:  # neither silence nor half a call is an answer
            return float(bool(visible.strip()) and not made and not _START_OF_A_CALL.search(visible))
        unmatched = list(made)
        for call in wanted:
            if matches := [i for i, each in enumerate(unmatched) if _is_call(each, call)]:
                del unmatched[matches[0]]
        return (len(made) - len(unmatched)) / max(len(made), len(wanted))

    def good_reply(row: Mapping[str, Any]) -> str:
        calls = list(map(_example, gold_calls(row.get("answer")) or []))
        return "\n".join(f"<tool_call>\n{json.dumps(call, default=str)}\n</tool_call>" for call in calls) or "No call."

    return Reward("tool_call", score, gold="text", is_task=True, good_reply=good_reply)


def _validator(schema: Any) -> Any:
    import jsonschema
    import referencing

    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        raise UsageError(f"json_schema's schema is not a valid JSON Schema ({one_line(error)}).") from None
    return kind(schema, registry=referencing.Registry())  # which fetches no remote $ref


def _last_value(text: str, kind: type) -> Any:
    """The reply's last JSON value of this kind, or else of the other; one in a fence comes first."""
    visible = final_part(text)
    values = list(_values((fenced(visible, ["json"]) or [visible])[-1]))
    return ([value for value in values if isinstance(value, kind)] or values or [None])[-1]


def _values(text: str) -> Iterator[Any]:
    """The outermost JSON objects and arrays in a text. What lies inside a broken one is not an answer."""
    if len(text) > LONGEST_JSON:
        return
    decoder, position = json.JSONDecoder(parse_constant=int), 0  # int refuses NaN and Infinity, as JSON does
    for _ in range(_MOST_FALSE_STARTS):
        if not (opening := _OPENING.search(text, position)):
            return
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            return
        else:
            yield value


def loaded(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads((fenced(value, ["json"]) or [value])[-1] if value.startswith("```") else value)
    return value


def _fields(value: Any) -> dict[tuple[Any, ...], Any]:
    """A JSON value's fields, by path. A list is one field, unless it is the whole value."""
    pending = [((i,), item) for i, item in enumerate(value)] if value and isinstance(value, list) else [((), value)]
    fields = {}
    while pending:
        path, item = pending.pop()
        if item and isinstance(item, dict):
            pending += [((*path, key), inner) for key, inner in item.items()]
        else:
            fields[path] = item
    return fields


def _same(given: Any, gold: Any) -> bool:
    """JSON equality: 1 is 1.0, and neither is true or "1"."""
    if isinstance(gold, dict):
        return isinstance(given, dict) and given.keys() == gold.keys() and all(_same(given[k], gold[k]) for k in gold)
    if isinstance(gold, list | tuple):
        return isinstance(given, list) and len(given) == len(gold) and all(map(_same, given, gold))
    if isinstance(gold, bool | int | float | None):
        return isinstance(given, bool) == isinstance(gold, bool) and bool(given == gold)
    return isinstance(given, str) and _plain(given) == _plain(str(gold))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def gold_calls(gold: Any) -> list[Any] | None:
    gold = loaded(gold)
    if isinstance(gold, str):
        return _calls_in(gold) or None
    return [_call(each) or _open_call(each) for each in (gold if isinstance(gold, list | tuple) else [gold])]


def _open_call(item: Any) -> dict[str, Any] | None:
    """A gold call in BFCL's form: {name: {argument: [each value that is right]}}, where "" allows leaving it out."""
    if not (isinstance(item, dict) and len(item) == 1):
        return None
    ((name, accepted),) = item.items()
    return {"name": name, "accepted": accepted} if _lists_values(accepted) else None


def _lists_values(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(each, list) and each for each in value.values())


def _is_call(given: Any, gold: Any) -> bool:
    if given is None or "accepted" not in gold:
        return _same(given, gold)
    return given["name"] == gold["name"] and _is_accepted(given["arguments"], gold["accepted"])


def _is_accepted(given: Any, gold: Any) -> bool:
    if isinstance(gold, list):
        return isinstance(given, list) and len(given) == len(gold) and all(map(_is_accepted, given, gold))
    if not _lists_values(gold):
        return _same(given, gold)
    if not isinstance(given, dict) or given.keys() - gold.keys():
        return False
    return all(any(_is_accepted(given.get(key, ""), value) for value in values) for key, values in gold.items())


def _example(call: Any) -> Any:
    return (
        {"name": call["name"], "arguments": _first_accepted(call["accepted"])} if "accepted" in (call or ()) else call
    )


def _first_accepted(gold: Any) -> Any:
    if isinstance(gold, list):
        return list(map(_first_accepted, gold))
    if not _lists_values(gold):
        return gold
    return {key: _first_accepted(values[0]) for key, values in gold.items() if "" not in values}


def _calls_in(text: str) -> list[Any]:
    """The tool calls in a text. A `<tool_call>` block that holds no call is a wrong one, and is None here."""
    if contents := [block.content for block in blocks(text, "tool_call")]:
        return [call for content in contents for call in _calls_in(content) or [None]]
    items = (item for value in _values(text) for item in (value if isinstance(value, list) else [value]))
    return list(filter(None, map(_call, items)))


def _call(item: Any) -> dict[str, Any] | None:
    """A tool call's name and arguments, from Hermes's, Llama's or OpenAI's form."""
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        return None
    arguments = loaded(item.get("arguments", item.get("parameters"))) or {}
    if isinstance(arguments, dict):  # Parquet gives every call every other call's arguments, as null
        arguments = {name: value for name, value in arguments.items() if value is not None}
    return {"name": item["name"], "arguments": arguments}
