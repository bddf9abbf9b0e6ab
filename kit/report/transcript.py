"""An episode's turns as a person reads them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kit.core.episodes import CONTEXT
from kit.data.mapping.prompts import observed
from kit.rewards.base import question_of
from kit.support.strict_json import to_json

ENDINGS = {"truncated": "truncated", "max_turns": "out of turns", "failed": "environment failed"}


class Line(NamedTuple):
    kind: str
    """"model" and "call" are the model's own; "tool" and "user" were given to it."""
    label: str
    text: str


def lines_of(record: Mapping[str, Any]) -> Iterator[Line]:
    """The transcript of a rollout or a held-out reply. It has no lines where the text says it all."""
    for place, turn in enumerate(record.get("messages") or []):
        if turn["role"] == "tool":
            yield Line("tool", f"{turn.get('name', 'tool')} returned", turn["content"])
        elif turn["role"] == CONTEXT:
            yield Line(
                "user", "fork: the agent sends a new conversation" if place else "the agent sends", turn["content"]
            )
        elif turn["role"] != "assistant":
            yield Line("user", "the agent sends" if "forks" in record else "environment", turn["content"])
        else:
            parts = [turn.get("reasoning_content") or turn.get("thinking"), turn["content"]]
            if any(parts) or not turn.get("tool_calls"):
                yield Line("model", "model", "\n\n".join(filter(None, parts)))
            for call in turn.get("tool_calls", []):
                yield Line("call", f"model calls {call['function']['name']}", to_json(call["function"]["arguments"]))


def ending_of(record: Mapping[str, Any]) -> str:
    if "forks" in record and record["stop_reason"] == "failed":
        return "broke the agent" if record.get("broke_agent") else "agent failed"
    return ENDINGS.get(record.get("stop_reason") or ("truncated" if record.get("cut_off") else ""), "")


def transcript_of(record: Mapping[str, Any]) -> str:
    return "\n".join(f"[{line.label}] {line.text}" for line in lines_of(record)) or record["text"]


def question_in(record: Mapping[str, Any]) -> str:
    return question_of(observed(record["prompt"], record.get("observation", "")))
