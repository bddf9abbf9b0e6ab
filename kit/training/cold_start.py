"""The rules of `warm_start="auto"`: when a start is cold, when to probe again, and when to stop teaching."""

import itertools
from collections.abc import Iterator, Sequence

from kit.core.episodes import ROUNDING, Group, Row, varies
from kit.core.ranks import Ranks
from kit.data.lessons import Lesson, NoLesson
from kit.data.splits import Prompts
from kit.recipe import Recipe
from kit.rewards.marks import task_scores
from kit.rewards.scoring import mean
from kit.runs.records import ProbeRecord

FIRST_GROUPS, LATER_GROUPS = 16, 40
COLD, _WARM = 0.8, 0.1  # shares of the groups that tie at the bottom
_FIRST_GAP, _GAP_GROWTH = 15, 5  # steps
_PATIENCE = 3  # probes
_MOST_MISSES = 1000  # rows in a row


def probe_of(groups: Sequence[Group], recipe: Recipe, top: float, step: int = 0) -> ProbeRecord:
    """Count the groups at the bottom by the task's own score, which a format or length reward cannot hide."""
    scores = task_scores(groups, recipe)
    count = sum(is_at_bottom(group, own, top) for group, own in zip(groups, scores, strict=True))
    return ProbeRecord(
        step=step, groups=len(groups), at_bottom=count, score=mean(s or 0 for g in scores for s in g) or 0
    )


def is_at_bottom(group: Group, scores: Sequence[float | None], top: float) -> bool:
    if given := [score for score in scores if score is not None]:
        return not varies(given) and given[0] < top - ROUNDING
    return any(episode.faults for episode in group.episodes)  # replies that broke the reward, and not its abstention


def is_cold(probe: ProbeRecord) -> bool:
    return probe.at_bottom >= COLD * probe.groups


def is_probe_due(step: int) -> bool:
    """After 15, 35, 60, 90... steps, so that probes take ever less of the time."""
    steps = itertools.accumulate(itertools.count(_FIRST_GAP, _GAP_GROWTH))
    return step == next(due for due in steps if due >= step)


def why_enough(probes: Sequence[ProbeRecord]) -> str | None:
    """Why teaching should end after these probes. A flat stretch while the start is still cold is no plateau."""
    if probes and probes[-1].at_bottom <= _WARM * probes[-1].groups:
        return "few groups still tie at the bottom"
    earlier, latest = probes[:-_PATIENCE], probes[-_PATIENCE:]
    if not all(map(is_cold, earlier)) and max(p.score for p in latest) <= max(p.score for p in earlier):
        return f"{_PATIENCE} probes in a row did not improve"
    return None


def training_rows(prompts: Prompts, start: int = 0) -> Iterator[Row]:
    """Training rows without end. A generator gives those that have been read, since GRPO's must not move on."""
    if prompts.training_size:
        return prompts.stream(start)
    return itertools.islice(itertools.cycle(prompts.first(2**31)), start, None)


def taught_batches(
    lesson: Lesson, prompts: Prompts, size: int, drawn: int, ranks: Ranks
) -> Iterator[tuple[list[Row], int]]:
    """Batches of the examples that earn the reward, for `supervised_steps`. The probes' rows come last."""
    rows = training_rows(prompts, LATER_GROUPS + drawn)
    while True:
        batch: list[Row] = []
        began = drawn
        while missing := size - len(batch):
            if drawn - began > _MOST_MISSES:
                raise NoLesson(f"{_MOST_MISSES:,} {lesson.source} in a row gave no batch that earns the reward")
            earned = lesson.earning(list(itertools.islice(rows, missing)))
            batch += ranks.broadcast([marked.example for marked in earned if marked])  # a reward may be noisy
            drawn += missing
        yield batch, drawn
