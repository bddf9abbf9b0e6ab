"""A conversation with tools as tokens: what the model is shown, how its calls are read, and what comes between turns.

Every fact comes from rendering a made-up call with the model's chat template.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jinja2 import TemplateError

from kit.core.episodes import Episode, Message, images_in
from kit.execution.worker import Worker
from kit.rendering import plain_tools, tool_worker
from kit.rendering.chat_format import ChatFormat, Messages
from kit.rendering.tags import without_thinking
from kit.support.errors import UsageError

Schema = dict[str, Any]
WORKER = Worker("The worker that reads tools")

Schemas = Sequence[Schema] | None
_END, _RESULT, _PURPOSE = "§end§", "§result§", "§purpose§"
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "a"}}, "required": ["text"]}
_PROBE = [{"type": "function", "function": {"name": "probe", "description": _PURPOSE, "parameters": _PARAMETERS}}]
_CALL_MARKER = re.compile(r"<[^<>\s]*(?:tool|call|function)[^<>\s]*>|to=functions\.")
# gpt-oss writes a call's header in another order than its template does, and TRL reads only the template's.
_HARMONY_HEADER = re.compile(r"<\|channel\|>\w+ (to=functions\.[^\s<]+)\s*(?:<\|constrain\|>)?(?:json)?<\|message\|>")
_PARSE_SECONDS = 120


class Turn(NamedTuple):
    """A parsed turn of the model's."""

    message: Message
    problem: str | None = None
    """Why a call in it cannot be read."""


class ToolFormat:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    @property
    def is_native(self) -> bool:
        return self._response_template is not None

    @functools.cached_property
    def chat(self) -> ChatFormat:
        """The format for a conversation that has tools."""
        chat = self._chat
        if chat.is_encoder_decoder:
            raise UsageError("An encoder-decoder model takes one turn and no tools. Use a decoder-only model.")
        if self.is_native:
            return chat
        return replace(chat, template=plain_tools.with_prelude(chat.template, chat.has_system_role))

    def require_second_turn(self) -> None:
        self.between(self.chat.stop_ids[0], [{"role": "user", "content": "a"}], None)

    def render(self, prompt: Messages, tools: Schemas) -> str:
        return self._chat_for(tools).render(prompt, tools=tools)

    def encode(self, prompt: Messages, tools: Schemas) -> list[int]:
        return self._chat_for(tools).encode(prompt, tools)

    def length(self, prompt: Messages, tools: Schemas) -> int:
        return self._chat.count([self.render(prompt, tools)])[0] + self._chat.image_tokens(prompt)

    def begin(self, prompt: Messages, tools: Schemas) -> Episode:
        episode = Episode(self.encode(prompt, tools), images=images_in(prompt))
        if not episode.images:
            return episode
        return replace(episode, bare_prompt_ids=replace(self._chat_for(tools), vision=None).encode(prompt, tools))

    def read(self, ids: list[int], opening: str, tools: Schemas) -> Turn:
        """Parse a turn's tool calls. `opening` came before its tokens, and `tools` are those that it could call."""
        text = self._chat.decode(ids, opening)
        if not (tools and self._may_call(text)):
            return self._turn(text, None)
        if self._response_template is None:
            return self._turn(text, plain_tools.parse(text))
        header = r"\1<|channel|>commentary json<|message|>"
        raw = _HARMONY_HEADER.sub(header, opening + self._chat.decode_continuation(ids))
        parsed = WORKER.call_within(_PARSE_SECONDS, tool_worker.parse, raw, tools, self._response_template)
        return self._turn(text, parsed)

    def write(self, turn: Message, tools: Schemas) -> list[int]:
        """A worked turn's tokens, as the model should write them. A TemplateError if the template refuses it."""
        chat = self._chat_for(tools)
        text, thought = _written(chat, turn), re.fullmatch(r"<(\w+)>\s*", chat.opening)
        if thought and f"</{thought[1]}>" not in text:  # or all that follows would be a draft
            text = f"</{thought[1]}>\n\n{text}"
        ids = chat.ids_after_a_turn(text)
        end = next((i for i, token in enumerate(ids) if token in chat.stop_ids), None)
        if end is not None:
            return ids[: end + 1]
        is_call = bool(turn.get("tool_calls")) and self.is_native
        return [*chat.ids_after_a_turn(text.rstrip()), self._call_end if is_call else chat.stop_ids[0]]

    def ended(self, text: str) -> list[int]:
        """A calling turn's tokens, from its text as rewards see it."""
        return [*self._chat.rough_ids(text), self._call_end if self.is_native else self._chat.stop_ids[0]]

    def between(self, last_token: int, replies: Messages, tools: Schemas) -> list[int]:
        """The tokens from the model's last to the start of its next turn. The replies' text holds no marker."""
        chat = self._chat_for(tools)
        replies = [{key: chat.as_text(value) for key, value in reply.items()} for reply in replies]
        if replies[0]["role"] == "tool" and self.is_native:
            tail = _after_calls(chat, replies)
            tail = tail[tail.index(chat.decode_continuation([self._call_end])) :]
        else:
            try:
                tail = _after(chat, [{"role": "assistant", "content": _END}, *replies])
            except TemplateError as error:
                raise UsageError(
                    f"The chat template refuses a second turn ({error}). Set model.chat_template."
                ) from None
        # The model has written as far as its stop token. If it stopped another way, the whole closing is added.
        ids = chat.ids_after_a_turn(tail)
        return ids[ids.index(last_token) + 1 :] if last_token in ids[:2] and last_token in chat.stop_ids else ids

    def _chat_for(self, tools: Schemas) -> ChatFormat:
        return self.chat if tools else self._chat

    def _may_call(self, text: str) -> bool:
        """Whether a turn may hold a tool call. One in the thinking is a draft."""
        return self._marker in without_thinking(text) if self._marker else '"name"' in text

    def _turn(self, text: str, parsed: Message | str | None) -> Turn:
        as_written = {"role": "assistant", "content": text}
        if parsed is None or isinstance(parsed, str):
            return Turn(as_written, parsed)
        functions = [call.get("function") for call in parsed.get("tool_calls") or []]
        if not functions:
            return Turn(as_written, "it is not in the format of a call" if self._marker else None)
        calls = []
        for function in functions:
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                return Turn(as_written, 'it has no "name"')
            arguments = function.get("arguments", function.get("parameters")) or {}
            if not isinstance(arguments, dict):
                return Turn(as_written, 'its "arguments" are not an object')
            calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
        content = parsed.get("content") or ""
        for token in self._chat.stop_ids:
            content = content.removesuffix(self._chat.decode_continuation([token]))
        return Turn(parsed | {"role": "assistant", "content": content.strip(), "tool_calls": calls})

    @functools.cached_property
    def _marker(self) -> str | None:
        """The marker that shows that a turn means to call a tool. Llama's calls are bare JSON, and have none."""
        if not self.is_native:
            return plain_tools.OPENING
        found = _CALL_MARKER.search(_written(self._chat, _calls(["probe"])))
        return found[0] if found else None

    @functools.cached_property
    def _call_end(self) -> int:
        """The stop token between a call and its result. StopIteration if the model would not stop there."""
        result = {"role": "tool", "name": "probe", "content": _RESULT}
        before_result, found, _ = _after_calls(self._chat, [result]).partition(_RESULT)
        return next(i for i in self._chat.ids_after_a_turn(before_result) if found and i in self._chat.stop_ids)

    @functools.cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The response template that parses the model's own format, if that shows tools, calls and results."""
        chat = self._chat
        try:
            if not (chat.backend and _PURPOSE in chat.render(chat.question, tools=_PROBE)):
                return None
            written, end = _written(chat, _calls(["probe"])), chat.decode_continuation([self._call_end])
        except (TemplateError, StopIteration):
            return None
        text = chat.opening + written.partition(end)[0] + end
        return _template_that_reads(text, json.dumps(chat.response_template))


@functools.cache
def _template_that_reads(text: str, own: str) -> dict[str, Any] | None:
    call = _calls(["probe"])["tool_calls"][0]["function"]
    return WORKER.call(tool_worker.template_that_reads, text, call, json.loads(own))


def _calls(names: Sequence[str]) -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": {"text": _END}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _written(chat: ChatFormat, turn: Message) -> str:
    asked, answered = chat.render(chat.question), chat.render([*chat.question, turn], for_reply=False)
    shared = next((i for i, (a, b) in enumerate(zip(asked, answered, strict=False)) if a != b), len(asked))
    inside_a_tag = re.search(r"<[^<>]*\Z", asked[:shared]) if shared < len(asked) else None
    return answered[inside_a_tag.start() if inside_a_tag else shared :]


def _after(chat: ChatFormat, turns: Messages, marks: int = 1) -> str:
    """The rendered text after the first turn's last mark. The others' text may hold the mark too."""
    *before, tail = chat.render([*chat.question, *turns]).split(_END, marks)
    if len(before) < marks:
        raise TemplateError("it drops the model's turn")
    return tail


def _after_calls(chat: ChatFormat, results: Messages) -> str:
    """The rendered text after a turn of calls, with their results, whose headers may name each call."""
    names = [result["name"] for result in results]
    try:
        return _after(chat, [_calls(names), *results], len(names))
    except TemplateError:  # Llama's template takes one call, and gpt-oss's shows only the first
        return _after(chat, [_calls(names[:1]), *results])
