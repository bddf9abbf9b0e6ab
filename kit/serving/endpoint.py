"""The HTTP endpoint. In training each agent has a path and a key of its own; a finished run is served at the root."""

import asyncio
import contextlib
import os
import secrets
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kit.serving.chat_api import MODEL, ApiError, ChatRequest, Reply, completion_of, events_of
from kit.support.errors import UsageError

Answer = Callable[[Any], Awaitable[Reply]]
"""It is given the endpoint's kind of request."""
MOST_BYTES = 4 * 2**20
LOOPBACK = "127.0.0.1"
_BACKLOG = 2048


class Access(NamedTuple):
    base_url: str
    api_key: str


def listen(host: str, port: int, fix: str = "") -> socket.socket:
    """A listening socket. Clients that connect before it is served wait."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise UsageError(f"Cannot listen on port {port} of {host}: {reason}. {fix}".strip()) from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def new_key() -> str:
    return f"sk-{secrets.token_urlsafe(24)}"


class Endpoint:
    """It is served on the running event loop, until it is closed or the process ends."""

    def __init__(self, listening: socket.socket | None = None, kind: type[ChatRequest] = ChatRequest) -> None:
        self._clients: dict[str, tuple[str, Answer]] = {}
        self._kind = kind
        prefix = "" if listening else "/{client}"
        routes = [
            Route(f"{prefix}/v1/chat/completions", self._complete, methods=["POST"]),
            Route(f"{prefix}/v1/models", self._models),
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException), _refusal))
        # A client's connection must outlast its tools, or it may be closed just as the next request is sent.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=600
        )
        if listening is None:
            listening = listen(LOOPBACK, 0)
            _bypass_proxies()
        self._url, self._server = url_of(listening), uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listening]))

    @contextlib.contextmanager
    def letting_in(self, answer: Answer) -> Iterator[Access]:
        name, key = secrets.token_hex(8), new_key()
        self._clients[name] = key, answer
        try:
            yield Access(f"{self._url}/{name}/v1", key)
        finally:
            del self._clients[name]

    def serve_at_root(self, answer: Answer, key: str) -> None:
        self._clients[""] = key, answer

    async def close(self) -> None:
        """Send the replies that are ready, and wait for no client."""
        self._server.should_exit = self._server.force_exit = True
        await asyncio.wait([self._serving], timeout=1)

    def _answer_for(self, request: Request) -> Answer:
        name = request.path_params.get("client", "")
        key, answer = self._clients.get(name, ("", None))
        given = request.headers.get("authorization", "").partition(" ")[2]
        if not (answer and secrets.compare_digest(given.encode(), key.encode())):
            message = "That is not this base_url's key, or its episode has ended. Use the api_key that came with it."
            if not name:
                message = "That is not this server's key. Use its KIT_API_KEY, or the key that it printed."
            raise ApiError(message, "invalid_api_key", status=401)
        return answer

    async def _complete(self, request: Request) -> Response:
        answer, body = self._answer_for(request), bytearray()
        with contextlib.suppress(ClientDisconnect):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise ApiError(f"A request may have up to {MOST_BYTES:,} bytes.", "request_too_large", status=413)
        asked = self._kind.parse(bytes(body))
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
        message = "Only POST /v1/chat/completions and GET /v1/models are served. Use chat completions."
        error = ApiError(message, "unknown_url", status=getattr(error, "status_code", 404))
    return JSONResponse(error.body, error.status)


def _bypass_proxies() -> None:
    """Clients send even loopback requests, and so their keys, through a proxy that the environment names."""
    if urllib.request.getproxies().keys() - {"no"} and not urllib.request.proxy_bypass(LOOPBACK):
        hosts = ",".join(filter(None, [urllib.request.getproxies().get("no"), LOOPBACK]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = hosts
