"""A cell's text or chat, as the messages that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kit.core.episodes import Message
from kit.support.errors import Dropped

MEDIA = "prompt holds an image, audio or a file"
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
}  # fmt: skip
_CALLS = ("function_call", "tool_call")  # ShareGPT gives a call a turn of its own
_RESULTS = ("tool", "function", "observation", "ipython", "function_response", "tool_response")
RESPONSE = re.compile(r"(?s)<tool_response>\s*(.*?)\s*</tool_response>")  # as Hermes's datasets hold results
_MEDIA_PART = re.compile("image|audio|video|file|document")
_CHAT_AS_TEXT = re.compile(r"\s*\[\s*\{\s*[\"'](?:role|from|content|value)[\"']")


def clean(text: str) -> str:
    return _encodable(text).strip()


def plain(cell: Any) -> Any:
    """A cell as plain Python: pandas holds a list as an array."""
    return cell.tolist() if getattr(cell, "ndim", 0) else cell


def turns_of(cell: Any, *, is_started: bool = False) -> list[Message]:
    """A cell as messages. With `is_started`, a final assistant turn keeps its trailing spaces, to be continued."""
    cell = parsed(cell)
    if cell is None or cell != cell:
        return []
    if isinstance(cell, str | int | float):
        return [{"role": "user", "content": clean(str(cell))}]
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], list):
        cell = cell[0]  # BFCL has a list of messages for each round
    try:
        turns = [_turn(turn) for turn in cell]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise Dropped("prompt is neither text nor a chat of system, user and assistant turns") from None
    for turn in turns:
        goes_on = is_started and turn is turns[-1] and turn["role"] == "assistant"
        turn["content"] = _encodable(turn["content"]) if goes_on else clean(turn["content"])
    return turns


def has_media(cell: Any) -> bool:
    chat = parsed(cell)
    contents = [plain(turn.get("content")) for turn in chat if isinstance(turn, dict)] if isinstance(chat, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    return any(_MEDIA_PART.search(str(part.get("type"))) for part in parts)


def reply_in(turn: Message) -> Any:
    """The gold in an assistant's turn: its tool calls, or else its text."""
    return [call["function"] for call in turn.get("tool_calls", [])] or turn["content"]


def parsed(cell: Any) -> Any:
    if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell):
        try:
            return json.loads(cell)  # a chat in a CSV cell; read as text, it would show the model its reply
        except (ValueError, RecursionError):
            raise Dropped("messages that are not valid JSON") from None
    return plain(cell)


def _turn(turn: Mapping[str, Any]) -> Message:
    role = (turn.get("role") or turn["from"]).lower().replace("-", "_")
    content = plain(turn.get("content")) or turn.get("value") or ""
    if role in _CALLS:
        return {"role": "assistant", "content": "", "tool_calls": _calls(content)}
    if role in _RESULTS:
        is_text = isinstance(content, str) or (isinstance(content, list) and all(map(_is_text_part, content)))
        text = _text(content) if is_text else json.dumps(content, ensure_ascii=False)
        if len(wrapped := RESPONSE.findall(text)) == 1 and RESPONSE.fullmatch(text.strip()):
            text = wrapped[0]  # a chat template wraps it again
        return {"role": "tool", "content": text} | {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    message: Message = {"role": _ROLES[role], "content": _text(content)}
    if calls := _calls(plain(turn.get("tool_calls")) or turn.get("function_call") or []):
        message["tool_calls"] = calls
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    text = ""
    for part in content:
        if str(part.get("type")).startswith("tool_"):
            raise ValueError("a call or a result as a part, which would be lost")
        more = part.get("text") or ""
        would_touch = text[-1:].strip() and more[:1].strip()
        text += f"\n{more}" if would_touch else more
    return text


def _calls(calls: Any) -> list[dict[str, Any]]:
    """Tool calls in transformers' form, where the arguments are an object. OpenAI's has them as JSON text."""
    calls = json.loads(calls) if isinstance(calls, str) else calls
    found = []
    for call in [calls] if isinstance(calls, dict) else calls or []:
        function = call.get("function") or call
        arguments = function.get("arguments") or function.get("parameters") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        identifier = {"id": call["id"]} if call.get("id") else {}
        found.append({**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return found


def _encodable(text: str) -> str:
    return text.replace("\r\n", "\n").encode(errors="replace").decode()
