"""Rewards for the words of a reply: overlap with a reference, length and repetition."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import regex

from kit.rewards.answers.extraction import final_answer
from kit.rewards.base import Batch, Reward, Score, each_text
from kit.support.arguments import refusing_bools
from kit.support.errors import UsageError

_MOST_CHARACTERS = 500_000  # far past any context; it bounds the time that a reward can take
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_TOKEN = regex.compile(rf"(?V1)[[{_UNSPACED}]&&\p{{L}}]\p{{M}}*|[\p{{L}}\p{{M}}\p{{N}}--[{_UNSPACED}]]+")
_SPACED_WORD = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def rouge(kinds: str | int | Sequence[str | int] = "L") -> Reward:
    """ROUGE F1 against the gold, in any script. Several kinds, such as ["1", "2", "L"], give their mean."""
    given = [kinds] if isinstance(kinds, str | int) else kinds
    names = tuple(str(kind).upper().removeprefix("ROUGE").lstrip("-") for kind in given)
    if not names or set(names) - {"1", "2", "L"}:
        raise UsageError(f"rouge's kinds are '1', '2' and 'L'; got {kinds!r}.")

    def score(reply: list[str], gold: list[str]) -> float:
        return sum(_rouge(name, reply, gold) for name in names) / len(names)

    return Reward("rouge", _against_gold(score), {"kinds": names}, gold="text")


def length_similarity() -> Reward:
    """The shorter of the reply and the gold over the longer, in words."""

    def score(reply: list[str], gold: list[str]) -> float:
        return min(len(reply), len(gold)) / max(len(reply), len(gold))

    return Reward("length_similarity", _against_gold(score), gold="text")


@refusing_bools
def repetition(*, n: int = 3, max_penalty: float = -1.0) -> Reward:
    """`max_penalty` times the share of word n-grams that repeat an earlier one."""
    if n < 1 or max_penalty > 0:
        raise UsageError(f"repetition needs n >= 1 and max_penalty <= 0; got {n} and {max_penalty}.")

    def score(text: str) -> float:
        grams = _grams(_SPACED_WORD.findall(text[:_MOST_CHARACTERS].lower()), n)
        return max_penalty * (1 - len(grams) / grams.total()) + 0.0 if grams else 0

    return Reward("repetition", each_text(score), {"n": n, "max_penalty": max_penalty})


@refusing_bools
def overlong(max_length: int, *, ramp: int | None = None) -> Reward:
    """0, falling to -1 over the last `ramp` tokens before `max_length` (by default, the last fifth)."""
    width = max(max_length // 5, 1) if ramp is None else ramp
    if not 0 < width <= max_length:
        raise UsageError(f"overlong needs 0 < ramp <= max_length; got {width} and {max_length}.")

    def score(batch: Batch) -> list[Score]:
        return [max(-1.0, min(0.0, (max_length - width - tokens) / width)) for tokens in batch.lengths]

    return Reward("overlong", score, {"max_length": max_length, "ramp": width})


def tokens_of(text: str) -> list[str]:
    """Lower-cased words; each character, in scripts that are written without spaces."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS])[:_MOST_CHARACTERS].casefold())


def _against_gold(score: Callable[[list[str], list[str]], float]) -> Callable[[Batch], list[Score]]:
    def one(text: str, gold: Any) -> Score:
        golds = gold if isinstance(gold, list | tuple) else [gold]
        references = [
            tokens for each in golds if each is not None and each == each and (tokens := tokens_of(str(each)))
        ]
        final = final_answer(text)
        reply = tokens_of(" ".join(final.blocks) or final.visible)
        return max((score(reply, reference) for reference in references), default=None)

    return lambda batch: [one(text, gold) for text, gold in zip(batch.texts, batch.golds, strict=True)]


def _grams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[i:] for i in range(n)), strict=False))


def _rouge(kind: str, reply: list[str], gold: list[str]) -> float:
    if kind == "L":
        return 2 * _longest_common(reply, gold) / (len(reply) + len(gold))
    ours, theirs = _grams(reply, int(kind)), _grams(gold, int(kind))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def _longest_common(reply: list[str], gold: list[str]) -> int:
    """The longest common subsequence's length, bit-parallel. rouge-score's table takes minutes on a runaway reply."""
    places: dict[str, int] = {}
    for i, word in enumerate(gold):
        places[word] = places.get(word, 0) | 1 << i
    row = every = (1 << len(gold)) - 1
    for word in reply:
        if hits := row & places.get(word, 0):
            row = ((row + hits) | (row - hits)) & every
    return len(gold) - row.bit_count()
