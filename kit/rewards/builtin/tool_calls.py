"""A reward for calls to tools, which compares them with the gold's and runs none."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kit.rendering.tags import blocks, without_thinking
from kit.rewards.answers.extraction import final_answer
from kit.rewards.base import Batch, Failure, Reward, Score, content_of
from kit.rewards.builtin.structured import is_same, loaded, values_in
from kit.support.text import shorten

Call = dict[str, Any]
"""`name`, with `arguments`; or in a gold with `accepted`, which lists each argument's right values."""

_LIST_OR_NULL = {list, type(None)}  # Parquet gives each call every other call's arguments, as null
_CALL_KEYS = {"name", "parameters", "id", "type"}
_NO_CALL = "No call."
_LONGEST_PYTHON = 10_000  # characters
# A call in any notation, read or not: a tag, ReAct's, a JSON object with a call's keys, or Python.
_SIGN_OF_A_CALL = re.compile(
    r"""<\|?(?:tool_?call|function|invoke)|\[TOOL_CALLS\]|to=functions\.|\nAction Input:"""
    r"""|\{\s*+["'](?:tool|function|action|arg|param)"""
    r"""|\{\s*+["']name(?!":\s*+"[^"]{0,200}+",\s*+"(?!arg|param|input|desc|id"|type"))"""
    r"""|\[[^\[\]\n]{1,200}?\((?:\)[,\]]|[^()=\n]{1,60}+=)"""
    r"""|\A\s*+(?:```\w*+\s*+)?(?:\[[^\[\]()\n]++|[\w./-]++)\(.*\)[\]`\s]*+\Z""",
    re.DOTALL | re.IGNORECASE | re.ASCII,
)
_PYTHON_CALLS = re.compile(r"(?:```\w*+\s*+)?(?:(?:[\w-]++: ?)?\[(.*\))\s*+\]|([\w.]++\(.*\)))[`\s]*+", re.DOTALL)
_PYTHON_NAME = re.compile(r"[,\s]*+([^()\[\]=\n]++)(?=\()")
_A_TOOLS_NAME = re.compile(r"[a-z]++(?:[_.A-Z][a-z\d]*+)++(?<!\.)")
_GLAIVE_ARGUMENTS = re.compile(r"""(<functioncall>[^'<]*+)'(\{[^<]*?\})'(?=\s*\})""")


def tool_call() -> Reward:
    """The share of calls that match the gold's in name and arguments, in any order. A spare call counts against it."""

    def score(batch: Batch) -> list[Score]:
        return [_score(batch.texts[i], batch.turns_of(i), gold) for i, gold in enumerate(batch.golds)]

    def good_reply(row: Mapping[str, Any]) -> str:
        calls, gold = gold_calls(row.get("answer")), _unwrapped(row.get("answer"))
        # A warm start may teach this reply, so a gold's own words are kept.
        return without_thinking(gold).strip() if calls == [] and isinstance(gold, str) else written_gold(row)

    def idle_replies(row: Mapping[str, Any]) -> list[str]:
        wanted = gold_calls(row.get("answer")) or []
        bare = [{"name": call["name"], "arguments": {}} for call in wanted]
        return [_written(calls) for calls in ([], bare) if _matched(calls, wanted) < len(wanted)]

    return Reward("tool_call", score, gold="text", is_task=True, good_reply=good_reply, idle_replies=idle_replies)


def written_gold(row: Mapping[str, Any]) -> str:
    """A row's gold calls as a reply. All golds in words give the same one."""
    return _written(gold_calls(row.get("answer")) or [])


def up_to_its_call(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A conversation without the results and the summary that close it, so that its gold is the call."""
    end = len(turns)
    if end > 1 and turns[-1]["role"] == "assistant" and _is_a_result(turns[-2]) and not gold_calls(turns[-1]):
        end -= 1
    while end and _is_a_result(turns[end - 1]):
        end -= 1
    return turns[:end]


def _is_a_result(turn: Mapping[str, Any]) -> bool:
    return turn["role"] == "tool" or str(turn.get("content")).lstrip().startswith("<tool_response>")


def _score(text: str, turns: Sequence[Mapping[str, Any]], gold: Any) -> Score:
    if gold is None:
        return None
    if (wanted := gold_calls(gold)) is None:
        return Failure(
            f"the gold is neither words nor calls with a name and named arguments: {shorten(repr(gold), 60)}"
        )
    answer, made = final_answer(text), calls_made(text, turns)
    if not wanted:  # neither silence nor half a call is an answer
        return float(any(map(str.isalnum, answer.part)) and not made and not _SIGN_OF_A_CALL.search(answer.visible))
    return _matched(made, wanted) / max(len(made), len(wanted))


def calls_made(text: str, turns: Sequence[Mapping[str, Any]]) -> list[Call | None]:
    """A reply's calls, with None for a broken one."""
    answer = final_answer(text)
    # Calls that were read in the model's own format, which need not be JSON.
    made = [_call(call) for turn in turns for call in turn.get("tool_calls") or []]
    return made or _calls_in(answer.part) or _calls_in(answer.visible)  # an argument may hold an answer block


def _matched(made: Sequence[Call | None], wanted: Sequence[Call]) -> int:
    """How many calls are right, when each is assigned a gold call of its own in the best way."""
    fits = [[_is_call(call, gold) for gold in wanted] for call in made]
    if max(map(sum, fits), default=0) < 2:  # nothing to choose, and scipy is slow to import
        return sum(map(any, zip(*fits, strict=True)))
    from scipy.optimize import linear_sum_assignment

    return sum(fits[i][j] for i, j in zip(*linear_sum_assignment(fits, maximize=True), strict=True))


def gold_calls(gold: Any) -> list[Call] | None:
    """A gold's calls: none if it answers in words, and None if it cannot be read."""
    gold = _unwrapped(gold)
    if isinstance(gold, str):
        text = without_thinking(gold).strip()
        if not _SIGN_OF_A_CALL.search(text):
            return [] if text and not _A_TOOLS_NAME.fullmatch(text) else None
        calls = _calls_in(text)
        if not (calls and all(calls)):  # Hermes's golds are often Python's repr
            printed = [block.content for block in blocks(text, "tool_call")] or [text]
            calls = [call for each in printed for call in _listed(_literal(each))]
    else:
        calls = _listed(gold)
    return [call for call in calls if call] if all(calls) else None


def _unwrapped(gold: Any) -> Any:
    """A gold, or the calls or words in it if it is an assistant's message."""
    gold = loaded(gold)
    if isinstance(gold, dict) and (gold.get("role") == "assistant" or "tool_calls" in gold):
        return loaded(gold.get("tool_calls")) or content_of(gold)
    return gold


def _listed(gold: Any) -> list[Call | None]:
    items = map(loaded, gold if isinstance(gold, list | tuple) else [gold])
    return [_call(item) or _open_call(item) for item in items]


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip().removeprefix("\\n").removesuffix("\\n"))
    return None


def _open_call(item: Any) -> Call | None:
    """A gold call in BFCL's form: {name: {argument: [each value that is right]}}, where "" allows leaving it out."""
    names = [name for name in item if item[name] is not None] if isinstance(item, dict) else []
    return {"name": names[0], "accepted": item[names[0]]} if len(names) == 1 and _lists_values(item[names[0]]) else None


def _lists_values(value: Any) -> bool:
    return isinstance(value, dict) and set(map(type, value.values())) <= _LIST_OR_NULL


def _is_call(given: Call | None, gold: Call) -> bool:
    if given is None or given["name"] != gold["name"]:
        return False
    if "accepted" in gold:
        return _is_accepted(given["arguments"], gold["accepted"])
    return is_same(given["arguments"], gold["arguments"])


def _is_accepted(given: Any, gold: Any) -> bool:
    if isinstance(gold, list):
        return isinstance(given, list) and len(given) == len(gold) and all(map(_is_accepted, given, gold))
    if not (isinstance(given, dict) and _lists_values(gold)):
        return is_same(given, gold)
    for key in gold | given:
        value, values = given.get(key), gold.get(key) or []
        if isinstance(value, str) and value in values:  # the usual case; for numbers, `in` would take true for 1
            continue
        if not (_is_optional(values) if value is None else any(_is_accepted(value, each) for each in values)):
            return False
    return True


def _is_optional(values: list[Any] | None) -> bool:
    return not values or "" in values or None in values


def _first_accepted(gold: Any) -> Any:
    if isinstance(gold, list):
        return list(map(_first_accepted, gold))
    if not _lists_values(gold):
        return gold
    return {key: _first_accepted(values[0]) for key, values in gold.items() if not _is_optional(values)}


def _written(calls: Sequence[Call]) -> str:
    shown = (
        {"name": call["name"], "arguments": _first_accepted(call["accepted"])} if "accepted" in call else call
        for call in calls
    )
    return "\n".join(f"<tool_call>\n{json.dumps(call, default=str)}\n</tool_call>" for call in shown) or _NO_CALL


def _calls_in(text: str) -> list[Call | None]:
    """The tool calls in a text. A `<tool_call>` block that holds no call is a wrong one, and is None here."""
    if contents := [block.content for block in blocks(text, "tool_call")]:
        return [call for content in contents for call in _calls_in(content) or [None]]
    if in_python := _python_calls(text.strip()):
        return in_python
    values = values_in(_GLAIVE_ARGUMENTS.sub(r"\1\2", text) if "<functioncall>" in text else text)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return list(filter(None, map(_call, items)))


def _python_calls(text: str) -> list[Call | None]:
    """The calls in a text such as `[f(x=1), Get news(day="2")]`, if that is all of it and each can be read."""
    whole = len(text) <= _LONGEST_PYTHON and _PYTHON_CALLS.fullmatch(text)
    rest, calls = (whole[1] or whole[2]) if whole else "", list[Call | None]()
    while name := _PYTHON_NAME.match(rest):
        ends = (each.end() for each in re.finditer(r"\)(?=\s*+(?:,|\Z))", rest))
        read = ((end, _keywords(rest[name.end() : end])) for end in itertools.islice(ends, 50))
        end, arguments = next((each for each in read if each[1] is not None), (0, None))
        if arguments is None:
            break
        calls.append({"name": name[1].strip(), "arguments": arguments})
        rest = rest[end:]
    return [] if rest else calls


def _keywords(brackets: str) -> dict[str, Any] | None:
    """The arguments in `(x=1)` as JSON, if each has a name and a literal value."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        match ast.parse(f"f{brackets}", mode="eval").body:
            case ast.Call(ast.Name(), [], keywords) if all(each.arg for each in keywords):
                return dict(json.loads(json.dumps({each.arg: ast.literal_eval(each.value) for each in keywords})))
    return None


def _call(item: Any) -> Call | None:
    """A tool call's name and arguments, from Hermes's, Llama's or OpenAI's form. A schema or a record is no call."""
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        return None
    arguments = loaded(item.get("arguments") or item.get("parameters")) or {}
    if "arguments" not in item:
        is_typed = isinstance(arguments, dict) and arguments.get("type") in ("object", "dict")
        if (is_typed and "properties" in arguments) or {key for key in item if item[key] is not None} - _CALL_KEYS:
            return None
    return {"name": item["name"], "arguments": arguments}
