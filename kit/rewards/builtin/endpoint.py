"""Asking a judge at an OpenAI-compatible endpoint."""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import anyio
from anyio.lowlevel import RunVar

from kit.core.episodes import Message
from kit.execution.event_loop import resolve
from kit.rendering.tags import without_thinking
from kit.rewards.base import Failure
from kit.rewards.builtin.grades import NO_GRADE
from kit.support.errors import UsageError, one_line
from kit.support.text import redact, secret_variables, shorten

_LONGEST_PAUSE = 30  # seconds
_FINISHED = ("stop", "stop_sequence", "eos", "eos_token", "end_turn")
_BAD_REQUEST = (400, 413, 422)
# Some servers give these a status of 403 or 500.
_ABOUT_THE_TEXT = re.compile(r"context.(?:length|window|size)|content.(?:filter|policy)|moderation", re.IGNORECASE)


class _Error(Exception):
    """One try failed. `status` is None where the server gave none."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after
        self.is_outage = status == 429 or not (status in _BAD_REQUEST or _ABOUT_THE_TEXT.search(message))
        is_transient = status is None or status in (408, 409, 429) or status >= 500
        self.may_pass = is_transient and self.is_outage and "insufficient_quota" not in message


@dataclass
class Endpoint:
    model: str
    url: str
    key_variable: str
    concurrency: int
    timeout: float
    retries: int
    params: dict[str, Any]
    """The user's own, for every request."""

    def __post_init__(self) -> None:
        address = urlsplit(self.url)
        if address.scheme not in ("http", "https") or "@" in address.netloc or address.query:
            raise UsageError("A judge's url looks like https://host/v1, with the key in the environment, not in it.")
        if not self.key_variable.isidentifier():
            raise UsageError("key_variable is the name of an environment variable, not the key itself.")
        secret_variables.add(self.key_variable)
        self._refused: set[str] = set()
        self._on_this_loop: RunVar[tuple[Any, anyio.CapacityLimiter]] = RunVar("judge")  # a blocked loop is replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the client: a sweep's trial opens its own."""
        return Endpoint, astuple(self)

    def ask_all(self, requests: Sequence[tuple[list[Message], dict[str, Any]]]) -> list[str | Failure]:
        """The answer to each chat, without its thinking. It fits the chat's JSON schema if the server can do that."""
        from openai import AsyncOpenAI  # here, as the import would block the event loop

        key = os.environ.get(self.key_variable) or "none"
        connect = functools.partial(AsyncOpenAI, base_url=self.url, api_key=key, timeout=None, max_retries=0)
        return list(resolve([self._ask(connect, *request) for request in requests], None))

    async def _ask(self, connect: Any, messages: list[Message], schema: dict[str, Any]) -> str | Failure:
        if not self._on_this_loop.get(None):
            self._on_this_loop.set((connect().chat.completions, anyio.CapacityLimiter(self.concurrency)))
        client, slots = self._on_this_loop.get()
        structured = {"type": "json_schema", "json_schema": {"name": "grade", "strict": True, "schema": schema}}
        body = {"model": self.model, "messages": messages, "temperature": 0, "response_format": structured}
        try:
            async with slots:  # kept through a pause, so that a rate limit slows every request
                return await self._retrying(client, body | self.params)
        except _Error as error:
            hint = f" Set {self.key_variable}." if error.is_outage and error.status in (401, 403) else ""
            return Failure(f"{self.url}: {shorten(redact(str(error)), 300)}{hint}", error.is_outage)

    async def _retrying(self, client: Any, body: dict[str, Any]) -> str | Failure:
        """Send a request, with retries. The client's own end after seconds, and miss an error inside a 200. Rate limits
        last a minute, so a 429 spends only the time that pauses may take, and not a retry."""
        refused, retries, patience = set(self._refused), self.retries, float(_LONGEST_PAUSE * self.retries)
        pauses = (min(2**n / 2, _LONGEST_PAUSE) for n in itertools.count())
        while True:
            try:
                answer = await self._try(client, _without(refused, body))
            except _Error as error:
                if param := _refused_param(error, body.keys() - refused):
                    refused.add(param)
                    continue
                pause = max(error.retry_after, min(next(pauses), patience))
                retries -= error.status != 429
                if not (error.may_pass and retries >= 0 and 0 < pause <= patience):
                    raise
                patience -= pause
                await anyio.sleep(pause)
            else:
                self._refused |= refused  # only now is it known that they were the cause
                return answer

    async def _try(self, client: Any, body: dict[str, Any]) -> str | Failure:
        import openai

        try:
            with anyio.fail_after(self.timeout):  # the client's is for each read, which a trickle never meets
                response = await client.with_raw_response.create(**body)
            return _answer_in(response.http_response.json())
        except TimeoutError:
            raise _Error(f"no whole answer within {self.timeout:g} s. Raise the judge's timeout.") from None
        except openai.APIStatusError as error:
            raise _Error(str(error), error.status_code, _retry_after(error.response.headers)) from None
        except openai.APIError as error:
            raise _Error(one_line(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _Error(f"the answer is no chat completion ({one_line(error)})") from None


def _answer_in(completion: Any) -> str | Failure:
    if error := completion.get("error") or completion["choices"][0].get("error"):  # as routers send, inside a 200
        code = str(error.get("code") if isinstance(error, dict) else "")
        raise _Error(str(error), int(code) if code.isdecimal() else 429 if "rate_limit" in code else None)
    choice = completion["choices"][0]
    ending = (choice.get("finish_reason") or "stop").lower()
    if ending in ("error", "abort"):
        raise _Error(f"the server broke off its answer ({ending})")
    if ending not in _FINISHED:
        hint = " Raise its max_tokens, or lower its reasoning_effort." if ending == "length" else ""
        return Failure(f"{NO_GRADE}: its answer was cut off ({shorten(ending, 40)}).{hint}")
    content = choice["message"].get("content") or ""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    return without_thinking(content)


def _refused_param(error: _Error, sent: set[str]) -> str | None:
    """The parameter to try without. A server that has no structured output may not say that this is what it lacks."""
    message, is_bad = str(error).lower(), error.status in _BAD_REQUEST
    signs = {
        "temperature": is_bad and "temperature" in message,
        "max_tokens": is_bad and "max_completion_tokens" in message,
        "response_format": is_bad or bool(re.search("response.format|schema|structured", message)),
    }
    return next((param for param, is_refused in signs.items() if is_refused and param in sent), None)


def _without(refused: set[str], body: dict[str, Any]) -> dict[str, Any]:
    """A request without its refused parameters. The token limit is renamed as reasoning models take it, not dropped."""
    renamed = {"max_completion_tokens": body["max_tokens"]} if "max_tokens" in refused else {}
    return {name: value for name, value in body.items() if name not in refused} | renamed


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that Retry-After asks for, as a number or as a date."""
    value = headers.get("retry-after", "")
    if re.fullmatch(r"\d+(?:\.\d+)?", value):
        return float(value)
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
