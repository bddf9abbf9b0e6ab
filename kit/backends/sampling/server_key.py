"""A vLLM server's API key: the user's own, or one that `kit serve` makes and leaves for that user's trainers."""

import os
import secrets
import socket
import tempfile
from pathlib import Path
from urllib.parse import quote

from kit.support.env_vars import cache_folder
from kit.support.errors import UsageError, one_line

KEY = "VLLM_API_KEY"


def given_key(name: str = KEY) -> str:
    """The key in the environment, or an empty one."""
    key = os.environ.get(name, "")
    if not all("!" <= character <= "~" for character in key):  # a library's own complaint would quote it
        raise UsageError(f"{name} may hold only ASCII letters, digits and punctuation. Take out any space or newline.")
    return key


def make_key(address: str, port: int) -> str:
    """Make and store a key. It is new at each start, so whoever had the port in between has learnt nothing."""
    key, file = f"sk-{secrets.token_urlsafe(32)}", _file(address, port)  # a shape that `redact` blanks
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.parent.chmod(0o700)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as private:
            private.write(key)
        Path(private.name).replace(file)
    except OSError as error:
        raise UsageError(
            f"Cannot keep the server's key in {file.parent} ({one_line(error)}). Set {KEY}, here and where you train."
        ) from None
    return key


def made_key(address: str, port: int | None) -> str:
    """The key that `kit serve` made for just this address and port, or an empty one."""
    try:
        return _file(address, port).read_text()
    except OSError:
        return ""


def _file(address: str, port: int | None) -> Path:
    # Machines that share a home folder each have a loopback of their own.
    return cache_folder() / "keys" / quote(f"{socket.gethostname()}_{address}_{port}", safe="")
