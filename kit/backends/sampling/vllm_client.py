"""HTTP to a vLLM server: its key, many requests at once, and how long a failure is borne."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx

from kit.backends.sampling.server_key import KEY, given_key, made_key
from kit.execution.scheduler import run
from kit.support.errors import KitError, UsageError, one_line
from kit.support.text import REDACTED, printable, shorten

T = TypeVar("T")

_LEAST_TRIES = 3
_LONGEST_PAUSE = 5.0
_BRIEF_SECONDS = 10.0
_SECONDS_PER_TOKEN = 0.1  # an answer comes whole, so a long completion is silent for long
_MOST_REQUESTS = 256  # at once
# vLLM reports an adapter that it can never take as an internal error, just as it does a dead engine.
_UNFIT_ADAPTER = ("max_lora_rank", "expected target modules")


class Unavailable(Exception):
    """A failure that may pass."""


class Missing(Unavailable):
    """The server has no such route, model or adapter. It forgets its adapters when it restarts."""


class ServedModel(NamedTuple):
    name: str
    context: int


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def address_of(host: str) -> str:
    """Where `kit serve` listens for a URL's host. `localhost` may also mean ::1, whose port another user can hold."""
    return "127.0.0.1" if host.lower() in ("localhost", "0.0.0.0") else host


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout, self._key = url, timeout, given_key()
        self._brief = min(timeout, _BRIEF_SECONDS)
        host = urlsplit(url).hostname or ""
        self._may_proxy = not (is_loopback(host) or host in ("0.0.0.0", "::"))
        self._tls = httpx.create_ssl_context()  # slow to make
        self._slots, self._open = asyncio.Semaphore(_MOST_REQUESTS), dict[anyio.CancelScope, float]()
        self.progress = 0
        """Whoever gets what they wanted from the server counts it here."""

    def first_contact(self) -> ServedModel:
        """A wrong URL should not take as long to show as a restart may take."""
        try:
            return run(self._patiently, self._brief, self.base_model)
        except Unavailable as error:
            raise KitError(
                f"No vLLM server answers at {self.url} ({error}). Start one with `kit serve RECIPE`, and wait until "
                "it says that its startup is complete."
            ) from None

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._patiently(self._timeout, attempt)
        except Unavailable as error:
            raise KitError(
                f"The vLLM server at {self.url} kept failing for {self._timeout:g} s or more ({error}). "
                "Start it again with `kit serve RECIPE`; if it is only slow, raise model.sampler_timeout."
            ) from None

    async def base_model(self) -> ServedModel:
        listing = await self._send("models", None, self._brief)
        try:
            base = listing.json()["data"][0]
            return ServedModel(str(base["id"]), int(base["max_model_len"]))
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"What answers at {self.url} is not a vLLM server. Check model.sampler.") from None

    async def load(self, name: str, folder: str) -> None:
        try:
            await self._send("load_lora_adapter", {"lora_name": name, "lora_path": folder}, self._timeout)
        except Missing as error:
            raise UsageError(
                f"The server at {self.url} cannot load the adapter ({error}). Start it with `kit serve RECIPE`. On "
                "another machine, set model.sampler_folder to a folder that both have at the same path."
            ) from None
        except UsageError as error:
            if "already been loaded" not in str(error):  # by a try whose answer was lost
                raise

    async def unload(self, name: str) -> None:
        """Once, and briefly: a server that has gone holds nothing."""
        with contextlib.suppress(Unavailable, KitError):
            await self._send("unload_lora_adapter", {"lora_name": name}, self._brief)

    async def complete(self, body: dict[str, Any]) -> httpx.Response:
        async with self._slots:
            return await self._send("completions", body, self._timeout + _SECONDS_PER_TOKEN * body["max_tokens"])

    async def _send(self, route: str, body: dict[str, Any] | None, silence: float) -> httpx.Response:
        """A request fails once the server has answered none for `silence` seconds: it may be queued behind others.

        A cancelled one closes its connection, and vLLM then stops work on it.
        """
        with anyio.move_on_after(silence) as scope:
            self._open[scope] = silence
            try:
                async with self._http() as http:
                    answer = await http.request("POST" if body else "GET", route, json=body)
            except httpx.HTTPError as error:
                raise Unavailable(self._quotable(one_line(error))) from None
            finally:
                del self._open[scope]
            if not answer.is_success:
                raise self._failure(answer)
            for other, seconds in self._open.items():
                other.deadline = anyio.current_time() + seconds
            return answer
        raise Unavailable(f"no answer within {silence:g} s")

    async def _patiently(self, seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
        """The time and the tries run from the first failure, and afresh whenever there has been progress."""
        tries, deadline, reached = 0, 0.0, self.progress
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                if tries == 0 or self.progress > reached:
                    tries, deadline, reached = 0, anyio.current_time() + seconds, self.progress
                tries, left = tries + 1, max(deadline - anyio.current_time(), 0)
                if tries >= _LEAST_TRIES and not left:
                    raise
                print(f"The vLLM server failed ({error}). Trying again.")  # into the log
                await anyio.sleep(min(0.1 * tries**2, _LONGEST_PAUSE, left))

    def _http(self) -> httpx.AsyncClient:
        url = httpx.URL(self.url).copy_with(path="/v1/")
        address = address_of(url.host)
        # Read each time, since a server that restarts has a new key.
        made = made_key(address, urlsplit(self.url).port) if is_loopback(address) and not given_key() else ""
        self._key = made or given_key()
        return httpx.AsyncClient(
            base_url=url.copy_with(host=address) if made else url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=self._may_proxy,
            verify=self._tls,
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def _failure(self, answer: httpx.Response) -> Exception:
        status = answer.status_code
        try:
            message = answer.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = answer.text
        text = self._quotable(f"{status} {message}")
        if status in (401, 403):
            return UsageError(
                f"The server at {self.url} wants its key. Set {KEY} to what it was started with. A key that "
                f"`kit serve` made is found only by the same user on the same machine, with {KEY} unset."
            )
        if status == 404:
            return Missing(text)
        if status in (408, 429) or (status >= 500 and not any(sign in str(message) for sign in _UNFIT_ADAPTER)):
            return Unavailable(text)
        return UsageError(f"The server at {self.url} refused ({text}). Start it with this recipe: kit serve RECIPE")

    def _quotable(self, text: str) -> str:
        blanked = text.replace(self._key, REDACTED) if self._key else text
        return shorten(printable(" ".join(blanked.split())), 300)
