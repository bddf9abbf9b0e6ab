"""A chat request as tokens, and a sample as its reply: the same for an agent in training and for a served run."""

import json
from typing import NamedTuple

import jsonschema
import referencing

from kit.core.episodes import Episode, Message
from kit.core.protocols import Sample
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tags import thinking_in, without_thinking
from kit.rendering.tool_format import Schema, ToolFormat
from kit.serving.chat_api import ApiError, ChatRequest, Reply
from kit.support.errors import one_line
from kit.support.text import shorten

LONGEST_TOKEN = 200  # characters, so that a huge request is refused before it is tokenised
_MARK = "§mark§"


class Opened(NamedTuple):
    """The tokens up to the model's turn, and the text that those open it with."""

    episode: Episode
    opening: str


class Read(NamedTuple):
    message: Message
    """The model's turn as rewards see it."""
    reply: Reply
    """As the client sees it: without its thinking or a stop string."""
    problem: str | None
    """Why a call in it cannot be read."""


class ChatTurns:
    def __init__(self, chat: ChatFormat, tool_format: ToolFormat) -> None:
        self._chat, self._format = chat, tool_format

    def begun(self, turns: list[Message], tools: list[Schema]) -> Opened:
        """An agent's messages, rendered whole."""
        chat = self._chat
        turns = [turn | {"content": chat.as_text(turn["content"])} for turn in turns]
        has_calls = tools or any("tool_calls" in turn for turn in turns)
        ids = (self._format.chat if has_calls else chat).encode(turns, tools or None)
        return Opened(Episode(ids), chat.opening_of(turns))

    def appended(self, episode: Episode, added: list[Message], tools: list[Schema]) -> Opened:
        """The episode with the messages that answer its last turn."""
        chat = self._chat
        ids = self._format.between(episode.completion_ids[-1], added, tools)
        is_opened = chat.decode_continuation(ids).endswith(chat.opening)
        return Opened(episode.with_environment_turn(ids), chat.opening if is_opened else "")

    def rewritten(self, episode: Episode, turn: Message, thought: str, tools: list[Schema]) -> Episode:
        """The episode with a turn of the model's whose tokens were not kept."""
        turn = turn | {"content": self._chat.as_text(turn["content"])}
        turn |= dict.fromkeys(("reasoning_content", "thinking") if thought else (), thought)
        return episode.with_environment_turn(self._format.write(turn, tools))

    def forced(self, asked: ChatRequest, tools: list[Schema]) -> list[int]:
        """The tokens that open a call or a JSON object for the model, where one is asked for. They are not trained."""
        if asked.must_call:
            if not any(asked.named_tool in (None, tool["function"]["name"]) for tool in tools):
                raise ApiError("`tool_choice` asks for a tool that is not in `tools`.", "invalid_value", "tool_choice")
            call = {"type": "function", "function": {"name": (asked.named_tool or "") + _MARK, "arguments": {}}}
            turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        elif (asked.response_format.rules or {}).get("type") == "object" and (asked.tool_choice == "none" or not tools):
            turn = {"role": "assistant", "content": "{" + _MARK}
        else:
            return []
        written = self._chat.decode_continuation(self._format.write(turn, tools))
        return self._chat.ids_after_a_turn(written.partition(_MARK)[0])

    def read(self, forced: list[int], sample: Sample, opening: str, asked: ChatRequest, tools: list[Schema]) -> Read:
        may_call = sample.is_finished and asked.tool_choice != "none"
        message, problem = self._format.read(forced + sample.ids, opening, tools if may_call else None)
        text, calls = message["content"], message.get("tool_calls", [])[: None if asked.parallel_tool_calls else 1]
        begun = self._chat.decode(forced, opening)  # not the model's words, so no stop string matches in them
        given = len(begun) if text.startswith(begun) else 0
        text = text[: min((at for stop in asked.stop if (at := text.find(stop, given)) >= 0), default=None)]
        thought = message.get("reasoning_content") or message.get("thinking") or ""
        if "<reasoning>" not in text and (visible := without_thinking(text)) != text:  # that tag is the agent's own
            text, thought = visible.strip(), thinking_in(text)
        turn = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
        return Read(message, Reply(turn, sample.is_finished, reasoning=thought), problem)


def follows(turn: Message, added: list[Message]) -> bool:
    """Whether these messages only answer a turn of the model's, and so can be appended to its tokens."""
    roles = [each["role"] for each in added]
    if not (added and set(roles) <= {"user", "tool"}):
        return False
    return "tool" not in roles or (roles[0] == "tool" and "tool_calls" in turn)


def with_format(turns: list[Message], asked: ChatRequest) -> list[Message]:
    """The turns with the reply's schema after the user's last, since nothing else would show it to the model."""
    if not (schema := asked.response_format.json_schema) or turns[-1]["role"] != "user":
        return turns
    rules = json.dumps(schema.rules, ensure_ascii=False)
    return [*turns[:-1], turns[-1] | {"content": f"{turns[-1]['content']}\n\nReply with JSON of this schema:\n{rules}"}]


def require_what_was_asked(asked: ChatRequest, turn: Message) -> None:
    """Sampling is not constrained, since it would then not be the policy's. So a reply that strays is refused."""
    names, rules = {call["function"]["name"] for call in turn.get("tool_calls", [])}, asked.response_format.rules
    if asked.must_call and not (asked.named_tool in names if asked.named_tool else names):
        raise ApiError("The model did not write the call that `tool_choice` asks for.", "invalid_reply", "tool_choice")
    if rules and not names:
        try:
            # An empty registry, so that no `$ref` is fetched.
            jsonschema.Draft202012Validator(rules, registry=referencing.Registry()).validate(
                json.loads(turn["content"])
            )
        except Exception as error:
            problem = shorten(getattr(error, "message", None) or one_line(error), 200)
            raise ApiError(
                f"The model's reply does not fit `response_format`: {problem}", "invalid_reply", "response_format"
            ) from None
