"""Worked examples for the supervised warm start."""

import re

from kit.core.episodes import Row
from kit.data.chat import ChatFormat
from kit.data.columns import cell, path_named
from kit.data.questions import is_many
from kit.data.splits import Prompts
from kit.data.turns import Dropped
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
    data = stage.data or recipe.data
    edition = min(data.edition, recipe.data.edition)

    def add_reply(row: Row) -> Row:
        column = path_named(stage.working, [{k: v for k, v in row.items() if k != "prompt"}], "warm_start.working")
        reply = str(cell(row, column) or "").strip()
        if not reply:
            raise Dropped("no worked solution")
        if layout:
            gold = row.get("answer")
            answer = final_gold(None if edition == 1 and is_many(gold) else gold) or final_gold(reply)
            if answer is None:
                raise Dropped("gold has no final answer")
            reply = layout.reply(_GSM8K_MARKUP.sub("", reply).strip(), answer)
            if any(reply.count(marker) != 1 for marker in layout.markers):
                raise Dropped("worked solution holds the layout's tags")
        if chat.count([reply])[0] >= recipe.grpo.max_new_tokens:
            raise Dropped("worked reply longer than grpo.max_new_tokens")
        return _unstarted(row) | {REPLY: reply}

    data = data.replace(held_out=0, held_out_split=None, held_out_source=None, edition=edition)
    avoid = [_unstarted(row) for row in held_out]
    try:
        return Prompts(recipe, chat, data, avoid=avoid, avoided_as=HELD_OUT, finish=add_reply)
    except UsageError as error:
        raise UsageError(f"Warm start: {error}") from error


def _unstarted(row: Row) -> Row:
    """A worked reply is whole, so it does not follow the start of another."""
    is_started = row["prompt"][-1]["role"] == "assistant"
    return row | {"prompt": row["prompt"][:-1]} if is_started else row
