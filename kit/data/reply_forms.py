"""The form of reply that a prompt asks for, and the answer that belongs in it."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.columns import named
from kit.recipe import Layout, Recipe
from kit.recipe.layout import TAG_NAME
from kit.rendering.tags import blocks
from kit.rewards.answers.grading import final_gold
from kit.rewards.base import question_of
from kit.rewards.calling import built_ins
from kit.support.errors import UsageError, one_line

_NO_GOLD = "42"

Writer = Callable[[str, str], str]
"""From the working and the answer to a whole reply."""


@dataclass(frozen=True)
class Form:
    """The form of reply that a prompt asks for."""

    writers: list[Writer]
    layout: Layout | None = None
    template: str = ""
    is_shown: bool = True
    """False when nothing in the prompt says what a reply looks like."""
    is_declared: bool = False
    """True of a bundle's or a built-in reward's layout; False of a form that was read off the prompt."""


def form_of(recipe: Recipe, rows: Sequence[Row]) -> Form:
    texts = [turn["content"] for turn in rows[0]["prompt"]]
    instructions = "\n".join(texts)
    layout = recipe.rewards.layout
    if layout and layout.template in instructions:
        return Form([layout.reply], layout, layout.template, is_declared=True)
    system = texts[0] if rows[0]["prompt"][0]["role"] == "system" else ""
    for text in [system, recipe.data.template or "", question_of(rows[0]["prompt"])]:
        form = _form_shown_in(text)
        # Tags that differ from row to row belong to the questions.
        if form and all(any(form.template in turn["content"] for turn in row["prompt"]) for row in rows):
            return form
    tagged = [reward.options["tags"] for reward in built_ins(recipe.rewards.functions) if "tags" in reward.options]
    layout = layout or (Layout(max(tagged, key=len)) if tagged else None)
    if layout:
        is_shown = all(f"<{tag}>" in instructions for tag in layout.tags)
        return Form([layout.reply], layout, layout.template, is_shown, is_declared=True)
    boxed: Writer = lambda working, answer: f"{working}\nThe answer is \\boxed{{{answer}}}."  # noqa: E731
    hashed: Writer = lambda working, answer: f"{working}\n#### {answer}"  # noqa: E731
    if "\\boxed" in instructions or "####" in instructions:
        return Form([boxed if "\\boxed" in instructions else hashed])
    plain: list[Writer] = [lambda _, answer: answer, boxed, hashed]
    plain += [lambda working, answer: f"{working}\nAnswer: {answer}", lambda _, answer: f"<answer>{answer}</answer>"]
    return Form(plain, is_shown=False)


def declared_good(recipe: Recipe, row: Row) -> str | None:
    """The good reply that `data.good_reply` gives for a row."""
    source = recipe.data.good_reply
    if source is None:
        return None
    if isinstance(source, str):
        column = "answer" if source == recipe.data.answer and source not in row else source
        reply = row[named(column, [name for name in row if name != "prompt"], "data.good_reply")]
    else:
        try:
            reply = source(copy.deepcopy(row) | {"prompt": question_of(row["prompt"])})
        except Exception as error:
            raise UsageError(
                f"data.good_reply failed with {one_line(error)}. It gets a row with: {', '.join(row)}."
            ) from None
    return None if reply is None else as_text(reply) or None


def known_answer(recipe: Recipe, row: Row) -> str | None:
    """An answer that a built-in reward for the task gives full marks."""
    answers = (reward.good_reply(row) for reward in built_ins(recipe.rewards.functions) if reward.good_reply)
    return next(filter(None, answers), None)


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)


def _form_shown_in(text: str) -> Form | None:
    """The reply form of a prompt that shows its tags: the last pair of each, spaced as they are there."""
    tags = dict.fromkeys(re.findall(f"</({TAG_NAME})>", text))
    shown = sorted((found[-1], tag) for tag in tags if (found := list(blocks(text, tag))))
    shown = [(block, tag) for block, tag in shown if not any(o.start < block.start < o.end for o, _ in shown)]
    if not shown:
        return None
    openings = {tag: block.content.partition("...")[0].strip() for block, tag in shown if "..." in block.content}
    layout = Layout([tag for _, tag in shown], openings)

    def write(working: str, answer: str) -> str:
        reply, position, filled = "", shown[0][0].start, layout.reply(working, answer)
        for block, tag in shown:
            gap = text[position : block.start]
            margin = "\n" if block.content.startswith("\n") else ""
            content = next(blocks(filled, tag)).content.strip()
            reply += f"{'' if not gap else gap if gap.isspace() else chr(10)}<{tag}>{margin}{content}{margin}</{tag}>"
            position = block.end
        return reply

    return Form([write], layout, text[shown[0][0].start : shown[-1][0].end])


def gold_of(row: Row, wants_final: bool) -> str:
    gold = row.get("answer")
    if gold is None or gold == "":
        return _NO_GOLD
    whole = as_text(gold[0] if isinstance(gold, list) and gold else gold)
    return (final_gold(gold) or whole) if wants_final or "####" in whole or "\\boxed" in whole else whole


def wrong_answer(answer: str) -> str:
    return str(int(answer) + 137) if re.fullmatch(r"-?[0-9]{1,15}", answer) else "97531"
