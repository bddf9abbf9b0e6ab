"""Serving one model to many clients: their requests run side by side, up to a limit, until the server is stopped."""

import asyncio
import functools
import socket

import anyio

from kit.execution.scheduler import spawn
from kit.serving.chat_api import ApiError, Reply, ServedRequest
from kit.serving.endpoint import Answer, Endpoint
from kit.support.errors import one_line

MOST_REQUESTS = 256
"""At once. One whose client has left counts until its reply is sampled, so that the sampler's queue is bounded too."""
BURST_SECONDS = 0.03
"""How long a request waits for others. Without vLLM, those that miss its batch wait for the whole of it."""
_Result = asyncio.Future[Reply | ApiError]


async def serve_until_cancelled(listening: socket.socket, key: str, answer: Answer) -> None:
    """Run this in the scheduler's `run`. The endpoint's own tasks are outside it, and so cannot sample."""
    arrived: asyncio.Queue[tuple[ServedRequest, _Result]] = asyncio.Queue()
    unanswered: set[_Result] = set()

    async def queued(asked: ServedRequest) -> Reply:
        if len(unanswered) >= MOST_REQUESTS:
            message = f"The server is answering {MOST_REQUESTS} requests, which is its limit. Try again."
            raise ApiError(message, "rate_limit_exceeded", status=429)
        unanswered.add(result := _Result())
        result.add_done_callback(unanswered.remove)
        arrived.put_nowait((asked, result))
        if isinstance(reply := await asyncio.shield(result), ApiError):
            raise reply
        return reply

    async def settle(asked: ServedRequest, result: _Result) -> None:
        try:
            reply: Reply | ApiError = await answer(asked)
        except ApiError as error:
            reply = error
        except Exception as error:
            reply = ApiError(one_line(error), "internal_error", status=500)
        if not result.done():
            result.set_result(reply)

    endpoint = Endpoint(listening, ServedRequest)
    endpoint.serve_at_root(queued, key)
    try:
        while True:
            first = await arrived.get()
            await anyio.sleep(BURST_SECONDS)
            for each in [first, *(arrived.get_nowait() for _ in range(arrived.qsize()))]:
                spawn(functools.partial(settle, *each))
    finally:
        for result in unanswered:
            if not result.done():
                result.set_result(ApiError("The server is stopping.", "server_stopping", status=503))
        with anyio.CancelScope(shield=True):
            await endpoint.close()
