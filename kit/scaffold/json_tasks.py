"""Drafts for tasks whose replies are JSON: records, and calls to tools."""

import contextlib
import json
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.columns import Columns
from kit.data.mapping.questions import Reader
from kit.data.mapping.tool_schemas import tools_column
from kit.recipe import Model, Recipe
from kit.recipe.loading import literal
from kit.rewards.answers.grading import final_gold
from kit.rewards.builtin.structured import bare_schema, loaded
from kit.rewards.builtin.tool_calls import gold_calls, tool_call
from kit.scaffold.answer_tasks import as_text
from kit.scaffold.draft import Draft
from kit.scaffold.source_head import SourceHead, most
from kit.support.errors import Dropped, UsageError
from kit.support.text import shorten

_LONGEST_SHAPE = 800  # characters; with more, the rows have no one shape
_KINDS = {bool: "boolean", int: "number", float: "number", str: "text"}


def records(sample: SourceHead) -> Draft:
    named = sample.named("schema", "json_schema")
    schema = named if most(sample.cells(named), is_a_record) else None
    columns = sample.prompt_and_gold("JSON", is_a_record, schema, *_system(sample))
    golds = sample.golds(columns)
    if not most(golds, is_a_record):
        raise UsageError(
            f"The golds in {columns.answer!r} are not JSON objects or lists: {shorten(repr(golds[:1]), 80)}. "
            "JSON has double quotes, where Python prints single ones. Put each row's whole record in one column, "
            "with json.dumps."
        )
    shape: Any = None
    for gold in golds:
        shape = _joined(shape, loaded(gold))
    shown = json.dumps(shape, ensure_ascii=False)
    system = "Reply with JSON alone."
    if not schema and isinstance(shape, dict | list) and len(shown) <= _LONGEST_SHAPE:
        system = f"Reply with JSON alone, in this shape: {shown}"
    context = sample.context(columns, *filter(None, [schema]))
    after = f"Follow this JSON Schema:\n{{{schema}}}" if schema in context else ""
    template = sample.template(columns, [name for name in context if name != schema], after)
    valid = f"(rewards.json_schema({literal(schema)}), 0.5), " if most(sample.cells(schema), _is_a_schema) else ""
    data = columns._asdict() | {"system": system, "template": template}
    return Draft(
        "reply with the right JSON", f"[{valid}rewards.json_fields()]", data, reply=_indented, least_new_tokens=64
    )


def tools(sample: SourceHead) -> Draft:
    column = tools_column(sample.rows)
    shown = [column, *_system(sample)]
    # Where the golds are nested, or mostly words, their column is found by its name.
    test = _are_calls if set(sample.holding(_are_calls if column else makes_a_call)) - {*shown} else None
    columns = sample.prompt_and_gold("the right calls" if column else "the answers", test, *shown)
    golds = _golds_as_calls(sample, columns)
    if not (column or any(map(makes_a_call, golds))):
        return _with_python(sample, columns)
    if not any(map(_are_calls, golds)) or not most(golds, lambda gold: gold_calls(gold) is not None):
        problem = 'The golds are not JSON calls, such as {"name": "tide", "arguments": {"day": 2}}.'
        raise sample.refusal(problem, "--set data.answer=COLUMN, for a column that holds such calls")
    if not (column or sample.data.system or sample.data.template or _prompts_name_the_tools(sample, columns, golds)):
        problem = "The golds call tools that no prompt names, and no column holds their JSON schemas."
        raise sample.refusal(problem, "a column called tools to the file, or --set data.system=TEXT that lists them")
    return Draft(
        "call the right tools", "[rewards.tool_call()]", columns._asdict(), reply=_indented, least_new_tokens=128
    )


def _system(sample: SourceHead) -> list[str]:
    """The column of system prompts, if any. It is part of the question, and so never the gold."""
    name = sample.named("system", "system_prompt", "system_message")
    return [name] if name else []


def _golds_as_calls(sample: SourceHead, columns: Columns) -> list[Any]:
    """The golds as `tool_call` will get them, for which a conversation ends at its call."""
    recipe = Recipe(model=Model("none"), data=sample.data, rewards=[tool_call()])
    reader, golds = Reader(recipe, sample.data, columns, sample.rows), []
    for row, question in reader.questions():
        with contextlib.suppress(Dropped):
            golds.append(reader.for_rewards(row, question).get("answer"))
    return [gold for gold in golds if gold is not None]


def _prompts_name_the_tools(sample: SourceHead, columns: Columns, golds: list[Any]) -> bool:
    shown = "\n".join(str(turn["content"]) for _, asked in sample.reader(columns).questions() for turn in asked.turns)
    return most([call["name"] for gold in golds for call in gold_calls(gold) or []], shown.__contains__)


def _with_python(sample: SourceHead, columns: Columns) -> Draft:
    """A draft with the Python tool, for questions that bring no tools of their own."""
    if not most(sample.golds(columns), final_gold):
        problem = "No column holds the tools' JSON schemas, and the golds are neither calls nor final answers."
        raise sample.refusal(problem, "a column called tools to the file")
    system = "Use the python tool to work it out. End with <answer>your answer</answer>."
    data = columns._asdict() | {"system": system, "template": sample.template(columns, sample.context(columns))}
    notes = as_text(sample, columns)
    rewards = "[rewards.exact_match()]" if notes else "[rewards.correctness()]"
    draft = Draft("work out answers with Python", rewards, data, tools="[tools.python()]", notes=notes)
    draft.grpo, draft.reasons, draft.least_new_tokens = {"max_turns": 4}, True, 1024
    draft.warm_start = False  # the golds would teach it to answer without the tool
    draft.notes.append("The file describes no tools, so the model gets Python. Add your own functions to tools=[...].")
    return draft


def _indented(row: Row) -> str:
    """The gold as an untrained model writes JSON."""
    return f"```json\n{json.dumps(loaded(row['answer']), indent=2, ensure_ascii=False, default=str)}\n```"


def _joined(shape: Any, value: Any) -> Any:
    """A shape that also covers this value: its keys, and the kind of each field."""
    if isinstance(value, dict):
        known = shape if isinstance(shape, dict) else {}
        return known | {str(key): _joined(known.get(key), inner) for key, inner in value.items()}
    if isinstance(value, list):
        inner = shape[0] if isinstance(shape, list) and shape else None
        for item in value:
            inner = _joined(inner, item)
        return [] if inner is None else [inner]
    return shape or _KINDS.get(type(value))


def is_a_record(value: Any) -> bool:
    value = loaded(value)
    first = value[0] if isinstance(value, list) and value else None
    is_a_chat = isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())
    return isinstance(value, dict | list) and not is_a_chat


def _is_a_schema(value: Any) -> bool:
    schema = bare_schema(loaded(value))
    return isinstance(schema, dict) and bool({"type", "properties", "$schema"} & schema.keys())


def _are_calls(value: Any) -> bool:
    return bool(gold_calls(value)) or loaded(value) == []


def makes_a_call(value: Any) -> bool:
    """Whether a cell holds a call with arguments: a name alone may be any record's."""
    return any(call.get("arguments") or call.get("accepted") for call in gold_calls(value) or [])
