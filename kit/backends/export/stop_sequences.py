"""`grpo.stop` for a generation config, as a `sequence_bias` that ends the turn after a stop string's tokens.

`stop_strings` would make every `generate` without `tokenizer=` raise. As end tokens, the strings would be cut
from the reply, and hidden from the rewards of a run that starts from the export.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kit.rendering.chat_format import ChatFormat
from kit.rendering.stop_strings import StopStrings

_BIAS = 1e4
_MOST_SAMPLED = 32  # transformers tries each sequence at each token


def sequence_bias(strings: Sequence[str], replies: Iterable[str], chat: ChatFormat) -> list[list[Any]]:
    """Cover each string's own tokens, and its commonest tokens in `replies`, where it may share one with other text."""
    end = next(filter(None, chat.stop_ids), None)  # transformers refuses the id 0 in a sequence
    if not (strings and end):
        return []
    stops = StopStrings(strings, chat)
    sampled = Counter(filter(None, (_stopping_tokens(chat.rough_ids(reply), stops) for reply in replies)))
    own = (_stopping_tokens(chat.ids_after_a_turn(string), stops) for string in strings)
    header = _reply_header(chat)
    biases: dict[tuple[int, ...], float] = defaultdict(float)
    for ids in dict.fromkeys([*own, *dict(sampled.most_common(_MOST_SAMPLED))]):
        if ids and 0 not in ids:
            biases[ids] += _BIAS
            for count in range(1, len(ids) + 1):
                if header[-count:] == ids[:count]:  # a string that begins in the prompt ends nothing
                    biases[header + ids[count:]] -= _BIAS
    return [[[*ids, end], bias] for ids, bias in biases.items() if bias]


def _stopping_tokens(ids: list[int], stops: StopStrings) -> tuple[int, ...]:
    """The fewest tokens that hold the first stop string."""
    end = stops.end_of(ids) or 0
    return next((tuple(ids[start:end]) for start in reversed(range(end)) if stops.end_of(ids[start:end])), ())


def _reply_header(chat: ChatFormat) -> tuple[int, ...]:
    """The tokens that end every prompt, back to any id 0."""
    *earlier, asked = chat.question
    one, other = (reversed(chat.encode([*earlier, asked | {"content": text}])) for text in "a7")
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1] != 0, zip(one, other, strict=False))
    return () if chat.is_encoder_decoder else tuple(i for i, _ in shared)[::-1]
