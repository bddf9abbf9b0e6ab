"""Worked examples for the supervised warm start."""

import contextlib
import functools
from collections.abc import Sequence

from kit.core.episodes import Episode, Row
from kit.data.conversations import REPLY, TURNS, as_conversations, before_the_first_reply, episode_of
from kit.data.lessons import SOLUTION, TRIED_ROWS, Lesson, NoLesson, lesson_for, unstarted, without_markup
from kit.data.mapping.columns import cell, first_of, path_named
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.splits import Prompts
from kit.recipe import Bundle, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.rewards.answers.grading import final_gold
from kit.support.errors import Dropped, UsageError

HELD_OUT = "held out for evaluation"
_ROWS_FOR_A_LESSON = 200


class _NoWorking(Exception):
    """The rows have no worked solutions."""


def worked_examples(recipe: Recipe, chat: ChatFormat, held_out: list[Row], tasks: Sequence[Row] = ()) -> Prompts:
    """Prompts that each carry a reply in the recipe's layout. None is held out, or opens on one of the `tasks`."""
    stage, layout = recipe.fixed_warm_start, recipe.rewards.layout
    assert stage
    data = stage.data or recipe.data
    data = data.replace(held_out=0, held_out_split=None, held_out_source=None)
    tool_format = ToolFormat(chat)

    def check_turns(row: Row) -> Row:
        if not row[TURNS]:
            raise Dropped("no worked solution")
        episode = episode_of(row, tool_format)
        if len(episode.completion_ids) > recipe.grpo.max_new_tokens:
            raise Dropped("worked reply longer than grpo.max_new_tokens")
        return row | {REPLY: episode.text}

    def add_reply(row: Row) -> Row:
        if stage.working == SOLUTION and not first_of([SOLUTION], [row]):
            raise _NoWorking
        column = path_named(stage.working, [{k: v for k, v in row.items() if k != "prompt"}], "warm_start.working")
        reply = str(cell(row, column) or "").strip()
        if not reply:
            raise Dropped("no worked solution")
        if layout:
            answer = final_gold(row.get("answer")) or final_gold(reply)
            if answer is None:
                raise Dropped("gold has no final answer")
            reply = layout.reply(without_markup(reply), answer)
            if any(reply.count(marker) != 1 for marker in layout.markers):
                raise Dropped("worked solution holds the layout's tags")
        if chat.count([reply])[0] >= recipe.grpo.max_new_tokens:
            raise Dropped("worked reply longer than grpo.max_new_tokens")
        return unstarted(row) | {REPLY: reply}

    def add_gold(lesson: Lesson, row: Row) -> Row:
        if not (example := lesson.example(row)):
            raise Dropped("no gold, or one longer than grpo.max_new_tokens")
        return example

    read = functools.partial(Prompts, avoided_as=HELD_OUT, avoid_tasks=tasks)
    try:
        if conversations := as_conversations(data, stage.working):
            skipped = 2 * bool(recipe.data.example) + 1  # the system prompt and the example are not the row's
            avoid = [_to_the_first_reply(row, skipped) for row in held_out]
            # A conversation is whole without a gold, whatever the rewards need.
            goldless = recipe.replace({"rewards": Bundle([lambda completion: None], layout), "eval.metric": None})
            return read(goldless, chat, conversations, avoid=avoid, finish=check_turns)
        avoid = list(map(unstarted, held_out))
        with contextlib.suppress(_NoWorking):
            return read(recipe, chat, data, avoid=avoid, finish=add_reply)
        head = data.replace(limit=min(data.limit or _ROWS_FOR_A_LESSON, _ROWS_FOR_A_LESSON))
        lesson = lesson_for(recipe, chat, Prompts(recipe, chat, head).first(TRIED_ROWS))
        return read(recipe, chat, data, avoid=avoid, finish=functools.partial(add_gold, lesson))
    except NoLesson as error:
        raise UsageError(
            f"Warm start: there is no column {SOLUTION!r} (see warm_start.working), and {error}."
        ) from error
    except UsageError as error:
        raise UsageError(f"Warm start: {error}") from error


def notes_on(examples: Prompts) -> list[str]:
    dropped = [f"{count:,} dropped: {why}." for why, count in examples.dropped.items() if why != HELD_OUT]
    return [f"Warm start: {note}" for note in [*examples.warnings, *dropped]]


def demonstration(row: Row, chat: ChatFormat, tool_format: ToolFormat) -> Episode:
    """A worked example as the episode that a model would have written, with an advantage of 1."""
    if TURNS in row:
        return episode_of(row, tool_format).with_advantage(1.0)
    ids = chat.encode_reply(row[REPLY], chat.opening_of(row["prompt"]))
    episode = tool_format.begin(row["prompt"], row.get(TOOL_SCHEMAS))
    turn = {"role": "assistant", "content": row[REPLY]}
    return episode.with_model_turn(ids, [0.0] * len(ids), turn).ended("finished").with_advantage(1.0)


def _to_the_first_reply(row: Row, skipped: int) -> Row:
    return row | {"prompt": row["prompt"][:skipped] + before_the_first_reply(row["prompt"][skipped:])}
