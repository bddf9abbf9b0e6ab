"""Rewards for JSON: its schema and its fields."""

import contextlib
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.fences import fenced
from kit.rewards.base import Failure, Reward, Score, each_row
from kit.support.errors import UsageError, one_line
from kit.support.text import shorten

LONGEST_JSON = 200_000  # characters
_MOST_VALUES = 1000  # whole or broken, in one text
_DECODER = json.JSONDecoder(parse_constant=int)  # int refuses NaN and Infinity, as JSON does
_OUTER_BRACKET = re.compile(r"[{\[}]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[{}\[\]]')
_WHOLE = re.compile(r"(?:`{3,}+\w*+\s*+)?([{\[].*[}\]])[`\s]*+", re.DOTALL)
_NO_RULES = "json_schema's schema has no keyword such as type or properties, so any JSON would pass"
_MEANT_AS_JSON = re.compile(r"""[\[{\s]++(?:["'“/]|\w[\w -]*+[:="])""")


def json_schema(schema: Any) -> Reward:
    """1 when the reply's JSON is valid under `schema`: a JSON Schema, a pydantic class, or a column that holds one."""
    model = schema if hasattr(schema, "model_json_schema") else None
    schema = model.model_json_schema() if model else schema
    is_column = isinstance(schema, str) and not schema.lstrip().startswith("{")
    # A class judges its own formats: its datetime needs no time zone.
    shared = None if is_column else _validator(schema, checks_formats=not model)
    if not (is_column or shared):
        raise UsageError(f"{_NO_RULES}. If it is wrapped in a name, give what is inside.")

    def score(text: str, row: Mapping[str, Any]) -> Score:
        validator = shared or _column_validator(row[schema])
        if not validator:
            return Failure(_NO_RULES)
        wants_list = isinstance(validator.schema, Mapping) and validator.schema.get("type") == "array"
        found = last_value(text, list if wants_list else dict)
        try:
            return float(found is not None and validator.is_valid(found) and (not model or _builds(model, found)))
        except (RecursionError, OverflowError):
            return 0.0

    columns = [schema] if is_column else []
    return Reward("json_schema", each_row(score), {"schema": schema}, columns=columns, needs_an_example=True)


def json_fields() -> Reward:
    """The share of fields that are right, among the gold's and those that the reply invents. Null is no field."""

    def score(text: str, row: Mapping[str, Any]) -> Score:
        gold = loaded(row.get("answer"))
        if gold is None:
            return None
        if not isinstance(gold, dict | list):
            return Failure(f"the gold is not a JSON object: {shorten(repr(gold), 60)}")
        found = last_value(text, type(gold))
        if not isinstance(found, type(gold)):
            return 0.0
        marks = _marks(*(each if isinstance(each, dict) else dict(enumerate(each)) for each in (found, gold)))
        return sum(marks) / len(marks) if marks else 1.0

    def good_reply(row: Mapping[str, Any]) -> str:
        return json.dumps(loaded(row.get("answer")), ensure_ascii=False, default=str)

    def idle_replies(row: Mapping[str, Any]) -> list[str]:
        return [empty for empty in ("{}", "[]") if not is_same(json.loads(empty), loaded(row.get("answer")))]

    return Reward(
        "json_fields", each_row(score), gold="text", is_task=True, good_reply=good_reply, idle_replies=idle_replies
    )


def _validator(schema: Any, checks_formats: bool = True) -> Any:
    """A schema's validator, or None if it would accept anything."""
    import jsonschema
    import referencing

    def multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
        if validator.is_type(value, "number") and (
            abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
        ):
            yield jsonschema.ValidationError(f"not a multiple of {step}")  # in decimals, where 19.99 is one of 0.01

    try:
        schema = bare_schema(json.loads(schema) if isinstance(schema, str) else schema)
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        raise UsageError(f"json_schema's schema is not a valid JSON Schema ({one_line(error)}).") from None
    if not (isinstance(schema, Mapping) and schema.keys() & kind.VALIDATORS.keys()):
        return None
    kind = jsonschema.validators.extend(kind, {"multipleOf": multiple_of})
    formats = jsonschema.FormatChecker(())
    if checks_formats:
        formats.checkers |= jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers  # older drafts lack "date"
        formats.checks("email")(_is_an_email)
    return kind(schema, registry=referencing.Registry(), format_checker=formats)  # which fetches no remote $ref


def bare_schema(schema: Any) -> Any:
    """A schema without the wrappers of OpenAI's `response_format`."""
    for key in ("json_schema", "schema"):
        if isinstance(schema, Mapping) and isinstance(schema.get(key), Mapping) and "properties" not in schema:
            schema = schema[key]
    return schema


_cached_validator = functools.lru_cache(256)(_validator)


def _column_validator(cell: Any) -> Any:
    return _cached_validator(cell if isinstance(cell, str) else json.dumps(without_nulls(cell), default=str))


def _is_an_email(value: Any) -> bool:
    """jsonschema's own check asks only for an @."""
    return not isinstance(value, str) or bool(re.fullmatch(r"[^@\s]+@[\w-]+(?:\.[\w-]+)*", value))


def _builds(model: Any, value: Any) -> bool:
    try:
        model.model_validate_json(json.dumps(value))
    except Exception:  # pydantic wraps only a validator's ValueError and AssertionError
        return False
    return True


def last_value(text: str, kind: type) -> Any:
    """The reply's last JSON value of this kind, or else of the other; one in a fence comes first."""
    answer = final_answer(text)
    for each in (text, answer.visible):  # in a reply that is all JSON, tags and fences belong to its strings
        if len(each) <= LONGEST_JSON and (whole := _WHOLE.fullmatch(each.strip())):
            with contextlib.suppress(ValueError, RecursionError):
                return _DECODER.decode(whole[1])
    values = values_in((fenced(answer.part, ["json"]) or [answer.part])[-1])
    return ([value for value in values if isinstance(value, kind)] or values or [None])[-1]


def values_in(text: str) -> list[Any]:
    """The outermost JSON objects and arrays in a text. What lies inside a broken one is not among them."""
    values: list[Any] = []
    position, ends = 0, None
    for _ in range(_MOST_VALUES if len(text) <= LONGEST_JSON else 0):
        if not (bracket := _OUTER_BRACKET.search(text, position)):
            return values
        start = bracket.start()
        if bracket[0] == "}":  # all before it was part of an object that lost a brace
            values, position = [], bracket.end()
            continue
        try:
            value, position = _DECODER.raw_decode(text, start)
            values.append(value)
        except json.JSONDecodeError as error:
            ends = _bracket_ends(text, start) if ends is None else ends
            unclosed_end = len(text) if _MEANT_AS_JSON.match(text, start) else bracket.end()
            position = max(error.pos, ends.get(start, unclosed_end))
            if text.endswith("\\boxed", 0, start):
                values += values_in(text[bracket.end() : position - 1].replace("\\boxed", ""))
        except (ValueError, RecursionError):
            break
    return []


def _bracket_ends(text: str, position: int) -> dict[int, int]:
    """Where each bracket that is closed ends, by where it starts."""
    ends, opened = {}, []
    for token in _STRING_OR_BRACKET.finditer(text, position):
        if token[0] in "{[":
            opened.append(token.start())
        elif token[0] in "}]" and opened:
            ends[opened.pop()] = token.end()
    return ends


def loaded(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads((fenced(value, ["json"]) or [value])[-1] if value.startswith("```") else value)
    return value


def without_nulls(value: Any) -> Any:
    """Drop null fields: Parquet gives each object every other row's keys, as null."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _marks(given: dict[Any, Any], gold: dict[Any, Any]) -> list[bool]:
    """Whether each field that either object has is right. A nested object's count one by one, and a list is one."""
    marks = []
    for key in gold.keys() | given.keys():
        found, wanted = given.get(key), gold.get(key)
        if isinstance(wanted, dict) and isinstance(found, dict | None):
            marks += _marks(found or {}, wanted)
        elif isinstance(wanted, dict):
            marks += _marks({}, wanted) or [False]
        elif wanted is not None:
            marks.append(is_same(found, wanted))
        elif found is not None:
            marks += [False] * (len(found) if found and isinstance(found, dict) else 1)
    return marks


def is_same(given: Any, gold: Any) -> bool:
    """JSON equality: 1 is 1.0, and neither is true or "1". A missing key is null."""
    if isinstance(gold, str):
        return isinstance(given, str) and (given == gold or _plain(given) == _plain(gold))
    if isinstance(gold, dict):
        return isinstance(given, dict) and all(is_same(given.get(key), gold.get(key)) for key in gold | given)
    if isinstance(gold, (list, tuple)):
        return isinstance(given, list) and len(given) == len(gold) and all(map(is_same, given, gold))
    if gold is None or isinstance(gold, (int, float)):
        return isinstance(given, bool) == isinstance(gold, bool) and bool(given == gold)
    return is_same(given, str(gold))  # such as a date


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
