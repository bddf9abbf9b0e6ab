"""Errors that name a cause and a fix. The CLI prints them without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kit.support.text import message_of, printable

DISK_FULL = "The disk is full. Free some space, and run the command again."


class KitError(Exception):
    """A run or a check failed."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:
        """The message that IPython shows in place of the stack."""
        return [f"{type(self).__name__}: {printable(str(self))}"]


class UsageError(KitError):
    """The command, the recipe or the data is wrong."""

    exit_code = 2


class ToolError(Exception):
    """A tool's call failed. The model is told this text, and the call is counted as an error."""


class OutOfMemory(KitError):
    """Memory ran out, and nothing is left to halve."""


class NothingToLearn(KitError):
    """Every prompt ties."""

    def __init__(self, message: str, groups: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.groups = groups


class Interrupted(KitError):
    """The user or the system asked the run to stop."""

    exit_code = 130


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that names the nearest choice, or lists them all when none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else otherwise or f"Choose from: {', '.join(options)}."


def one_line(error: BaseException) -> str:
    """Somebody else's exception, without keys and short enough to quote in a message."""
    if isinstance(error, KitError):
        return message_of(error)
    return f"{type(error).__name__}: {' '.join(message_of(error).split())[:300]}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_disk_full(error: BaseException) -> bool:
    """Whether an error means a full disk. safetensors and torch report that in exception types of their own."""
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or any(words in str(cause) for words in ("No space left", "File too large", "quota exceeded"))
        for cause in causes(error)
    )


class Dropped(Exception):
    """A row that cannot be used, and the reason under which it is counted."""
