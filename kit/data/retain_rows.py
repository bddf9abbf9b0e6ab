"""The rows that forgetting is measured on: the shipped general prompts, or those of `eval.retain`.

general_prompts.jsonl is model-written. A reply to one of its rows is right if it holds the row's `pattern`.
"""

import itertools
import json
from pathlib import Path

from kit.core.episodes import Row
from kit.data.usable_rows import UsableRows
from kit.recipe import GRPO, Data, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.support.errors import UsageError

GENERAL_ROWS, MOST_OWN_ROWS = 64, 256
SHORT_REPLY, LONG_REPLY = 16, 256  # tokens: for a general prompt; and for a user's row, or a second try
_FOR_A_TEMPLATE_THAT_NEEDS_ONE = {"role": "system", "content": "You are a helpful assistant."}


def retain_rows(recipe: Recipe, chat: ChatFormat) -> tuple[list[Row], list[str]]:
    """The rows, with nothing of the task's in their prompts; and warnings about them."""
    if isinstance(data := recipe.eval.retain, Data):
        try:
            return _own_rows(recipe, data, chat)
        except UsageError as error:
            raise UsageError(f"eval.retain: {error} It takes a Data(...) too, with those fields.") from error
    if not data:
        return [], []
    system = [_FOR_A_TEMPLATE_THAT_NEEDS_ONE] * (len(chat.question) > 1)
    rows = map(json.loads, Path(__file__).with_name("general_prompts.jsonl").read_bytes().splitlines())
    return [row | {"prompt": [*system, {"role": "user", "content": row["prompt"]}]} for row in rows], []


def _own_rows(recipe: Recipe, data: Data, chat: ChatFormat) -> tuple[list[Row], list[str]]:
    data, grpo = data.replace(image=False), GRPO(max_prompt_tokens=recipe.grpo.max_prompt_tokens)
    plain = Recipe(model=recipe.model, data=data, rewards=[lambda completion: None], grpo=grpo)
    source = UsableRows(plain, chat, data, lambda row: {"prompt": row["prompt"], "answer": row.get("answer")})
    rows = list(itertools.islice(source.training(), MOST_OWN_ROWS + 1))
    if not rows:
        raise UsageError(f"No row is usable. Dropped: {source.losses()}")
    warnings = [f"eval.retain has rows that are dropped: {source.losses()}"] if source.dropped else []
    if len(rows) > MOST_OWN_ROWS:
        warnings.append(f"Only the first {MOST_OWN_ROWS} rows of eval.retain are used.")
    return rows[:MOST_OWN_ROWS], warnings
