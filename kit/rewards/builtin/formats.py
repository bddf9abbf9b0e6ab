"""Rewards for the shape of a reply."""

import re
from collections.abc import Sequence

from kit.recipe import Layout
from kit.rendering.tags import Block, blocks
from kit.rewards.base import Reward, each_text

_DEFAULT_TAGS = Layout().tags
_TRAILING_COST = 0.001  # for each character after the last block
_MOST_TRAILING_COST = 0.1
_AHA = re.compile(r"\baha\b", re.IGNORECASE)


def strict_format(tags: Sequence[str] = _DEFAULT_TAGS) -> Reward:
    """1 when the reply is exactly these blocks, filled and in order, with only white space around them."""
    layout = Layout(tags)

    def score(text: str) -> bool:
        if any(text.count(marker) != 1 for marker in layout.markers):
            return False
        found = _in_order(text, layout)
        gaps = zip([0, *(block.end for block in found)], [*(block.start for block in found), None], strict=True)
        return bool(found) and not any(text[start:end].strip() for start, end in gaps)

    return Reward("strict_format", each_text(score), {"tags": layout.tags})


def soft_format(tags: Sequence[str] = _DEFAULT_TAGS) -> Reward:
    """1 when the reply holds these blocks, filled and in order, whatever is around them."""
    layout = Layout(tags)
    return Reward("soft_format", each_text(lambda text: bool(_in_order(text, layout))), {"tags": layout.tags})


def tag_count(tags: Sequence[str] = _DEFAULT_TAGS) -> Reward:
    """An equal share for each tag that occurs exactly once, less up to 0.1 for text after the last."""
    layout = Layout(tags)

    def score(text: str) -> float:
        share = sum(text.count(marker) == 1 for marker in layout.markers) / len(layout.markers)
        _, found, trailing = text.rpartition(layout.markers[-1])
        cost = min(_TRAILING_COST * len(trailing.strip()), _MOST_TRAILING_COST) if found else 0
        return max(share - cost, 0)

    return Reward("tag_count", each_text(score), {"tags": layout.tags})


def aha() -> Reward:
    """1 for one filled aha block, and the word "aha" exactly once more beside its two tags."""
    layout = Layout(["aha"])

    def score(text: str) -> bool:
        has_block = text.count("<aha>") == text.count("</aha>") == 1 and _in_order(text, layout)
        return bool(has_block) and len(_AHA.findall(text)) == 3

    return Reward("aha", each_text(score))


def _in_order(text: str, layout: Layout) -> list[Block]:
    """One filled block for each tag, or nothing."""
    found: list[Block] = []
    for tag in layout.tags:
        block = next((b for b in blocks(text, tag, found[-1].end if found else 0) if b.is_filled), None)
        if block is None:
            return []
        found.append(block)
    return found
