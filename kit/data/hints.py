"""Hints: text that the teacher reads at the end of the user's last turn, and the student never does.

A hint goes in as tokens, so the rule is the same for one reply, a game and an agent's segments.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kit.core.episodes import Episode, Row
from kit.data.mapping.columns import cell, first_of
from kit.data.mapping.context import as_text
from kit.recipe import Teacher
from kit.rendering.chat_format import ChatFormat
from kit.support.errors import UsageError, one_line
from kit.support.text import quoted

_MOST_CHARACTERS = 2_000_000  # so that a runaway hint is refused before it is tokenised


class Insertion(NamedTuple):
    ids: list[int]
    from_end: int
    """How many of the prompt's tokens come after it."""

    def into(self, prompt: Sequence[int]) -> list[int]:
        at = len(prompt) - self.from_end
        return [*prompt[:at], *self.ids, *prompt[at:]]


@dataclass(frozen=True)
class Hints:
    teacher: Teacher
    chat: ChatFormat

    def text_of(self, row: Row) -> str:
        """A row's hint; empty if it has none."""
        hint = self.teacher.hint
        try:
            value = hint(dict(row)) if callable(hint) else cell(row, first_of([hint], [row]) if hint else None)
        except Exception as error:
            raise UsageError(
                f"teacher.hint raised {one_line(error)}. It gets a row with: {', '.join(map(str, row))}. Mend it, or "
                "return None where a row has no hint."
            ) from error
        if callable(hint) and not isinstance(value, str | int | float | list | tuple | dict | None):
            raise UsageError(f"teacher.hint returned {quoted(value, 80)}. Return text, or None.")
        if len(text := as_text(value)) > _MOST_CHARACTERS:
            raise UsageError(f"A hint has {len(text):,} characters, and the most is {_MOST_CHARACTERS:,}. Shorten it.")
        return text

    def ids_of(self, row: Row) -> list[int]:
        """A row's hint as tokens; none if it has no hint, or one that is too long."""
        text, room = self.text_of(row), self.teacher.hint_tokens
        return list(self._encoded(text)) if room == "auto" or self.length_of(text) <= room else []

    def length_of(self, text: str) -> int:
        """The most tokens that a hint adds to a prompt."""
        return 1 + (len(self._encoded(text)) if self.chat.backend else self.chat.count([text])[0])

    def insertion(self, hint: list[int], prompt: list[int]) -> Insertion:
        closing = self._closing
        if not (hint and closing):
            return Insertion(hint, 0)
        # The closing's first token may have merged with the user's last, and is then written again after the hint.
        rest = closing[1:] or closing
        for start in range(len(prompt) - len(rest), 0, -1):
            if prompt[start : start + len(rest)] == rest:
                if rest is closing or prompt[start - 1] == closing[0]:
                    return Insertion(hint, len(prompt) - start + len(closing) - len(rest))
                return Insertion([*hint, closing[0]], len(prompt) - start)
        raise UsageError(
            "teacher.hint goes at the end of the user's turn, which cannot be found in this prompt. Set "
            "data.continue_reply=false, or give a model.chat_template that ends every user turn alike."
        )

    def shown(self, segment: Episode, hint: list[int]) -> Episode:
        """A segment as the teacher reads it."""
        return replace(segment, prompt_ids=self.insertion(hint, segment.prompt_ids).into(segment.prompt_ids))

    @functools.cached_property
    def _encoded(self) -> Callable[[str], tuple[int, ...]]:
        @functools.lru_cache(maxsize=256)  # a document or a system prompt is the same for many rows
        def encoded(text: str) -> tuple[int, ...]:
            return tuple(self.chat.ids_after_a_turn(self.chat.as_text(f"\n\n{text}"))) if text else ()

        return encoded

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The tokens from the end of a user's text to the start of the reply."""
        *earlier, asked = self.chat.question
        one, other = (self.chat.encode([*earlier, asked | {"content": text}])[::-1] for text in ("a", "1"))
        return one[: next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)][::-1]
