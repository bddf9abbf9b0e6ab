"""The rewards that can be proved on a recipe's rows, and the right answer that each should accept."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kit.core.episodes import Row
from kit.data.reply_forms import declared_good, gold_of
from kit.recipe import Bundle, Recipe
from kit.recipe.bundle import Member
from kit.rewards.answers.grading import final_gold
from kit.rewards.base import PART, Reward, question_of
from kit.rewards.builtin.accuracy import correctness
from kit.rewards.builtin.code import code_in
from kit.rewards.builtin.tool_calls import written_gold
from kit.rewards.calling import built_ins, columns_needed, is_built_in
from kit.support.errors import UsageError

# How many rows are proved, by what a score costs.
_COMPARED, _QUERIED, _RUN = 10_000, 256, 64


@dataclass(frozen=True)
class Subject:
    member: Member
    name: str
    measure: str
    """The score to read: the reward's, or one of its parts'."""
    answer: Callable[[Row], str | None]
    rows: int
    is_built_in: bool
    """Whether full marks are known to be 1. For a user's reward they are whatever the gold earns."""
    is_declared: bool
    """Whether `answer` is a whole reply, from `data.good_reply`."""
    compares: bool
    """Whether other rows' golds are to be tried, as wrong answers."""
    is_alone: bool
    """Whether every reward that could score the task is a subject."""
    idle: Callable[[Row], Sequence[str]] = lambda row: ()

    @property
    def is_sure(self) -> bool:
        """Whether a user's reward is known to be at fault when it rejects the answer."""
        return self.is_declared and self.compares and self.is_alone


def subjects_of(recipe: Recipe, rows: Sequence[Row]) -> list[Subject]:
    """The rewards that score the task. Left out: those for form, judges, and users' own that need real episodes."""
    metric = recipe.eval.metric or ""
    measured = metric.partition(PART)[0]
    members = [member for member in recipe.rewards if member.weight > 0 or member.name == measured]
    parts = built_ins(member.function for member in members)
    tasks = [part for part in parts if part.is_task and not part.parts]
    tasks += [correctness()] * any(part.gold == "final" for part in parts)
    own = [member for member in members if not is_built_in(member.function)]
    has_judge, is_declared = any(part.is_judge for part in parts), recipe.data.good_reply is not None

    # One reply for every row, such as a solver, says little of each, and may be slow to score.
    is_one_reply = len({_declared(recipe, row) for row in rows}) == 1

    subjects = [_built_in(task, recipe, is_alone=not (own or has_judge)) for task in tasks]
    for member in [] if recipe.is_multi_turn else own:
        needed = columns_needed(member.function)
        if any(part.is_judge or part.is_task for part in built_ins([member.function])):
            continue
        if "answer" in needed or (is_declared and (needed or member.name == measured)):
            subjects.append(
                Subject(
                    member,
                    member.name,
                    metric if member.name == measured else member.name,
                    functools.partial(_declared, recipe) if is_declared else _gold,
                    len(rows) if is_one_reply and "answer" not in needed else _RUN,
                    is_built_in=False,
                    is_declared=is_declared,
                    compares="answer" in needed,
                    is_alone=not has_judge,
                )
            )
    columns = {name for row in rows for name in row}
    return [subject for subject in subjects if columns_needed(subject.member.function) <= columns]


def _built_in(reward: Reward, recipe: Recipe, is_alone: bool) -> Subject:
    is_final, is_declared = reward.gold == "final", recipe.data.good_reply is not None and not reward.gold
    answer: Callable[[Row], str | None] = reward.good_reply or (lambda row: None)
    if is_final:
        answer = _final
    elif reward.__name__ == "tool_call":
        answer = written_gold
    elif is_declared:
        answer = functools.partial(_declared, recipe)
    elif not reward.gold:
        answer = functools.partial(_unshown, answer)
    count = _RUN if reward.waits and not is_final else _QUERIED if "timeout" in reward.options else _COMPARED
    (member,) = Bundle([reward])
    compares = not is_final  # two formulas would go to the algebra, which is slow and has its own tests
    return Subject(
        member, member.name, member.name, answer, count, True, is_declared, compares, is_alone, reward.idle_replies
    )


def _declared(recipe: Recipe, row: Row) -> str | None:
    try:
        return declared_good(recipe, row)
    except UsageError:  # the check reports it
        return None


def _unshown(solution_of: Callable[[Row], str | None], row: Row) -> str | None:
    """A row's reference solution. Code that the prompt shows is there to be mended or finished, and is not one."""
    solution = solution_of(row)
    return None if solution and code_in(solution).strip() in question_of(row["prompt"]) else solution


def _gold(row: Row) -> str | None:
    return None if row.get("answer") in (None, "", []) else gold_of(row, wants_final=False)


def _final(row: Row) -> str | None:
    return final_gold(row.get("answer"))
