"""Stop strings: `grpo.stop` ends a completion at the token that completes one. Every sampler asks here."""

import bisect
from collections.abc import Sequence

from kit.rendering.chat_format import ChatFormat
from kit.support.errors import UsageError

MOST_STRINGS = 100
LONGEST_STRING = 1000  # characters
_LONGEST_CHARACTER = 4  # bytes


def require_few_and_short(strings: Sequence[str]) -> None:
    if len(strings) > MOST_STRINGS or any(len(string) > LONGEST_STRING for string in strings):
        raise UsageError(f"grpo.stop takes up to {MOST_STRINGS} strings of {LONGEST_STRING:,} characters. Shorten it.")


class StopStrings:
    """A stop-string matcher. Only sampled tokens count, so one that begins in the prompt ends nothing."""

    def __init__(self, strings: Sequence[str], chat: ChatFormat) -> None:
        self._strings, self._chat = strings, chat
        self._reach = max(len(string.encode()) for string in strings)  # in tokens, since each is a byte or more

    def completed_by(self, ids: Sequence[int]) -> bool:
        """Whether the last token completes a stop string, in a completion that held none. It reads only the end."""
        for extra in range(_LONGEST_CHARACTER):
            text = self._chat.decode_continuation(ids[-self._reach - extra :])
            if not text.startswith("\ufffd"):  # or it starts inside a character, which can garble what follows
                break
        return self._holds_one(text)

    def end_of(self, ids: Sequence[int]) -> int | None:
        """How many of a whole completion's tokens it takes to complete a string, if any does."""
        if not self._holds_one(self._chat.decode_continuation(ids)):
            return None
        return bisect.bisect_left(
            range(len(ids)), True, key=lambda end: self._holds_one(self._chat.decode_continuation(ids[:end]))
        )

    def _holds_one(self, text: str) -> bool:
        return any(string in text for string in self._strings)
