"""Lessons: a row's worked solution or gold, written as a reply that the recipe's rewards give full marks."""

import functools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kit.core.episodes import ROUNDING, Episode, Group, Row
from kit.data.conversations import REPLY
from kit.data.mapping.columns import cell, first_of
from kit.data.reply_forms import Writer, as_text, declared_good, form_of, gold_of, known_answer, wrong_answer
from kit.recipe import Bundle, Recipe
from kit.recipe.bundle import Member
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import Batch
from kit.rewards.calling import built_ins
from kit.rewards.marks import full_marks, task_scores
from kit.rewards.scoring import Scorer, total
from kit.support.errors import UsageError
from kit.support.text import quoted

SOLUTION = "solution"
TRIED_ROWS = 8
_ENOUGH = 0.75  # of them, whose replies must earn the reward
_HEADROOM = 1.5  # for the rows that were not tried
_GSM8K_MARKUP = re.compile(r"<<[^<>\n]{0,100}>>|\n####[^\n]*\Z")


class NoLesson(UsageError):
    """The rows have nothing that a warm start could teach. Its message is a clause that says why."""


class NoRoom(NoLesson):
    """The rows have replies that earn the reward, and grpo.max_new_tokens is too low for them."""


class Marked(NamedTuple):
    example: Row
    score: float
    """On the task."""
    reward: float


@dataclass(frozen=True)
class Lesson:
    """One way to write each row's reply."""

    recipe: Recipe
    chat: ChatFormat
    source: str
    """What it teaches, in words."""
    write: Callable[[Row], str | None]
    write_wrong: Callable[[Row], str | None] = lambda row: ""
    must_fit: bool = True

    def example(self, row: Row) -> Row | None:
        """The row with its reply. None where it has none that fits grpo.max_new_tokens."""
        try:
            reply = self.write(row)
        except UsageError:  # data.good_reply fails on it
            return None
        fits = reply and (not self.must_fit or self.chat.count([reply])[0] < self.recipe.grpo.max_new_tokens)
        return unstarted(row) | {REPLY: reply} if fits else None

    def earning(self, rows: Sequence[Row]) -> list[Marked | None]:
        """Each row's example, if it gets full marks and the rewards prefer it to a wrong answer."""
        examples = {i: example for i, row in enumerate(rows) if (example := self.example(row))}
        if not examples:
            return [None] * len(rows)
        groups = self._scored(
            [(unstarted(rows[i]), [e[REPLY], self.write_wrong(rows[i]) or ""]) for i, e in examples.items()]
        )
        top, earned = full_marks(self.recipe, [group.row for group in groups]), {}
        for i, group, (right, wrong) in zip(examples, groups, task_scores(groups, self.recipe), strict=True):
            ours, theirs = (total(self._scorer.bundle, episode.scores) for episode in group.episodes)
            if right is not None and (right > top - ROUNDING if top else right > (wrong or 0)) and ours > theirs:
                earned[i] = Marked(examples[i], right, ours)
        return [earned.get(i) for i in range(len(rows))]

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(Bundle(_without_judges(self.recipe)), self.recipe.grpo.reward_timeout)

    def _scored(self, replies: Sequence[tuple[Row, list[str]]]) -> list[Group]:
        """As the rewards would see these replies from the model."""
        rows = [row for row, texts in replies for _ in texts]
        episodes = [self._written(row, text) for row, texts in replies for text in texts]
        results = self._scorer(Batch.of(rows, [e.text for e in episodes], [e.completion_ids for e in episodes]))
        scored = (episode.with_scores(*result) for episode, result in zip(episodes, results, strict=True))
        return [Group(row, [next(scored) for _ in texts]) for row, texts in replies]

    def _written(self, row: Row, text: str) -> Episode:
        opening = self.chat.opening_of(row["prompt"])
        ids = self.chat.encode_reply(text, opening) if self.chat.backend else self.chat.rough_ids(text)
        seen = self.chat.decode(ids, opening) if self.chat.backend else text
        return Episode([]).with_model_turn(ids, [0.0] * len(ids), {"role": "assistant", "content": seen})


def lesson_for(recipe: Recipe, chat: ChatFormat, rows: Sequence[Row]) -> Lesson:
    """The first of the worked solutions, `data.good_reply` and the golds that earns the reward, in its best form."""
    if recipe.is_multi_turn:
        raise NoLesson("an episode with tools, an environment or an agent has no one right reply to teach")
    unearned, too_long = [], ""
    for lessons in filter(None, _candidates(recipe, chat, rows)):
        first = lessons[0]
        if not (written := [row for row in rows if first.write(row)]):
            continue
        if not _without_judges(recipe):
            raise NoLesson(f"only a judge could tell whether the {first.source} earn the reward")
        if best := _best_of(lessons, written):
            return best
        if best := _best_of([replace(each, must_fit=False) for each in lessons if _overruns(each, written)], written):
            longest = _longest(best, written)
            too_long = (
                f"the {first.source} take up to {longest:,} tokens as replies, and with a token to end on that is "
                f"longer than grpo.max_new_tokens, {recipe.grpo.max_new_tokens:,}; "
                f"set grpo.max_new_tokens={16 * math.ceil(_HEADROOM * longest / 16)}"
            )
        else:
            shown = quoted(first.write(written[0]), 80)
            unearned.append(f"the {first.source} do not earn the reward as replies, such as {shown}")
    if too_long:
        raise NoRoom(too_long)
    if unearned:
        raise NoLesson(f"{', and '.join(unearned)}; give a reply that does in data.good_reply")
    raise NoLesson("the rows have no golds or worked solutions, and there is no data.good_reply")


def usual_marks(lesson: Lesson, rows: Sequence[Row]) -> float:
    """The score that counts as the top: the least that the lesson's replies get."""
    return min((marked.score for marked in lesson.earning(rows) if marked), default=1.0)


def without_markup(solution: str) -> str:
    return _GSM8K_MARKUP.sub("", solution).strip()


def unstarted(row: Row) -> Row:
    """A row without a reply that its prompt begins: a worked reply is whole, and follows no other's start."""
    is_started = row["prompt"][-1]["role"] == "assistant"
    return row | {"prompt": row["prompt"][:-1]} if is_started else row


def _best_of(lessons: Sequence[Lesson], rows: Sequence[Row]) -> Lesson | None:
    """The lesson that earns the most, if enough of its replies earn the reward."""
    worths = [_worth(lesson, rows) for lesson in lessons]
    return lessons[worths.index(max(worths))] if worths and max(worths)[0] >= _ENOUGH else None


def _longest(lesson: Lesson, rows: Sequence[Row]) -> int:
    return max(lesson.chat.count([lesson.write(row) or "" for row in rows]))


def _overruns(lesson: Lesson, rows: Sequence[Row]) -> bool:
    return _longest(lesson, rows) >= lesson.recipe.grpo.max_new_tokens


def _worth(lesson: Lesson, rows: Sequence[Row]) -> tuple[float, float]:
    """The share of the rows whose replies earn the reward, and their mean total."""
    rewards = [marked.reward for marked in lesson.earning(rows) if marked]
    return len(rewards) / len(rows), statistics.fmean(rewards or [0.0])


def _candidates(recipe: Recipe, chat: ChatFormat, rows: Sequence[Row]) -> Iterator[list[Lesson]]:
    """For each source of replies, the ways to write them, plainest first."""
    form, column = form_of(recipe, rows), first_of([SOLUTION], rows)
    wants_final = any(reward.gold == "final" for reward in built_ins(recipe.rewards.functions))

    def solution(row: Row) -> str | None:
        return text.strip() if isinstance(text := cell(row, column), str) else None

    def gold(row: Row) -> str | None:
        known = None if wants_final else known_answer(recipe, row)
        return known or (None if row.get("answer") in (None, "", []) else gold_of(row, wants_final))

    def whole_list(row: Row) -> str | None:  # a list may be the answer, and not a choice of answers
        return as_text(row["answer"]) if isinstance(row.get("answer"), list) else None

    def lesson(writer: Writer, answer_of: Callable[[Row], str | None], is_worked: bool = False) -> Lesson:
        def write(row: Row, is_right: bool = True) -> str | None:
            answer, working = answer_of(row), solution(row)
            if not answer or (is_worked and not working):
                return None
            answer = answer if is_right else wrong_answer(answer)
            if is_worked and is_right:
                return writer(without_markup(working or ""), answer)
            return writer(f"The answer is {answer}." if form.layout else "", answer).strip()

        source = "worked solutions" if is_worked else "golds"
        return Lesson(recipe, chat, source, write, functools.partial(write, is_right=False))

    as_given = [] if form.layout else [Lesson(recipe, chat, "worked solutions", solution)]
    yield as_given + [lesson(writer, gold, is_worked=True) for writer in form.writers if "?" in writer("?", "1")]
    yield [Lesson(recipe, chat, "replies of data.good_reply", functools.partial(declared_good, recipe))]
    yield [lesson(writer, answer_of) for answer_of in (gold, whole_list) for writer in form.writers]


def _without_judges(recipe: Recipe) -> list[Member]:
    """A judge may cost money for each reply."""
    return [member for member in recipe.rewards if not any(r.is_judge for r in built_ins([member.function]))]
