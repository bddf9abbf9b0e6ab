"""Hints: text that the teacher reads at the end of the user's last turn, and the student never does.

A hint goes in as tokens, so the rule is the same for one reply, a game and an agent's segments.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kit.core.episodes import Episode, Row
from kit.data.mapping import prompt_template
from kit.data.mapping.columns import cell, first_of, overlap
from kit.data.mapping.context import as_text
from kit.data.splits import Prompts
from kit.recipe import Recipe, Teacher
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.support.errors import UsageError, did_you_mean, one_line
from kit.support.text import quoted

_ROWS, _EPISODES = 10_000, 64  # to survey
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
        ids, room = self._encoded(self.text_of(row)), self.teacher.hint_tokens
        return list(ids) if room == "auto" or len(ids) < room else []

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
    def _encoded(self) -> Any:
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


def survey(recipe: Recipe, chat: ChatFormat, prompts: Prompts) -> tuple[int, list[str]]:
    """Try the hint on training rows. Returns the room that it needs, in tokens, and warnings."""
    teacher, rows = recipe.teacher, prompts.first(_EPISODES if recipe.environment else _ROWS)
    assert teacher and teacher.hint
    if isinstance(teacher.hint, str) and not first_of([teacher.hint], rows):
        raise UsageError(
            f"teacher.hint names the column {quoted(teacher.hint, 60)}, which the rows lack. "
            f"{did_you_mean(teacher.hint, rows[0])} For the same text on every row, write hint=lambda row: TEXT."
        )
    _require_hidden(recipe, rows)
    hints = Hints(teacher.replace(hint_tokens="auto"), chat)
    if not chat.backend:
        return max(chat.count([hints.text_of(row) for row in rows])) + 2, []
    needs = [len(ids) + 1 for row in rows if (ids := hints.ids_of(row))]
    if not needs:
        raise UsageError(f"teacher.hint is empty on all of {len(rows):,} training rows. Name a column that has text.")
    if not (recipe.agent or recipe.environment):  # whose prompts come later
        hints.insertion([0], ToolFormat(chat).encode(rows[0]["prompt"], None))
    room = max(needs) if teacher.hint_tokens == "auto" else teacher.hint_tokens
    if min(needs) > room:
        raise UsageError(f"No hint fits teacher.hint_tokens={room}: they take up to {max(needs):,}. Set it to auto.")
    counts = {"no hint": len(rows) - len(needs), "a hint over teacher.hint_tokens": sum(n > room for n in needs)}
    fate = "so the teacher reads them without" if teacher.model else "so the teacher does not grade them"
    return room, [f"{count:,} of {len(rows):,} rows have {what}, {fate}." for what, count in counts.items() if count]


def _require_hidden(recipe: Recipe, rows: Sequence[Row]) -> None:
    """Refuse a hint's column that the student is shown. A function may well read one, such as the question's."""
    hint, data = recipe.teacher and recipe.teacher.hint, recipe.data
    shown = dict.fromkeys(data.context or (), "data.context")
    shown |= dict.fromkeys(prompt_template.paths(data.template or ""), "data.template")
    for name, where in shown.items() if isinstance(hint, str) else ():
        if first_of([name], rows) and overlap(name.lower(), str(hint).lower()):
            raise UsageError(f"The student would see the hint, since {where} has {name!r}. Take it out of that.")
