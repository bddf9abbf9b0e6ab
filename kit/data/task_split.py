"""Holding out an environment's tasks, and keeping the training episodes off them."""

import itertools
import random
from collections.abc import Callable, Sequence

from kit.core.episodes import Row
from kit.data.keys import KeySet, choose
from kit.data.row_table import RowTable
from kit.data.tasks import SHARE, Reset, Resetter, Start, Survey, is_one_game, opened
from kit.support.errors import UsageError

_FIRST_TRAINING_SEED = 2**24  # held-out episodes count theirs from 0
_MOST_REDRAWS = 20

Episodes = Sequence[tuple[int, int]]
"""Each episode's seed, and its row's place."""


class TaskSplit:
    def __init__(self, rows: RowTable, reset: Resetter | None, seed: int, warn: Callable[[str], None]) -> None:
        self.held: list[Start] = []
        self.is_same_game = False
        self.reset = reset
        self.failing: list[Row] = []
        """The seeded rows that failed to start as the tasks were counted."""
        self.tried = 0
        self._rows, self._seed, self._warn = rows, seed, warn
        self._safe: list[Start] = []
        """Episodes that are known to open on no held-out task."""
        self._known: dict[int, Start] = {}

    def for_training(self, row: Row, number: int, place: int | None, train: Sequence[int]) -> Row:
        """The seeded row of the `number`-th training episode. One that opens on a held-out task is drawn again and
        not skipped, so that a resumed run finds its position with no `reset`."""
        seed = random.Random(f"{self._seed} episode {number}").randrange(_FIRST_TRAINING_SEED, 2**31)
        if not self.held:
            return self._rows.seeded(row, seed)
        draws = random.Random(f"{self._seed} redraw {number}")
        for _ in range(_MOST_REDRAWS):
            if self._rows.task_of(row) not in self._held_prompts:
                return self._rows.seeded(row, seed)
            if (start := self.start(place, seed, row)) is None:
                break
            if start.task not in self._held_tasks:
                return self._rows.seeded(row, seed)
            place, seed = draws.choice(train), draws.randrange(_FIRST_TRAINING_SEED, 2**31)
            row = self._rows[place]
        start = draws.choice(self._safe)
        return self._rows.seeded(self._rows[start.place], start.seed)

    def hold_out(
        self, episodes: Episodes, size: int, are_replays: bool, is_count_set: bool, was_same_game: bool
    ) -> int | None:
        """Narrow the held-out episodes to one for each task, in `held`. Returns how many were sought, or None where
        tasks cannot be told apart. The first `size` rows are the training source's, and replays start from those."""
        prompts = {self._rows.task_of(self._rows[i]) for i in range(len(self._rows))}
        tells_all = not are_replays and len(prompts) == len(set(self._rows.keys))
        if was_same_game or not self.reset:
            self.is_same_game = was_same_game or not tells_all
            return None
        if tells_all:  # no two rows share a prompt, so no `reset` can make them one task
            self.reset = lambda row: Reset()
        wanted, survey = len(episodes), self._survey(episodes, size, are_replays)
        if not tells_all:
            self.tried = survey.failures + len(survey.starts)
        if not survey.is_reproducible(lambda place, seed: self.start(place, seed, is_fresh=True)):
            self.reset, self._known = lambda row: Reset(state=str(row["seed"])), {}  # only the prompts can be told
            survey = self._survey(episodes, size, are_replays)
        if survey.failures:
            self._warn(f"The environment failed to start {survey.failures:,} episodes as its tasks were counted.")
        if not tells_all and is_one_game(survey.starts):
            self.is_same_game = True
            return None

        has_source = size < len(self._rows)
        tasks = [start for start in survey.tasks() if start.place >= size or not has_source]
        found, count = len(survey.counts), min(wanted, len(tasks))
        is_asked = has_source or is_count_set
        if not (survey.has_plenty or tells_all or (is_asked and count < found)):
            count = min(count, max(found // SHARE, 1))
        if count < wanted:
            self._warn(f"The environment opened on only {found:,} different tasks: holding out {count:,}, once each.")
        rows = ((start, self._rows.seeded(self._rows[start.place], start.seed)) for start in tasks)
        new = (start for start, row in rows if self._rows.is_new(row, start.reset.observation))
        self.held = list(itertools.islice(new, count))
        places = [] if are_replays else [start.place for start in self.held]
        self._held_prompts = KeySet(self._rows.task_of(self._rows[start.place]) for start in self.held)
        self._held_tasks = KeySet(start.task for start in self.held)
        held = KeySet(self._rows.keys[i] for i in [*places, *range(size, len(self._rows))])
        self._safe = [start for start in survey.others(self._held_tasks) if self._rows.keys[start.place] not in held]
        if not self._safe:
            raise UsageError("Every training row opens on a held-out task. Vary them more, or lower data.held_out.")
        tasks_held = [(start.seed, start.place, start.task.question) for start in self.held]
        self._rows.digest.update(repr(tasks_held).encode())
        return count

    def _survey(self, episodes: Episodes, size: int, are_replays: bool) -> Survey:
        """Survey the held-out episodes' tasks, and then others', under seeds that `grpo.seed` does not change."""
        draws, held = random.Random(0), set() if are_replays else {place for _, place in episodes}
        places = [i for i in choose(range(size), self._rows.keys, self._rows.ranks, size) if i not in held]
        draws.shuffle(places)
        others = itertools.cycle(places) if self._rows.adds_seeds and len(places) < SHARE else places
        seeded = ((draws.randrange(len(episodes), _FIRST_TRAINING_SEED), i) for i in others)
        starts = (self.start(i, seed) for seed, i in itertools.chain(episodes, seeded))
        return Survey(starts, len(episodes))

    def start(self, place: int | None, seed: int, row: Row | None = None, is_fresh: bool = False) -> Start | None:
        """Reset the environment, unless the row brings its own seed and has been reset before."""
        assert self.reset
        if place in self._known and not is_fresh:
            return self._known[place]
        row = self._rows.seeded(row or self._rows[place or 0], seed)
        if (reset := self.reset(row)) is None:
            self.failing += [] if self.tried else [row]
            return None
        hidden = self._rows.key({name: value for name, value in row.items() if name != "seed"}).question.hex()
        task = self._rows.task_of(opened(row, reset))
        start = Start(place or 0, seed, reset._replace(state=reset.state + hidden), task)
        if place is not None and not self._rows.adds_seeds:
            self._known[place] = start
        return start
