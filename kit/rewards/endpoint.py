"""Asking a model at an OpenAI-compatible endpoint."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from kit.core.episodes import Message
from kit.rewards.base import Failure
from kit.rewards.guard import in_background
from kit.rewards.tags import without_thinking
from kit.support.errors import UsageError, one_line
from kit.support.text import redact, secret_variables


class Endpoint:
    def __init__(self, model: str, url: str, key_variable: str, concurrency: int, timeout: float, retries: int) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or "@" in address.netloc or address.query:
            raise UsageError("A judge's url looks like https://host/v1, with the key in the environment, not in it.")
        if not key_variable.isidentifier():
            raise UsageError("key_variable is the name of an environment variable, not the key itself.")
        secret_variables.add(key_variable)
        self._model, self._url, self._key_variable = model, url, key_variable
        self._concurrency, self._timeout, self._retries = concurrency, timeout, retries
        self._decoding = {"temperature": 0}

    def __reduce__(self) -> tuple[Any, ...]:
        """A sweep's trial opens a client of its own."""
        return Endpoint, (self._model, self._url, self._key_variable, self._concurrency, self._timeout, self._retries)

    def ask_all(self, chats: Sequence[list[Message]]) -> list[str | Failure]:
        """Each reply, without its thinking."""
        with ThreadPoolExecutor(self._concurrency) as pool:
            return list(pool.map(functools.partial(self._ask, self._client), chats))

    @functools.cached_property
    def _client(self) -> Any:
        from openai import OpenAI  # it retries with back-off, and honours Retry-After

        key = os.environ.get(self._key_variable) or "none"
        return OpenAI(base_url=self._url, api_key=key, timeout=self._timeout, max_retries=self._retries)

    def _ask(self, client: Any, messages: list[Message]) -> str | Failure:
        # The client's own time-out is for each read, which a server that trickles never meets.
        patience = self._timeout * (self._retries + 1) + self._retries
        try:
            return in_background(lambda: self._reply(client, messages)).result(patience)
        except TimeoutError:
            return Failure(f"{self._url}: no whole answer within {patience:g} s. Raise the judge's timeout.")
        except Exception as error:
            hint = f" Set {self._key_variable}." if getattr(error, "status_code", None) in (401, 403) else ""
            return Failure(redact(f"{self._url}: {one_line(error)}{hint}"))

    def _reply(self, client: Any, messages: list[Message]) -> str:
        decoding = self._decoding
        try:
            response = client.chat.completions.create(model=self._model, messages=messages, **decoding)
        except Exception as error:  # reasoning models take no temperature
            is_refused = getattr(error, "status_code", None) in (400, 422) and "temperature" in str(error).lower()
            if not (decoding and is_refused):
                raise
            self._decoding = {}
            return self._reply(client, messages)
        return without_thinking(response.choices[0].message.content or "")
