"""An agent's calls to the model as one episode, with every token as it was sampled.

A request that adds to a segment's messages is appended to its tokens. Any other request forks: it starts a new
segment from its own rendering. Nothing that was sampled is ever tokenised again for its own segment.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

import jsonschema
import referencing
from jinja2 import TemplateError

from kit.core.episodes import CONTEXT, Episode, Interaction, Message, Row, StopReason
from kit.core.protocols import Request, Sample, Sampler, SamplingParams
from kit.recipe import GRPO
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tags import thinking_in, without_thinking
from kit.rendering.tool_format import Schema, ToolFormat
from kit.serving.chat_api import ApiError, ChatRequest, Reply
from kit.support.errors import UsageError, one_line
from kit.support.text import shorten

MOST_CALLS = 64
"""In an episode, where `grpo.max_turns` is not set."""
_EMPTY_REPLIES = 16
_LONGEST_TOKEN = 200  # characters, so that a huge request is refused before it is tokenised
_MARK = "§mark§"


@dataclass
class _Segment:
    tools: list[Schema]
    history: list[Message]
    """The messages as the agent knows them."""
    episode: Episode


class Conversation:
    def __init__(self, row: Row, chat: ChatFormat, tool_format: ToolFormat, grpo: GRPO) -> None:
        self._row, self._chat, self._format, self._grpo = row, chat, tool_format, grpo
        self._segments: list[_Segment] = []
        self._transcript: list[Message] = []
        self._turns = self._calls = self._empty_replies = 0
        self._errors: list[str] = []
        self.limit: StopReason | None = None
        """The limit that it has reached, if any."""
        self.problem: str | None = None
        """Why it could not begin."""

    def episode(self) -> Episode:
        whole = Episode.joined([segment.episode for segment in self._segments])
        interaction = Interaction(calls=self._calls, errors=self._errors, is_agent=True)
        return replace(whole, messages=self._transcript, interaction=interaction)

    async def answer(self, asked: ChatRequest, sampler: Sampler, params: SamplingParams, seed: int) -> Reply:
        turns, tools = asked.turns(), [tool.as_schema() for tool in asked.tools]
        if self._turns == (self._grpo.max_turns or MOST_CALLS):
            self.limit = self.limit or "max_turns"
        if self.limit:
            return self._past_the_limit()
        segment = next((each for each in reversed(self._segments) if _continues(each, turns, tools)), None)
        added = turns[len(segment.history) :] if segment else turns
        if len(json.dumps([added, [] if segment else tools])) > self._grpo.context * _LONGEST_TOKEN:
            return self._out_of_room(f"over {self._grpo.context:,}")

        try:
            so_far, opening = self._extended(segment, _with_format(added, asked), tools)
            forced = self._forced(asked, tools)
        except (UsageError, TemplateError) as error:
            raise ApiError(str(error), "invalid_value", "messages") from None
        so_far = so_far.with_environment_turn(forced)
        others = sum(len(each.episode.completion_ids) for each in self._segments if each is not segment)
        room = min(
            params.max_new_tokens - others - len(so_far.completion_ids), self._grpo.context - len(so_far.token_ids)
        )
        if room <= 0 or (not self._segments and len(so_far.prompt_ids) > self._grpo.max_prompt_tokens):
            return self._out_of_room(f"{len(so_far.prompt_ids):,}")

        most = min(room, asked.max_completion_tokens or asked.max_tokens or room)
        own = replace(params, max_new_tokens=most, stop=(*params.stop, *asked.stop))
        sample = await sampler.generate(Request(so_far.token_ids, own, seed + self._turns))
        if not sample.is_finished and most == room:
            self.limit = "truncated"

        message, reply = self._read(forced, sample, opening, asked, tools)
        if segment is None:
            self._segments.append(segment := _Segment(tools, [], so_far))
            added = [] if not self._turns and turns == self._row["prompt"] else [_as_context(turns)]
        segment.history = [*turns, reply.turn]
        segment.episode = so_far.with_model_turn(sample.ids, sample.log_probs, message)
        self._transcript += [*added, message]
        self._turns += 1
        if sample.is_finished:
            _require_what_was_asked(asked, reply.turn)
        return reply._replace(prompt_tokens=len(so_far.token_ids), completion_tokens=len(sample.ids))

    def _extended(self, segment: _Segment | None, added: list[Message], tools: list[Schema]) -> tuple[Episode, str]:
        """The tokens up to the model's turn, and the text that those open it with."""
        chat = self._chat
        if segment:
            ids = self._format.between(segment.episode.completion_ids[-1], added, tools)
            is_opened = chat.decode_continuation(ids).endswith(chat.opening)
            return segment.episode.with_environment_turn(ids), chat.opening if is_opened else ""
        turns = [turn | {"content": chat.as_text(turn["content"])} for turn in added]
        has_calls = tools or any("tool_calls" in turn for turn in turns)
        ids = (self._format.chat if has_calls else chat).encode(turns, tools or None)
        return Episode(ids), chat.opening_of(turns)

    def _forced(self, asked: ChatRequest, tools: list[Schema]) -> list[int]:
        """The tokens that open a call or a JSON object for the model, where one is asked for. They are not trained."""
        if asked.must_call:
            call = {"type": "function", "function": {"name": (asked.named_tool or "") + _MARK, "arguments": {}}}
            turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        elif (asked.response_format.rules or {}).get("type") == "object" and (asked.tool_choice == "none" or not tools):
            turn = {"role": "assistant", "content": "{" + _MARK}
        else:
            return []
        written = self._chat.decode_continuation(self._format.write(turn, tools))
        return self._chat.ids_after_a_turn(written.partition(_MARK)[0])

    def _read(
        self, forced: list[int], sample: Sample, opening: str, asked: ChatRequest, tools: list[Schema]
    ) -> tuple[Message, Reply]:
        """The model's turn as rewards see it, and as the agent does: without its thinking or a stop string."""
        may_call = sample.is_finished and asked.tool_choice != "none"
        message, problem = self._format.read(forced + sample.ids, opening, tools if may_call else None)
        text, calls = message["content"], message.get("tool_calls", [])[: None if asked.parallel_tool_calls else 1]
        self._calls += len(calls) + bool(problem)
        self._errors += [f"Its tool call could not be read: {problem}"] * bool(problem)
        text = text[: min((at for stop in asked.stop if (at := text.find(stop)) >= 0), default=None)]
        thought = message.get("reasoning_content") or message.get("thinking") or ""
        if "<reasoning>" not in text and (visible := without_thinking(text)) != text:  # that tag is the agent's own
            text, thought = visible.strip(), thinking_in(text)
        turn = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
        return message, Reply(turn, sample.is_finished, reasoning=thought)

    def _out_of_room(self, tokens: str) -> Reply:
        if not self._segments:
            self.problem = f"its first request is {tokens} tokens: raise grpo.max_prompt_tokens"
            raise ApiError(
                f"This is {tokens} tokens. Raise grpo.max_prompt_tokens.", "context_length_exceeded", "messages"
            )
        self.limit = "truncated"
        return self._past_the_limit()

    def _past_the_limit(self) -> Reply:
        """An empty reply ends most agents' loops, and they can then give their score. One that goes on is refused."""
        self._empty_replies += 1
        if self._empty_replies <= _EMPTY_REPLIES:
            return Reply({"role": "assistant", "content": ""}, is_finished=False)
        field = "grpo.max_turns" if self.limit == "max_turns" else "grpo.max_new_tokens"
        raise ApiError(f"This episode has reached {field}.", "context_length_exceeded", "messages")


def _continues(segment: _Segment, turns: list[Message], tools: list[Schema]) -> bool:
    """Whether a request is the segment's messages, and then only what answers them. Clients may trim a reply."""
    known, added = turns[: len(segment.history)], turns[len(segment.history) :]
    roles = [turn["role"] for turn in added]
    if not (added and tools == segment.tools and set(roles) <= {"user", "tool"}):
        return False
    if "tool" in roles and not (roles[0] == "tool" and "tool_calls" in segment.history[-1]):
        return False
    return all(_trimmed(ours) == _trimmed(theirs) for ours, theirs in zip(segment.history, known, strict=True))


def _trimmed(turn: Message) -> Message:
    return turn | {"content": turn["content"].strip()}


def _with_format(turns: list[Message], asked: ChatRequest) -> list[Message]:
    """The turns with the reply's schema after the user's last, since nothing else would show it to the model."""
    if not (schema := asked.response_format.json_schema) or turns[-1]["role"] != "user":
        return turns
    rules = json.dumps(schema.rules, ensure_ascii=False)
    return [*turns[:-1], turns[-1] | {"content": f"{turns[-1]['content']}\n\nReply with JSON of this schema:\n{rules}"}]


def _require_what_was_asked(asked: ChatRequest, turn: Message) -> None:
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


def _as_context(turns: list[Message]) -> Message:
    def shown(turn: Message) -> str:
        calls: list[Any] = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
        return f"{turn['role']}: " + "\n".join(filter(None, [turn["content"], *calls]))

    return {"role": CONTEXT, "content": "\n\n".join(map(shown, turns))}
