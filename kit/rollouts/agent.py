"""The agent rollout: the user's own function plays the episode, and calls the model through an endpoint."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import anyio

from kit.core.episodes import Episode, Row
from kit.core.protocols import Sampler, SamplingParams
from kit.execution.calls import Called
from kit.execution.event_loop import abandon_if_blocked, portal
from kit.execution.scheduler import Count
from kit.execution.threads import Strand, finished, in_background
from kit.recipe import Recipe
from kit.recipe.environment import AGENT
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.rewards.base import question_of
from kit.rollouts.conversation import Conversation
from kit.rollouts.instance import arguments_for
from kit.serving.chat_api import MODEL, ApiError, ChatRequest, Reply
from kit.serving.endpoint import Access, Endpoint
from kit.support.errors import UsageError, one_line
from kit.support.outage import is_outage
from kit.support.text import REDACTED, shorten

_SEATS = 256  # agents at once, each with a thread or a process and two sockets
_LINGER_SECONDS = 0.5
_Asked = tuple[ChatRequest, asyncio.Future[Reply | ApiError]]
_Events = asyncio.Queue[_Asked | Called | UsageError]


def agent_arguments(agent: Callable[..., Any], row: Row, base_url: str, api_key: str) -> Row:
    """What the agent takes, of the endpoint and its row's columns. `prompt` is text, as it is for a reward."""
    given = row | {"prompt": question_of(row["prompt"]), "messages": row["prompt"], "model": MODEL}
    return arguments_for(agent, given | {"base_url": base_url, "api_key": api_key})


@functools.cache
def _endpoint(_: asyncio.AbstractEventLoop) -> Endpoint:
    return Endpoint()


class AgentRollout:
    def __init__(self, recipe: Recipe, chat: ChatFormat) -> None:
        assert recipe.agent
        self._agent, self._grpo, self._chat, self._format = recipe.agent, recipe.grpo, chat, ToolFormat(chat)
        self._seats = asyncio.Semaphore(recipe.grpo.max_environments or _SEATS)
        self._starting, self._asked_at = Count(), 0.0

    async def __call__(self, row: Row, sampler: Sampler, params: SamplingParams, seed: int) -> Episode:
        conversation = Conversation(row, self._chat, self._format, self._grpo)
        seconds, called = self._grpo.agent_timeout, None
        async with self._seats, self._running(row) as (events, access):
            with self._starting.entered():
                called, seconds = await _next(events, seconds)
            await self._others_starting()
            while not isinstance(called, Called):
                asked, reply = called
                try:
                    reply.set_result(await conversation.answer(asked, sampler, params, seed))
                except ApiError as error:
                    reply.set_result(error)
                called, seconds = await _next(events, seconds)
        if called.has_hung:
            await finished(in_background(abandon_if_blocked))
        return self._ended(conversation, called, access)

    async def close(self) -> None:
        pass

    @contextlib.asynccontextmanager
    async def _running(self, row: Row) -> AsyncIterator[tuple[_Events, Access]]:
        """Run the agent. Its requests, and at last its result, come as events, to be answered one at a time."""
        events: _Events = asyncio.Queue()
        replies: list[asyncio.Future[Reply | ApiError]] = []
        gone = ApiError("This episode has ended.", "invalid_api_key", status=401)

        async def answer(asked: ChatRequest) -> Reply:
            if playing.done():
                raise gone
            replies.append(reply := asyncio.get_running_loop().create_future())
            events.put_nowait((asked, reply))
            if isinstance(result := await asyncio.shield(reply), ApiError):
                raise result
            return result

        async def play(arguments: Row) -> None:
            try:
                events.put_nowait(await _play(self._agent, arguments))
            except UsageError as error:
                events.put_nowait(error)

        with _endpoint(asyncio.get_running_loop()).letting_in(answer) as access:
            playing = asyncio.create_task(play(agent_arguments(self._agent, row, *access)))
            try:
                yield events, access
            finally:
                playing.cancel()
                for reply in replies:
                    if not reply.done():
                        reply.set_result(gone)

    async def _others_starting(self) -> None:
        """Hold a first request while the round's other agents come up, so that their first turns are one batch."""
        self._asked_at = anyio.current_time()
        while (deadline := self._asked_at + _LINGER_SECONDS) > anyio.current_time():
            with anyio.CancelScope(deadline=deadline):
                return await self._starting.none()
        return None

    def _ended(self, conversation: Conversation, called: Called, access: Access) -> Episode:
        episode = replace(conversation.episode(), instance=SimpleNamespace(environment=None, kind=AGENT))
        if conversation.problem and not episode.length:
            return episode.failed(conversation.problem)
        if called.has_hung:
            fix = "raise grpo.agent_timeout"
            if inspect.iscoroutinefunction(self._agent):
                fix += "; or, if it blocks, as on a sync client, make it a plain def, which gets a thread"
            return episode.failed(f"the agent took over {self._grpo.agent_timeout:g} s: {fix}")
        if error := called.error:
            gave_up = type(error).__name__ == "APITimeoutError"  # its client, on a sampler that was busy
            described = one_line(error).replace(access.api_key, REDACTED).replace(access.base_url, "<base_url>")
            return episode.failed(f"the agent raised {shorten(described, 300)}", gave_up or is_outage(error))
        if not episode.length:
            return episode.failed(
                "the agent made no call to the model: give its client each episode's `base_url` and `api_key`"
            )
        return episode.noting(scores={AGENT: called.value}).ended(conversation.limit or "finished")


async def _next(events: _Events, seconds: float) -> tuple[_Asked | Called, float]:
    """The agent's next event, and the seconds that it has left. Its waits for the model do not count."""
    started, event = anyio.current_time(), None
    with anyio.move_on_after(seconds):
        event = await events.get()
    if isinstance(event, UsageError):
        raise event
    return event or Called(error=TimeoutError()), seconds - (anyio.current_time() - started)


async def _play(agent: Callable[..., Any], arguments: Row) -> Called:
    """Call the agent on a thread of its own. If it is async, it goes on in users' event loop."""
    with contextlib.closing(Strand()) as strand:
        call = strand.submit(functools.partial(agent, **arguments))
        try:
            called = Called.of(await finished(call))
        finally:
            if not call.done():
                strand.abandon()
    if not inspect.isawaitable(called.value):
        return called

    async def awaited() -> Called:
        try:
            return Called(await called.value)
        except (Exception, SystemExit) as error:  # the latter would end the loop
            return Called(error=error)

    # Not from this loop, which would wait for that one: an agent with a sync client holds it until it is answered.
    started = await finished(in_background(lambda: portal("users").start_task_soon(awaited)))
    task = await finished(started.result())
    return Called(error=asyncio.CancelledError()) if task.cancelled() else task.result()
