"""Making other people's text safe to show and to store."""

import os
import re
import traceback
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|KEY|APIKEY|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_SHAPE = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[A-Za-z0-9_-]{20,})")
_URL_PASSWORD = re.compile(r"://[\w.%+-]{1,100}:[\w.%+!$*~-]{1,200}@")
_URL_KEY = re.compile(r"(?<=[?&])((?:api[_-]?)?key|(?:access_)?token)=[\w.%+-]{8,}", re.IGNORECASE)
_NAMES_A_KEY = re.compile(r"(?:api.?key|secret.?key|password|passwd|authorization|credentials?)$", re.IGNORECASE)
_ASSIGNED = re.compile(r"""\b(\w{1,60})["'\]]{0,2}(?:: \w+)? *[:=] *["']([^"'\n]{8,500})(?=["'])""")
_SHORTEST_SECRET = 8  # shorter values, such as "none", are placeholders and ordinary words
REDACTED = "[redacted]"
secret_variables: set[str] = set()
"""Environment variables that hold a key although their names do not say so."""
secret_values: set[str] = set()
"""The keys that a recipe's functions were seen to hold."""


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def quoted(value: object, limit: int) -> str:
    """A repr for an error message. It ends before a partial's arguments, which may hold a key."""
    return shorten(re.sub(r"(functools\.partial\(.*?), .*", r"\1, ...)", repr(value), flags=re.DOTALL), limit)


def is_key(name: str, value: str, *, by_shape: bool = True) -> bool:
    """Whether a variable's name or its value says that it holds a key. A SORT_KEY or an EOS_TOKEN does not."""
    if not (word := (value.split() or [""])[-1]) or len(value.split()) > 2:
        return False
    is_random = re.search(r"\d", word) and re.fullmatch(r"[\w.+/=~-]{12,}", word)
    if _NAMES_A_KEY.search(name) or (is_random and (_SECRET_NAME.search(name) or "auth" in name.lower())):
        return True
    runs = re.findall(r"[A-Za-z0-9]{24,}", word) if is_random else []
    return by_shape and (any(not (run.isalpha() or run.isdigit()) for run in runs) or redact(value) != value)


def message_of(error: BaseException) -> str:
    """An exception's text, without the keys that the code which raised it had in its variables and their fields."""
    text, frames = str(error), [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    scopes: list[Any] = [{name: f.f_globals.get(name) for name in f.f_code.co_names} | dict(f.f_locals) for f in frames]
    for _ in range(3):  # as far as self.client.api_key
        held = [(str(name), value) for scope in scopes if len(scope) < 500 for name, value in list(scope.items())]
        quoted = [(name, value) for name, value in held if type(value) is str and value.strip()[-8:] in text]
        secret_values.update(value.split()[-1] for name, value in quoted if is_key(name, value, by_shape=False))
        owners = {id(each): each for _, value in held for each in (value, type(value))}.values()
        scopes = [o if type(o) is dict else _fields_of(o) for o in owners]
    return redact(text)


def _fields_of(owner: object) -> Any:
    """An object's attributes, without running any code of its class."""
    try:
        return object.__getattribute__(owner, "__dict__") if type(owner) is not type else vars(owner)
    except AttributeError:
        return {}


def redact(text: str) -> str:
    """Blank the keys that are in the environment or in a recipe's functions, and whatever is named or shaped like one.

    It guesses, so it is for logs, error text and the copy of a recipe, and never for data.
    """
    for name in list(os.environ):
        if name in secret_variables or _SECRET_NAME.search(name):
            value = os.environ.get(name, "")
            if len(value) >= _SHORTEST_SECRET and not value.isdigit():
                text = text.replace(value, REDACTED)
    assigned = {value.split()[-1] for name, value in _ASSIGNED.findall(text) if is_key(name, value, by_shape=False)}
    for value in sorted(secret_values | assigned, key=len, reverse=True):
        text = text.replace(value, REDACTED) if len(value) >= _SHORTEST_SECRET else text
    text = _URL_KEY.sub(rf"\1={REDACTED}", text)
    return _URL_PASSWORD.sub(f"://{REDACTED}@", _SECRET_SHAPE.sub(REDACTED, text))


def is_redacted(text: str, of: str) -> bool:
    """Whether blanking parts of `of` gives the text, whatever the environment held at the time."""
    return REDACTED in text and bool(re.fullmatch(".+?".join(map(re.escape, text.split(REDACTED))), of))
