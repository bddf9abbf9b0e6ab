"""`grpo.select="learnable"`: screen each prompt with a few samples, and finish only the groups that vary.

The call that finishes one round's groups screens the next round's prompts, as in SPEED-RL (arXiv 2506.09016).
A prompt waits at most once, so a round has fewer groups where the data has too few prompts that vary.
"""

import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kit.core.episodes import Group, Row
from kit.core.protocols import SamplingParams
from kit.core.sampling_stats import SamplingStats
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.splits import Prompts
from kit.rollouts.collector import Collector, RolloutBatch
from kit.support.errors import NothingToLearn
from kit.training.objective import Objective
from kit.training.progress import Progress, Rest, Selection, Started
from kit.training.rows import Rows

_MOST_TIES_IN_A_ROW = 512
_LEAST_PASSES = 16  # over a small dataset, before everything is taken to tie
_MOST_SCREENED_FOR_ONE = 16  # in one call
_FIRST_REST, _LONGEST_REST = 3, 31  # passes over the data
_MOST_ROUNDS_WAITED = 4  # older samples say little about the policy
_MOST_REMEMBERED = 100_000
_DECAY = 0.7  # the share that varies changes quickly, as the model learns and as tied prompts come to rest


class Learnable:
    def __init__(
        self, prompts: Prompts, collector: Collector, objective: Objective, steps_per_sample: int, progress: Progress
    ) -> None:
        grpo, self._is_tied = objective.grpo, objective.is_tied
        self._collector, self._grpo, self._rows = collector, grpo, Rows(prompts, progress)
        self._round = steps_per_sample * grpo.settled_prompts
        self._longest_wait = _MOST_ROUNDS_WAITED * steps_per_sample * grpo.num_iterations
        size = prompts.training_size or _MOST_TIES_IN_A_ROW
        self._most_ties = min(_LEAST_PASSES * max(size, grpo.group_size), _MOST_TIES_IN_A_ROW)

    def next_round(self, count: int, progress: Progress) -> tuple[RolloutBatch, Progress]:
        held = self._rows.restored(progress.selection.waiting)
        waiting = [screened for screened in held if progress.step - screened.step <= self._longest_wait]
        progress = replace(progress, selection=replace(progress.selection, waiting=waiting))
        stats, ties = SamplingStats(), 0
        discarded: list[Group] = []
        tried, is_exhausted = {_identity(screened.group.row) for screened in waiting}, False
        for call in itertools.count():
            # Screening takes a call of its own only in the first round, and when too few prompts varied.
            waiting = list(progress.selection.waiting)
            is_ready = len(waiting) >= count or ties >= self._most_ties or (is_exhausted and bool(waiting))
            if is_ready and not waiting:
                raise NothingToLearn(self._why_nothing(discarded), discarded)
            finishing = waiting[:count] if is_ready else []
            collected, progress = self._call(finishing, progress, call, may_repeat=is_exhausted and not waiting)
            stats, discarded = stats + collected.stats, [*discarded, *collected.discarded]
            if finishing:
                break
            ties = ties + len(collected.discarded) if len(progress.selection.waiting) == len(waiting) else 0
            seen = {_identity(g.row) for g in [*collected.discarded, *(s.group for s in progress.selection.waiting)]}
            tried, is_exhausted = tried | seen, seen <= tried
        return RolloutBatch(collected.groups, stats, discarded), progress

    def _call(
        self, finishing: Sequence[Started], progress: Progress, call: int, may_repeat: bool
    ) -> tuple[RolloutBatch, Progress]:
        """Finish these, which are the newest that wait, and screen enough others to take their places."""
        grpo, selection = self._grpo, progress.selection
        waiting, rests = list(selection.waiting[len(finishing) :]), dict(selection.rests)
        drawn = self._draw(self._how_many(len(waiting), selection), rests, waiting, may_repeat)

        # They are scored again, since a reward may compare a group's members. An environment has closed by now.
        wanted = [(s.group.map(lambda e: e if e.interaction else e.unscored()), grpo.group_size) for s in finishing]
        wanted += [(Group(row, []), grpo.screening) for _, row in drawn]
        seed = self._collector.ranks.seed_for(grpo.seed, progress.step, call)
        collected = RolloutBatch([], SamplingStats())
        if wanted:
            collected = self._collector.grow(wanted, SamplingParams.of(grpo), seed)

        finished, screened = collected.groups[: len(finishing)], collected.groups[len(finishing) :]
        ties = list(map(self._is_tied, screened))
        for (position, row), group, is_tied in zip(drawn, screened, ties, strict=True):
            rests[_key(row)] = _after_screening(rests.pop(_key(row), Rest()), is_tied)
            if not is_tied and not (may_repeat and any(_identity(s.group.row) == _identity(row) for s in waiting)):
                waiting.insert(0, Started(position, progress.step, group))
        selection = Selection(
            waiting,
            dict(list(rests.items())[-_MOST_REMEMBERED:]),
            screened=_DECAY * selection.screened + len(screened),
            varied=_DECAY * selection.varied + ties.count(False),
        )
        progress = replace(progress, drawn=self._rows.drawn, selection=selection)
        return RolloutBatch(finished, collected.stats, list(itertools.compress(screened, ties))), progress

    def _how_many(self, waiting: int, selection: Selection) -> int:
        """Enough to screen for a whole round to be waiting, with some to spare. The spare ones go on waiting."""
        wanted = self._round + math.sqrt(self._round)
        share = max((selection.varied + 1) / (selection.screened + 2), 1 / _MOST_SCREENED_FOR_ONE)
        return max(math.ceil((wanted - waiting) / share), 0)

    def _draw(
        self, count: int, rests: dict[str, Rest], waiting: Sequence[Started], may_repeat: bool
    ) -> list[tuple[int, Row]]:
        """Up to `count` prompts that neither rest nor wait. One that rests has a pass less left to do.

        Each comes once, unless it `may_repeat`: where all have tied, more screenings in a call save calls.
        """
        drawn: list[tuple[int, Row]] = []
        repeats = Counter({_identity(screened.group.row): 0 for screened in waiting})
        while len(drawn) < count:
            position, row = self._rows.draw()
            rest = rests.get(key := _key(row))
            if (identity := _identity(row)) in repeats:
                repeats[identity] += 1
                if repeats[identity] > _LONGEST_REST + 1:  # every other prompt has had time to wake
                    break
            elif rest and rest.passes:
                rests[key] = rest._replace(passes=rest.passes - 1)
            else:
                drawn.append((position, row))
                if not may_repeat:
                    repeats[identity] = 0
        return drawn

    def _why_nothing(self, tied: Sequence[Group]) -> str:
        rewards = [group.episodes[0].reward for group in tied]
        lowest, highest = f"{min(rewards):g}", f"{max(rewards):g}"
        return (
            f"No prompt is left to learn from: the last {len(tied)} that were screened all tied, over "
            f"{self._grpo.screening} samples each, at a reward of "
            f"{lowest if lowest == highest else f'{lowest} to {highest}'}."
        )


def _after_screening(rest: Rest, is_tied: bool) -> Rest:
    """A prompt that has varied often ties by chance, so its rests grow by one pass where others' double."""
    if not is_tied:
        return Rest(has_varied=True)
    length = min(rest.length + 1 if rest.has_varied else max(2 * rest.length + 1, _FIRST_REST), _LONGEST_REST)
    return Rest(length, length, rest.has_varied)


def _identity(row: Row) -> str:
    """What makes two rows one prompt. An environment's row is another task under each seed."""
    return _digest(row if "seed" in row else [row["prompt"], row.get(TOOL_SCHEMAS)])


def _key(row: Row) -> str:
    """A row's digest, without the seed that an environment's row gets, which is new each time."""
    return _digest({name: value for name, value in row.items() if name != "seed"})


def _digest(data: object) -> str:
    text = json.dumps(data, default=lambda value: type(value).__name__)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
