"""On-policy distillation: the teacher's log-probability for each token that the student sampled.

The loss adds weight * (log p_teacher - log p_student) to that token's advantage, which descends the reverse KL.
With `teacher.top_k` it is the teacher's likeliest tokens at that place, and the loss holds the forward KL to them.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import compress

from kit.core.episodes import Episode, Group
from kit.data.hints import Hints
from kit.recipe import Recipe
from kit.rewards.marks import failures_in
from kit.support.errors import KitError
from kit.training.objective import Objective
from kit.training.passes import Passes


@dataclass(frozen=True)
class Distillation:
    recipe: Recipe
    hints: Hints
    passes: Passes
    at_work: Callable[[], AbstractContextManager[object]]
    """Inside this, `passes` computes with the teacher's weights."""
    vocabulary: int
    """The smaller of the two models'. The other's is padded further, with tokens that nothing should write."""

    def grades(self, group: Group) -> bool:
        return bool(self._chosen(group))

    def graded(self, batches: Sequence[list[Group]]) -> list[list[Group]]:
        """A fresh round with the teacher's log-probabilities."""
        teacher = self.hints.teacher
        shown: dict[int, list[Episode]] = {}
        for group in (group for batch in batches for group in batch):
            hint = self.hints.ids_of(group.row)
            shown |= {id(e): [self.hints.shown(part, hint) for part in e.segments()] for e in self._chosen(group)}
        if not shown:
            return list(batches)
        with self.at_work():
            known = self.passes.grades([part for parts in shown.values() for part in parts], teacher.top_k)
        if not all(math.isfinite(value) for row in known.values() for value, _ in row):
            raise KitError("The teacher's probabilities are not finite: it overflows on this device. Choose another.")

        def graded(episode: Episode) -> Episode:
            if id(episode) not in shown:
                return episode
            own = (grade for part in shown[id(episode)] for grade in compress(known[id(part)], part.loss_mask))
            grades = [next(own) if is_own else (0.0, []) for is_own in episode.loss_mask]
            tops = [[each for each in top if each[0] < self.vocabulary] for _, top in grades] if teacher.top_k else None
            log_probs = [value for value, _ in grades]
            return replace(episode, teacher_log_probs=log_probs, teacher_top=tops, teacher_weight=teacher.weight)

        return [[group.map(graded) for group in batch] for batch in batches]

    def _chosen(self, group: Group) -> list[Episode]:
        """The episodes to grade. A hint would pull a right reply towards its own wording (arXiv 2604.02288)."""
        teacher, episodes, is_masked = self.hints.teacher, group.episodes, Objective(self.recipe.grpo).is_masked
        if not (teacher.model or self.hints.ids_of(group.row)):
            return []
        if teacher.hint and not self.recipe.is_taught_alone:
            episodes = list(compress(episodes, failures_in(group, self.recipe)))
        return [e for e in episodes if e.length and not is_masked(e) and max(e.completion_ids) < self.vocabulary]


def teacher_kl(episodes: Sequence[Episode], own: Sequence[Sequence[float]]) -> float | None:
    """The reverse KL for each graded token, estimated from the samples. `own` is the student's side of each."""
    gaps = [
        ours - theirs
        for episode, row in zip(episodes, own, strict=True)
        if episode.teacher_log_probs
        for ours, theirs in zip(row, compress(episode.teacher_log_probs, episode.loss_mask), strict=True)
    ]
    return statistics.fmean(gaps) if gaps else None
