"""The connection to an MCP server, over stdio or streamable HTTP. It opens on first use."""

import asyncio
import atexit
import contextlib
import itertools
import json
import logging
import os
import re
import shlex
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx2
import pydantic_core
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from kit.execution.event_loop import portal
from kit.support.errors import ToolError, UsageError, one_line
from kit.support.text import REDACTED, is_key, redact, secret_values, shorten

T = TypeVar("T")
_MOST_PAGES = 1000
_LOG_BYTES = 600
_CLOSING_SECONDS = 10
_SHORTEST_KEY = 8
_NAMES_A_KEY = re.compile(r"(?:\b|_|api)(?:key|token|secret|auth|cookie)$", re.IGNORECASE)
_HTTP_ERROR = "Server returned an error response"  # the SDK's words for a status such as 401, 429 or 502
logging.getLogger("mcp").addHandler(logging.NullHandler())  # or each stray line on stdout prints a traceback


class ServerLost(UsageError):
    """An MCP server cannot be reached. As a UsageError it ends the run, and is not shown to the model."""

    exit_code = 1


class Address(NamedTuple):
    target: str | list[str]
    """A URL, or a command."""
    env: dict[str, str]
    headers: dict[str, str]
    cwd: str
    timeout: float

    @property
    def name(self) -> str:
        if isinstance(self.target, str):  # its path may hold a key
            return f"at {urlsplit(self.target).netloc.rpartition('@')[2]}"
        return f"`{shorten(redact(shlex.join(self.target)), 200)}`"

    def secrets(self) -> Iterator[str]:
        named = [*self.env.items(), *self.headers.items()]
        words = re.split("[/?&]", self.target) if isinstance(self.target, str) else self.target
        named += itertools.pairwise(part for word in words for part in re.split("=|: ", word, maxsplit=1))
        for name, value in named:
            key = (value.split() or [""])[-1]  # as in "Bearer ..."
            if len(key) >= _SHORTEST_KEY and (_NAMES_A_KEY.search(name) or is_key(name, value)):
                yield key


class McpServer:
    def __init__(self, address: Address) -> None:
        self._address, self._lock, self._secrets = address, threading.Lock(), set(address.secrets())
        self._open: _Connection | None = None
        secret_values.update(self._secrets)

    def __reduce__(self) -> tuple[Any, ...]:
        return McpServer, (self._address,)

    def __repr__(self) -> str:
        return f"the MCP server {self._address.name}"

    def schemas(self) -> list[dict[str, Any]]:
        """List the server's tools, on a connection that is closed again."""
        with contextlib.closing(_Connection(self._address)) as connection:
            return portal("mcp").call(connection.ask, _listed, self._address.timeout)

    async def ready(self, has_hung: bool) -> None:
        """Wait for the server to start; after a call that hung, see that it still answers."""
        await self._ask(_probe if has_hung else lambda _: anyio.sleep(0), self._address.timeout)

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            pydantic_core.to_json(arguments)  # the SDK's writer would fail on them, and end the connection
        except ValueError:
            raise ToolError("the arguments cannot be sent as JSON.") from None

        async def called(client: Client) -> tuple[str, bool]:
            try:
                result = await client.call_tool(name, arguments)
            except MCPError as error:
                if isinstance(error, ConnectionClosedError | SessionNotFoundError) or _HTTP_ERROR in error.message:
                    raise
                await _probe(client)  # a refusal is the call's own only if the server answers other requests
                return error.message, True
            return _text_of(result), bool(result.is_error)

        text, is_error = await self._ask(called, None)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, REDACTED)
        if is_error:
            raise ToolError(text)
        return text

    async def _ask(self, request: Callable[[Client], Awaitable[T]], seconds: float | None) -> T:
        with self._lock:
            if not self._open or self._open.is_reported:  # so that a notebook can resume
                self._open = _Connection(self._address)
                weakref.finalize(self, self._open.stop).atexit = False
            connection = self._open
        return await asyncio.wrap_future(portal("mcp").start_task_soon(connection.ask, request, seconds))


class _Connection:
    def __init__(self, address: Address) -> None:
        self.is_reported = False
        """Whether its loss has been raised."""
        self._address, self._log_end = address, ""
        self._client: Client | None = None
        self._error: BaseException | None = None
        self._settled, self._ended = asyncio.Event(), asyncio.Event()
        self._closed = threading.Event()
        self._holding: Future[None] = portal("mcp").start_task_soon(self._hold)
        atexit.register(self.close)

    def stop(self) -> None:
        self._holding.cancel()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.stop()
        self._closed.wait(_CLOSING_SECONDS)

    async def ask(self, request: Callable[[Client], Awaitable[T]], seconds: float | None) -> T:
        try:
            with anyio.fail_after(seconds):
                await self._settled.wait()
                if not self._client or self._ended.is_set():
                    raise ConnectionError("the connection is closed")
                return await request(self._client)
        except Exception as error:
            self.stop()
            await self._ended.wait()
            self.is_reported = True
            raise ServerLost(self._explained(self._error or error)) from None

    async def _hold(self) -> None:
        """Keep the client open. The SDK needs one task to enter and leave it."""
        target, env, headers, cwd, timeout = self._address
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    if isinstance(target, str):
                        http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(None, connect=timeout))
                        transport = streamable_http_client(target, http_client=await stack.enter_async_context(http))
                    else:
                        command = StdioServerParameters(command=target[0], args=target[1:], env=env, cwd=cwd)
                        transport = stdio_client(command, errlog=log)
                    client = Client(transport, cache=None, validate_tool_results=False)
                    self._client = await stack.enter_async_context(client)
                    self._settled.set()
                    await anyio.sleep_forever()
            except Exception as error:
                self._error = error
            finally:
                start = max(os.fstat(log.fileno()).st_size - _LOG_BYTES, 0)
                self._log_end = os.pread(log.fileno(), _LOG_BYTES, start).decode(errors="replace").strip()
                for event in (self._settled, self._ended, self._closed):
                    event.set()

    def _explained(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        address = self._address
        cause = f"no answer within its timeout of {address.timeout:g} s" if type(error) is TimeoutError else None
        if self._client:
            state, fix = "stopped answering", "Fix or restart it, then run the command again with --resume."
        elif isinstance(address.target, str):
            state, fix = "cannot be reached", "See that it runs and speaks streamable HTTP, and check url and headers."
        else:
            state, fix = "did not start", "Try the command in a shell, and give the variables that it needs as env=."
        log = f"\nThe end of its log:\n{redact(self._log_end)}" if self._log_end else ""
        return f"The MCP server {address.name} {state} ({cause or one_line(error)}). {fix}{log}"


async def _probe(client: Client) -> None:
    await client.list_tools()  # the newer protocol has no ping


async def _listed(client: Client) -> list[dict[str, Any]]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in page.tools]
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has over {_MOST_PAGES} pages")


def _text_of(result: Any) -> str:
    """A result as text. What is not text is named, since its base64 would fill the context."""

    def shown(block: Any) -> str:
        inner = getattr(block, "resource", block)
        if isinstance(text := getattr(inner, "text", None), str):
            return text
        facts = filter(None, [getattr(inner, "uri", None), getattr(inner, "mime_type", None)])
        return f"[{block.type}, not shown: {', '.join(map(str, facts))}]"

    parts = list(map(shown, result.content))
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts) or "(no output)"
