"""Ready-made sets of rewards. Each carries the layout that yields its system prompt."""

from collections.abc import Sequence

from kit.recipe import Bundle, Layout
from kit.rewards.builtin import accuracy, formats, text_metrics

__all__ = ["aha", "correctness", "format", "r1"]


def format(tags: Sequence[str] = Layout().tags) -> Bundle:
    """Strict, soft and partial credit for a layout."""
    graded = (formats.strict_format, formats.soft_format, formats.tag_count)
    return Bundle([(reward(tags), 0.5) for reward in graded], Layout(tags))


def aha() -> Bundle:
    """The aha bundle: reason, answer, then think again."""
    layout = Layout(
        ["reasoning", "answer", "aha"],
        openings={"aha": "No no no, this is my real answer:"},
        instruction='Say "aha" exactly once in your reasoning.',
    )
    members = [formats.aha(), formats.strict_format(layout.tags), formats.soft_format(["reasoning"])]
    return Bundle([(reward, 0.5) for reward in members], layout)


def correctness() -> Bundle:
    """The format bundle, a whole number, and most of all the right one."""
    return format() + [(accuracy.integer(), 0.5), (accuracy.correctness(), 2.0)]  # noqa: RUF005


def r1(max_length: int = 1024) -> Bundle:
    """The R1 bundle: right, well formed, brief when right, not repetitive. Set `max_length` to grpo.max_new_tokens."""
    layout = Layout(["think", "answer"])
    members = [
        accuracy.correctness(),
        formats.strict_format(layout.tags),
        accuracy.cosine(max_length),
        text_metrics.repetition(),
    ]
    return Bundle(members, layout)
