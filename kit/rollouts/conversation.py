"""An agent's calls to the model as one episode, with every token as it was sampled.

A request that adds to a segment's messages is appended to its tokens. Any other request forks: it starts a new
segment from its own rendering. Nothing that was sampled is ever tokenised again for its own segment.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from kit.core.episodes import CONTEXT, Episode, Interaction, Message, Row, StopReason
from kit.core.protocols import Request, Sampler, SamplingParams
from kit.recipe import GRPO
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import Schema, ToolFormat
from kit.rollouts.chat_turns import LONGEST_TOKEN, ChatTurns, follows, require_what_was_asked, with_format
from kit.serving.chat_api import ApiError, ChatRequest, Reply
from kit.support.errors import UsageError

MOST_CALLS = 64
"""In an episode, where `grpo.max_turns` is not set."""
_EMPTY_REPLIES = 16


@dataclass
class _Segment:
    tools: list[Schema]
    history: list[Message]
    """The messages as the agent knows them."""
    episode: Episode


class Conversation:
    def __init__(self, row: Row, chat: ChatFormat, tool_format: ToolFormat, grpo: GRPO) -> None:
        self._row, self._tokens, self._grpo = row, ChatTurns(chat, tool_format), grpo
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
        if len(json.dumps([added, [] if segment else tools])) > self._grpo.context * LONGEST_TOKEN:
            return self._out_of_room(f"over {self._grpo.context:,}")

        try:
            shown = with_format(added, asked)
            so_far, opening = (
                self._tokens.appended(segment.episode, shown, tools) if segment else self._tokens.begun(shown, tools)
            )
            forced = self._tokens.forced(asked, tools)
        except (UsageError, TemplateError) as error:
            raise ApiError(str(error), "invalid_value", "messages") from None
        so_far = so_far.with_environment_turn(forced)
        others = sum(len(each.episode.completion_ids) for each in self._segments if each is not segment)
        room = min(
            params.max_new_tokens - others - len(so_far.completion_ids), self._grpo.context - len(so_far.token_ids)
        )
        if room <= 0 or (not self._segments and len(so_far.prompt_ids) > self._grpo.max_prompt_tokens):
            return self._out_of_room(f"{len(so_far.prompt_ids):,}")

        most = min(room, asked.most_tokens or room)
        own = replace(params, max_new_tokens=most, stop=(*params.stop, *asked.stop))
        sample = await sampler.generate(Request(so_far.token_ids, own, seed + self._turns))
        if not sample.is_finished and most == room:
            self.limit = "truncated"

        message, reply, problem = self._tokens.read(forced, sample, opening, asked, tools)
        self._calls += len(reply.turn.get("tool_calls", [])) + bool(problem)
        self._errors += [f"Its tool call could not be read: {problem}"] * bool(problem)
        if segment is None:
            self._segments.append(segment := _Segment(tools, [], so_far))
            added = [] if not self._turns and turns == self._row["prompt"] else [as_context(turns)]
        segment.history = [*turns, reply.turn]
        segment.episode = so_far.with_model_turn(sample.ids, sample.log_probs, message)
        self._transcript += [*added, message]
        self._turns += 1
        if sample.is_finished:
            require_what_was_asked(asked, reply.turn)
        return reply._replace(prompt_tokens=len(so_far.token_ids), completion_tokens=len(sample.ids))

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
    if not (tools == segment.tools and follows(segment.history[-1], added)):
        return False
    return all(_trimmed(ours) == _trimmed(theirs) for ours, theirs in zip(segment.history, known, strict=True))


def _trimmed(turn: Message) -> Message:
    return turn | {"content": turn["content"].strip()}


def as_context(turns: list[Message]) -> Message:
    def shown(turn: Message) -> str:
        calls: list[Any] = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
        return f"{turn['role']}: " + "\n".join(filter(None, [turn["content"], *calls]))

    return {"role": CONTEXT, "content": "\n\n".join(map(shown, turns))}
