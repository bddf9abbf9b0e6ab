"""An episode's turns as a judge sees them, shortened to a number of characters."""

import bisect
import json
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from kit.rewards.base import content_of

Turn = dict[str, Any]
SHORTEST = 200
"""The characters that a shortened text keeps."""
_GAP = "\n[…]\n"


def shortened(text: str, limit: int) -> str:
    """Truncate a long text in its middle, since a reply's answer is at its end."""
    if len(text) > limit + len(_GAP):
        text = f"{text[: limit // 4]}{_GAP}{text[-3 * limit // 4 :]}"
    return text.encode(errors="replace").decode()


def shown_turns(messages: Sequence[Mapping[str, Any]], limit: int) -> list[Turn]:
    """The turns within about `limit` characters.

    Each step goes only as far as is needed: shorten the longest of what answered the model, then of its earlier turns,
    then its last to half the limit; then leave out the middle turns.
    """
    turns = list(map(_as_turn, messages))
    own = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
    turns = _levelled(turns, set(range(len(turns))) - set(own), limit)
    turns = _levelled(turns, set(own[:-1]), limit)
    if own:  # or a long last turn would push out all that led to it
        others = turns[: own[-1]] + turns[own[-1] + 1 :]
        turns[own[-1]] = _levelled([turns[own[-1]]], {0}, max(limit - size_of(others), limit // 2))[0]

    def without(count: int) -> list[Turn]:
        head = (len(turns) - count) // 2
        return [*turns[:head], {"turns_left_out": count}, *turns[head + count :]] if count else turns

    return without(_least(range(max(len(turns) - 1, 0)), lambda count: size_of(without(count)) <= limit))


def size_of(turns: Sequence[Turn]) -> int:
    return sum(len(key) + len(str(value)) for turn in turns for key, value in turn.items())


def _as_turn(message: Mapping[str, Any]) -> Turn:
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    turn = {"role": message.get("role", "assistant"), "name": message.get("name"), "content": content_of(message)}
    turn["tool_calls"] = calls and json.dumps(calls, ensure_ascii=False, default=str)
    return {key: str(text).encode(errors="replace").decode() for key, text in turn.items() if text or key == "content"}


def _levelled(turns: list[Turn], places: Container[int], limit: int) -> list[Turn]:
    """The turns with the texts at these places cut to one length: the longest that fits, or else the shortest."""

    def cut(length: int) -> list[Turn]:
        return [
            {key: shortened(text, length) for key, text in turn.items()} if i in places else turn
            for i, turn in enumerate(turns)
        ]

    lengths = range(max(limit, SHORTEST), SHORTEST, -1)
    return cut(lengths.start - _least(lengths, lambda length: size_of(cut(length)) <= limit))


def _least(values: range, fits: Callable[[int], bool]) -> int:
    """The place of the first value that fits; one past the last if none does."""
    return 0 if not values or fits(values[0]) else bisect.bisect_left(values, True, key=fits)
