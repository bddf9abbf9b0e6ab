"""Reading tagged blocks. No regular expression: every scan is linear, whatever the model wrote."""

from collections.abc import Iterator
from typing import NamedTuple


class Block(NamedTuple):
    start: int
    end: int
    content: str

    @property
    def is_filled(self) -> bool:
        """False for an empty block, and for the template's own dots."""
        return bool(self.content.strip(" \t\r\n.…").strip())


def blocks(text: str, tag: str, position: int = 0) -> Iterator[Block]:
    opening, closing = f"<{tag}>", f"</{tag}>"
    while (close := text.find(closing, position)) >= 0:
        start = text.rfind(opening, position, close)
        position = close + len(closing)
        if start >= 0:
            yield Block(start, position, text[start + len(opening) : close])


def boxed(text: str) -> list[str]:
    """The contents of each complete, outermost \\boxed{...}."""
    found: list[str] = []
    position = 0
    while (start := text.find("\\boxed", position)) >= 0:
        position = start + len("\\boxed")
        position += text.startswith(" {", position)
        if not text.startswith("{", position):
            continue
        opened, depth = position, 1
        while depth:
            close = text.find("}", position + 1)
            if close < 0:
                return found
            depth += text.count("{", position + 1, close) - 1
            position = close
        found.append(text[opened + 1 : position])
    return found
