"""The HTTP endpoint on loopback. Each client has a path and a key of its own, for as long as it is let in."""

import asyncio
import contextlib
import os
import secrets
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kit.serving.chat_api import MODEL, ApiError, ChatRequest, Reply, completion_of, events_of

Answer = Callable[[ChatRequest], Awaitable[Reply]]
MOST_BYTES = 4 * 2**20
_HOST = "127.0.0.1"


class Access(NamedTuple):
    base_url: str
    api_key: str


class Endpoint:
    """It is served on the running event loop, until the process ends."""

    def __init__(self) -> None:
        self._clients: dict[str, tuple[str, Answer]] = {}
        routes = [
            Route("/{client}/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/{client}/v1/models", self._models),
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException), _refusal))
        # A client's connection must outlast its tools, or it may be closed just as the next request is sent.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=600
        )
        listening = socket.create_server((_HOST, 0), backlog=config.backlog)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listening.getsockname()[1]
        self._serving = asyncio.create_task(uvicorn.Server(config).serve([listening]))
        _bypass_proxies()

    @contextlib.contextmanager
    def letting_in(self, answer: Answer) -> Iterator[Access]:
        name, key = secrets.token_hex(8), f"sk-{secrets.token_urlsafe(24)}"
        self._clients[name] = key, answer
        try:
            yield Access(f"http://{_HOST}:{self._port}/{name}/v1", key)
        finally:
            del self._clients[name]

    def _answer_for(self, request: Request) -> Answer:
        key, answer = self._clients.get(request.path_params["client"], ("", None))
        given = request.headers.get("authorization", "").partition(" ")[2]
        if not (answer and secrets.compare_digest(given.encode(), key.encode())):
            message = "That is not this base_url's key, or its episode has ended. Use the api_key that came with it."
            raise ApiError(message, "invalid_api_key", status=401)
        return answer

    async def _complete(self, request: Request) -> Response:
        answer, body = self._answer_for(request), bytearray()
        with contextlib.suppress(ClientDisconnect):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise ApiError(f"A request may have up to {MOST_BYTES:,} bytes.", "request_too_large", status=413)
        asked = ChatRequest.parse(bytes(body))
        completion = completion_of(await answer(asked))
        if not asked.stream:
            return JSONResponse(completion)
        events = events_of(completion, bool(asked.stream_options.include_usage))
        return Response("".join(events), media_type="text/event-stream")

    async def _models(self, request: Request) -> Response:
        self._answer_for(request)
        return JSONResponse(
            {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": ""}]}
        )


async def _refusal(_: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        message = "Only POST /chat/completions and GET /models are served. Set the client to use chat completions."
        error = ApiError(message, "unknown_url", status=getattr(error, "status_code", 404))
    return JSONResponse(error.body, error.status)


def _bypass_proxies() -> None:
    """Clients send even loopback requests, and so their keys, through a proxy that the environment names."""
    if urllib.request.getproxies().keys() - {"no"} and not urllib.request.proxy_bypass(_HOST):
        hosts = ",".join(filter(None, [urllib.request.getproxies().get("no"), _HOST]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = hosts
