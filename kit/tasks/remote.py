"""An OpenEnv server, as an environment. Each episode is one session of its WebSocket protocol."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import SplitResult, urlsplit

import httpx

from kit.recipe.environment import Factory
from kit.rewards.answers.extraction import final_answer
from kit.support.errors import UsageError, one_line
from kit.support.outage import ServerFull
from kit.support.text import quoted, shorten
from kit.tasks.libraries import imported, named, whole

_IS_SECURE = {"http": False, "ws": False, "https": True, "wss": True}
_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 5
_LARGEST_MESSAGE = 2**24  # bytes
Json = dict[str, Any]


def openenv(
    url: str, *, action: Callable[[str], Json] | None = None, show: Callable[[Json], str] | None = None, **reset: Any
) -> Factory:
    """The OpenEnv server at a URL. `action` makes an action of a reply, `show` makes text of an observation, and
    `reset` goes to the server's `reset` beside the seed."""
    imported("websockets.sync.client", "openenv")
    try:
        address = urlsplit(url)
        is_valid = address.scheme in _IS_SECURE and address.hostname and address.port != 0
    except (AttributeError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UsageError(f"tasks.openenv takes a server's URL, such as http://localhost:8000; got {quoted(url, 60)}.")
    if "seed" in reset:
        raise UsageError("tasks.openenv takes no seed: each group gets a new one. Set grpo.seed.")
    address = address._replace(path=address.path.rstrip("/").removesuffix("/ws"), fragment="")
    # On the class, the URL is in no record or checksum: it may hold a key, and a resumed run's server may have moved.
    return functools.partial(named(Session, "openenv", _address=address), action, show, reset)


class InvalidAction(ValueError):
    pass


class Session:
    _address: SplitResult

    def __init__(self, action: Callable[[str], Json] | None, show: Callable[[Json], str] | None, reset: Json) -> None:
        self._action, self._show, self._options = action, show or text_of, reset
        self._socket: Any = None
        self._score = 0.0

    def reset(self, seed: object) -> str:
        client = imported("websockets.sync.client", "openenv")
        with self._connected():
            self._schema = {} if self._action else _action_schema(self._address)
            # No pings: a server that is busy with a slow step may not answer them.
            options = {"ping_interval": None, "max_size": _LARGEST_MESSAGE, "proxy": _has_proxy(self._address) or None}
            opening = client.connect(_url(self._address, "ws", "/ws"), open_timeout=_CONNECT_SECONDS, **options)
            self._socket = opening.__enter__()
        try:
            text = self._show(self._ask("reset", {**self._options, "seed": whole(seed)})["observation"])
        except BaseException:
            self.close()
            raise
        if self._action or _text_field(self._schema):
            return text
        return f"{text}\n\nReply with one action, as a JSON object of this schema:\n{json.dumps(self._schema)}".lstrip()

    def step(self, reply: str) -> str | None:
        try:
            result = self._ask("step", self._action(reply) if self._action else action_in(reply, self._schema))
        except InvalidAction as error:
            return f"That is not a valid action: {error}"
        self._score += float(result.get("reward") or 0)
        return None if result.get("done") else self._show(result["observation"])

    def get_reward(self) -> float:
        self.close()  # another episode may be waiting for the session
        return self._score

    def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            with contextlib.closing(socket), contextlib.suppress(Exception):
                socket.send(json.dumps({"type": "close"}))
                socket.recv(_CLOSE_SECONDS)  # the server hangs up once the session is free

    def _ask(self, kind: str, data: Json) -> Json:
        message, closed = json.dumps({"type": kind, "data": data}), imported("websockets", "openenv").ConnectionClosed
        with self._connected():
            with contextlib.suppress(closed):  # a full server says so, and hangs up
                self._socket.send(message)
            raw = self._socket.recv()
        answer = json.loads(raw)
        if answer["type"] != "error":
            return answer["data"]
        code, text = answer["data"].get("code"), shorten(str(answer["data"].get("message")), 200)
        if code == "CAPACITY_REACHED":
            raise ServerFull(f"the OpenEnv server has no session free: {text}")
        if code == "VALIDATION_ERROR" and kind == "step":
            errors = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in answer["data"].get("errors", [])]
            raise InvalidAction("; ".join(errors) or text)
        raise RuntimeError(f"the OpenEnv server's {kind} failed: {text}")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """Any failure to talk with the server is a ConnectionError, which makes it an outage."""
        try:
            yield
        except (OSError, EOFError, httpx.HTTPError, imported("websockets", "openenv").WebSocketException) as error:
            where = self._address.netloc.rpartition("@")[2]
            raise ConnectionError(f"no OpenEnv server answers at {where} ({one_line(error)})") from None


def text_of(observation: Json) -> str:
    """An observation's only text, or else its fields as JSON. Its metadata, like Gymnasium's `info`, is not shown."""
    shown = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "", [])}
    values = list(shown.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(shown, ensure_ascii=False)


def action_in(reply: str, schema: Json) -> Json:
    """The action in a reply: its text, where an action is one text; or else its JSON object."""
    text = final_answer(reply).part.strip()
    if field := _text_field(schema):
        return {field: text}
    try:
        return json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        raise InvalidAction("write one JSON object.") from None


def _text_field(schema: Json) -> str | None:
    """The name of the one field that an action needs, if that is free text."""
    names = schema.get("required") or list(schema["properties"])
    field = schema["properties"][names[0]] if len(names) == 1 else {}
    return names[0] if field.get("type") == "string" and not field.keys() & {"enum", "const"} else None


@functools.cache
def _action_schema(address: SplitResult) -> Json:
    response = httpx.get(_url(address, "http", "/schema"), timeout=_CONNECT_SECONDS, trust_env=_has_proxy(address))
    try:
        schema = response.json()["action"]
        fields = {name: field for name, field in schema["properties"].items() if name != "metadata"}
    except (KeyError, TypeError, ValueError):
        raise ConnectionError(f"its /schema gave status {response.status_code} and no action") from None
    return {"properties": fields} | {key: schema[key] for key in ("required", "$defs") if key in schema}


def _has_proxy(address: SplitResult) -> bool:
    return address.hostname not in ("localhost", "127.0.0.1", "::1")


def _url(address: SplitResult, scheme: str, path: str) -> str:
    return address._replace(scheme=scheme + "s" * _IS_SECURE[address.scheme], path=address.path + path).geturl()
