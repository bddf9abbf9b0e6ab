"""The objective: from scored groups to an advantage for each token, and the loss that those go into.

    A = (reward - group mean) / (std + 1e-4)      or the recipe's `advantage`, or GDPO's
        + c (log p_teacher - log p_old)           for each token that a teacher grades
    r = p / p_old                                 p_old is from the batch's first update. gspo: r's geometric mean
    w = min(p_old / p_sampler, 3)                 corrects for the sampler's rounding, and for a token's age

    token loss = -w min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A) + beta KL
         cispo:  -w stop_gradient(min(r, cap)) A log p + beta KL
    KL = min(exp(d) - d - 1, 10), where d = log p_reference - log p

    with teacher.top_k, in place of A's second term: + c sum(q log(q / p) - q + p) over the teacher's top k, q

    loss = the sum over the model's own tokens, over
        dapo, cispo:  the batch's unmasked tokens
        grpo, gspo:   the batch's episodes, times that episode's tokens
        dr_grpo:      the batch's episodes, times max_new_tokens

A Learner has TRL or Unsloth compute a micro-batch's loss, and `share` makes those add up to the batch's.
"""

import math
import numbers
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kit.core.episodes import ROUNDING, Episode, Group
from kit.recipe import GRPO
from kit.recipe.bundle import Member
from kit.recipe.environment import name_of
from kit.rewards.totals import with_faults_last
from kit.support.arguments import plain
from kit.support.errors import UsageError, one_line
from kit.support.text import quoted

_STABILISER = 1e-4  # added to a standard deviation, as in TRL


@dataclass(frozen=True)
class Objective:
    grpo: GRPO
    rewards: Sequence[Member] = ()
    advantage: Callable[[list[float]], Any] | None = None
    is_graded: Callable[[Group], bool] = lambda group: False
    """Whether a teacher grades any of a group's episodes."""

    def with_advantages(self, batch: Sequence[Group]) -> list[Group]:
        """Give every token its episode's advantage. A void episode's is 0, and it has no part in the others'."""
        groups = [[episode for episode in group.episodes if not episode.is_void] for group in batch]
        values = (value if abs(value) > ROUNDING else 0.0 for group in self._advantages(groups) for value in group)
        return [group.map(lambda e: e.with_advantage(0.0 if e.is_void else next(values))) for group in batch]

    def is_tied(self, group: Group) -> bool:
        """Whether selection may drop a group. A screened one is judged as a whole group of such episodes."""
        whole = Group(group.row, (group.episodes * self.grpo.group_size)[: self.grpo.group_size])
        return group.is_tied and self.with_advantages([whole])[0].is_tied and not self.is_graded(group)

    def is_masked(self, episode: Episode) -> bool:
        return episode.is_void or (episode.is_truncated and self.grpo.mask_truncated_completions)

    def contributing(self, episodes: Sequence[Episode], has_other_terms: bool) -> list[Episode]:
        """The episodes that can change the gradient. KL and entropy terms do not vanish with the advantage."""
        keeps_zeros = has_other_terms or not self.grpo.skip_zero_advantage
        return [e for e in episodes if not self.is_masked(e) and (keeps_zeros or e.has_signal)]

    def share(self, micro_batch: Sequence[Episode], batch: Sequence[Episode]) -> float:
        """The loss's normaliser, as a micro-batch's weight. Skipped episodes still count in the batch."""
        if self.grpo.loss_type in ("dapo", "cispo"):
            return sum(e.length for e in micro_batch) / sum(e.length for e in batch if not self.is_masked(e))
        return len(micro_batch) / len(batch)

    def weight(self, segment: Episode, episode: Episode) -> float:
        """A segment's factor on `share`, so that an episode weighs the same however it is split."""
        return segment.length / episode.length if self.grpo.loss_type in ("grpo", "gspo") else 1.0

    def _advantages(self, groups: list[list[Episode]]) -> list[list[float]]:
        totals = [[episode.reward for episode in group] for group in groups]
        if self.advantage:
            return [_called(self.advantage, each) if len(each) > 1 else [0.0] * len(each) for each in totals]
        if self.grpo.multi_objective_aggregation == "normalize_then_sum":
            return self._gdpo(groups)
        shared = {"none": 1.0, "batch": _spread(*totals), "group": None}[self.grpo.reward_scaling]
        return [_centred(each, shared or _spread(each)) for each in totals]

    def _gdpo(self, groups: list[list[Episode]]) -> list[list[float]]:
        """GDPO as in TRL: standardise each reward in its group, sum by weight, and divide by the batch's std."""
        sums, counted = [], []
        for group in groups:
            totals, scored = [0.0] * len(group), {i for i, episode in enumerate(group) if episode.faults}
            for name, _, weight in self.rewards:
                scores = {i: score for i, episode in enumerate(group) if (score := episode.scores[name]) is not None}
                values = list(scores.values())
                for i, value in zip(scores, _centred(values, _spread(values)), strict=True):
                    totals[i] += weight * value
                scored.update(scores)
            sums.append(_centred(with_faults_last(group, totals), 1.0))  # only a fault moves the mean from 0
            counted += [sums[-1][i] for i in sorted(scored)]  # TRL leaves out a reply on which all abstained
        return list(map(_centred, sums, [_spread(counted)] * len(sums)))


def _centred(values: Sequence[float], spread: float) -> list[float]:
    centre = statistics.fmean(values or [0.0])
    return [(value - centre) / spread if abs(value - centre) > ROUNDING else 0.0 for value in values]


def _spread(*groups: Sequence[float]) -> float:
    values = [value for group in groups for value in group]
    return (statistics.stdev(values) if len(values) > 1 else 0.0) + _STABILISER


def _called(function: Callable[[list[float]], Any], rewards: list[float]) -> list[float]:
    """Call the recipe's `advantage` on one group, and check what it returns."""
    try:
        result = function(list(rewards))
        result = result.tolist() if hasattr(result, "tolist") else result
        values = [plain(value) for value in result] if isinstance(result, Sequence | Iterator) else []
    except Exception as error:
        problem = f"raised {one_line(error)}"
    else:
        if len(values) == len(rewards) and all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values):
            return [float(value) for value in values]
        problem = f"returned {quoted(values or result, 200)}"
    raise UsageError(
        f"The advantage function {name_of(function)}, given the rewards {quoted(rewards, 200)}, {problem}. It must "
        f"return {len(rewards)} finite numbers, one for each reward, even when all are equal or 0. Mend it; if steps "
        "are saved, go on from them in a new run, with --from RUN --checkpoint last."
    )
