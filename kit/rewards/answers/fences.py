"""A reply's fenced code blocks."""

import re
from collections.abc import Collection

_FENCE = re.compile(r"(`{3,})([\w+-]*)[ \t]*\r?(\n?)")


def fenced(text: str, languages: Collection[str]) -> list[str]:
    """The code blocks in one of these languages or, failing that, in none. The last need not be closed."""
    found: list[tuple[str, str]] = []
    position = 0
    while opening := _FENCE.search(text, position):
        ticks, language, line_end = opening.groups()
        start = opening.end()
        if not line_end and language.lower() not in languages:  # on one line, where the first word is code
            language, start = "", opening.end(1)
        # Ticks inside a line may be part of a string, so those that begin one come first.
        closing = _closing(text, ticks, start) if line_end else text.find(ticks, start)
        end = len(text) if closing < 0 else closing
        found.append((language.lower(), text[start:end]))
        position = end + len(ticks)
    named = [content for language, content in found if language in languages]
    return named or [content for language, content in found if not language and content.strip()]


def _closing(text: str, ticks: str, start: int) -> int:
    """The first ticks that begin or end a line."""
    match = re.compile(rf"^[ \t]{{0,40}}({ticks})|({ticks})[ \t]{{0,40}}\r?$", re.MULTILINE).search(text, start)
    return match.start(match.lastindex or 0) if match else -1
