"""Worked examples for the supervised warm start."""

import re

from kit.core.episodes import Row
from kit.data.chat import ChatFormat
from kit.data.columns import named
from kit.data.prompts import Dropped
from kit.data.splits import Prompts
from kit.recipe import Recipe
from kit.rewards.answers import final_gold
from kit.support.errors import UsageError

REPLY = "worked_reply"
HELD_OUT = "held out for evaluation"
_GSM8K_MARKUP = re.compile(r"<<[^<>\n]{0,100}>>|\n####[^\n]*\Z")


def worked_examples(recipe: Recipe, chat: ChatFormat, held_out: list[Row]) -> Prompts:
    """Prompts that each carry a reply in the recipe's layout. None of them is a held-out prompt."""
    stage, layout = recipe.warm_start, recipe.rewards.layout
    assert stage

    def add_reply(row: Row) -> Row:
        column = named(stage.working, [name for name in row if name != "prompt"], "warm_start.working")
        reply = str(row[column] or "").strip()
        if not reply:
            raise Dropped("no worked solution")
        if layout:
            answer = final_gold(row.get("answer")) or final_gold(reply)
            if answer is None:
                raise Dropped("gold has no final answer")
            reply = layout.reply(_GSM8K_MARKUP.sub("", reply).strip(), answer)
            if any(reply.count(marker) != 1 for marker in layout.markers):
                raise Dropped("worked solution holds the layout's tags")
        if chat.count([reply])[0] >= recipe.grpo.max_new_tokens:
            raise Dropped("worked reply longer than grpo.max_new_tokens")
        return row | {REPLY: reply}

    data = (stage.data or recipe.data).replace(held_out=0, held_out_split=None)
    try:
        return Prompts(recipe, chat, data, avoid=held_out, avoided_as=HELD_OUT, finish=add_reply)
    except UsageError as error:
        raise UsageError(f"Warm start: {error}") from error
