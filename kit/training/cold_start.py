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
COLD, _REAL_SHARE, _WARM = 0.8, 0.2, 0.1  # shares of the groups that tie at the bottom
_HARDLY_ANY = 1 / 8  # of the groups, that vary
_FIRST_GAP, _GAP_GROWTH = 15, 5  # steps
_PATIENCE = 3  # probes
_MOST_MISSES = 1000  # rows in a row


def probe_of(groups: Sequence[Group], recipe: Recipe, top: float, step: int = 0) -> ProbeRecord:
    """Count the groups at the bottom by the task's own score, which a format or length reward cannot hide."""
    scores = task_scores(groups, recipe)
    count = sum(is_at_bottom(group, own, top) for group, own in zip(groups, scores, strict=True))
    score = mean(s or 0 for g in scores for s in g) or 0
    return ProbeRecord(step=step, groups=len(groups), at_bottom=count, score=score, varied=sum(map(varies, scores)))


def is_at_bottom(group: Group, scores: Sequence[float | None], top: float) -> bool:
    if given := [score for score in scores if score is not None]:
        return not varies(given) and given[0] < top - ROUNDING
    return any(episode.faults for episode in group.episodes)  # replies that broke the reward, and not its abstention


def is_cold(probe: ProbeRecord) -> bool:
    """Whether the model nearly always fails, or is sure of itself and often wrong, as with one label for all."""
    is_sure = probe.varied is not None and probe.varied <= _HARDLY_ANY * probe.groups
    return probe.at_bottom >= COLD * probe.groups or (is_sure and probe.at_bottom > _REAL_SHARE * probe.groups)


def is_probe_due(step: int) -> bool:
    """After 15, 35, 60, 90... steps, so that probes take ever less of the time."""
    steps = itertools.accumulate(itertools.count(_FIRST_GAP, _GAP_GROWTH))
    return step == next(due for due in steps if due >= step)


def why_enough(probes: Sequence[ProbeRecord]) -> str | None:
    """Why teaching should end after these probes. A flat stretch before it takes hold is no plateau."""
    if probes and probes[-1].at_bottom <= _WARM * probes[-1].groups:
        return "few groups still tie at the bottom"
    earlier, latest = probes[:-_PATIENCE], probes[-_PATIENCE:]
    taught = [probe.score for probe in earlier if _has_taken_hold(probes[0], probe)]
    if taught and max(probe.score for probe in latest) <= max(taught):
        return f"{_PATIENCE} probes in a row did not improve"
    return None


def _has_taken_hold(first: ProbeRecord, probe: ProbeRecord) -> bool:
    """A model that has learnt all it can may be sure and often wrong again, but less often than at first."""
    return not is_cold(probe) or first.at_bottom / first.groups - probe.at_bottom / probe.groups > _REAL_SHARE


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
