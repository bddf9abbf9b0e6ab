"""Making other people's text safe to show and to store."""

import os
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|KEY|APIKEY|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_SHAPE = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[A-Za-z0-9_-]{20,})")
_URL_PASSWORD = re.compile(r"://[\w.%+-]{1,100}:[\w.%+!$*~-]{1,200}@")
_URL_KEY = re.compile(r"(?<=[?&])((?:api[_-]?)?key|(?:access_)?token)=[\w.%+-]{8,}", re.IGNORECASE)
_NAMES_A_KEY = re.compile(r"(?:api.?key|secret.?key|password|passwd|authorization|credentials?)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter values, such as "none", are placeholders and ordinary words
REDACTED = "[redacted]"
secret_variables: set[str] = set()
"""Environment variables that hold a key although their names do not say so."""
secret_values: set[str] = set()
"""The keys that a recipe's functions were seen to hold."""


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def quoted(value: object, limit: int) -> str:
    """A repr for an error message. It ends before a partial's arguments, which may hold a key."""
    return shorten(re.sub(r"(functools\.partial\(.*?), .*", r"\1, ...)", repr(value), flags=re.DOTALL), limit)


def is_key(name: str, value: str) -> bool:
    """Whether a variable's name or its value says that it holds a key. A SORT_KEY or an EOS_TOKEN does not."""
    if not (word := (value.split() or [""])[-1]) or len(value.split()) > 2:
        return False
    is_random = re.search(r"\d", word) and re.fullmatch(r"[\w.+/=~-]{12,}", word)
    if _NAMES_A_KEY.search(name) or (is_random and (_SECRET_NAME.search(name) or "auth" in name.lower())):
        return True
    runs = re.findall(r"[A-Za-z0-9]{24,}", word) if is_random else []
    return any(not (run.isalpha() or run.isdigit()) for run in runs) or redact(value) != value


def redact(text: str) -> str:
    """Blank the keys that are in the environment or in a recipe's functions, and whatever is shaped like a key.

    It guesses, so it is for logs, error text and the copy of a recipe, and never for data.
    """
    for name in list(os.environ):
        if name in secret_variables or _SECRET_NAME.search(name):
            value = os.environ.get(name, "")
            if len(value) >= _SHORTEST_SECRET and not value.isdigit():
                text = text.replace(value, REDACTED)
    for value in sorted(secret_values, key=len, reverse=True):
        text = text.replace(value, REDACTED) if len(value) >= _SHORTEST_SECRET else text
    text = _URL_KEY.sub(rf"\1={REDACTED}", text)
    return _URL_PASSWORD.sub(f"://{REDACTED}@", _SECRET_SHAPE.sub(REDACTED, text))


def is_redacted(text: str, of: str) -> bool:
    """Whether blanking parts of `of` gives the text, whatever the environment held at the time."""
    return REDACTED in text and bool(re.fullmatch(".+?".join(map(re.escape, text.split(REDACTED))), of))
