"""A recipe's prompts, split into training and held-out sets that share none."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kit.core.episodes import Row
from kit.data.keys import Key, KeySet, choose
from kit.data.mapping.questions import NO_SUCH_CHOICE
from kit.data.mapping.source_shape import SourceShape
from kit.data.mapping.tool_schemas import NO_SUCH_ENVIRONMENT
from kit.data.proof import Proof, Prover
from kit.data.row_table import RowTable
from kit.data.seen_prompts import SeenPrompts
from kit.data.task_split import TaskSplit
from kit.data.tasks import SHARE, Resetter, is_one_game, opened
from kit.data.usable_rows import ALSO_HELD_OUT, MOST_DROPS_IN_A_ROW, REMEDIES, ROWS_FOR_COLUMNS, UsableRows
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.support.errors import UsageError

USUAL_HELD_OUT = 128
TRAINED_ON = "prompt was trained on"
_REPEATED = "same prompt as an earlier row"


class Prompts:
    """A recipe's training and held-out rows. The source is read once; a generator, only as far as the split needs."""

    def __init__(
        self,
        recipe: Recipe,
        chat: ChatFormat,
        data: Data | None = None,
        *,
        avoid: Sequence[Row] = (),
        avoided_as: str = ALSO_HELD_OUT,
        finish: Callable[[Row], Row] = lambda row: row,
        seen: SeenPrompts | None = None,
        reset: Resetter | None = None,
        was_same_game: bool = False,
        avoid_tasks: Sequence[Row] = (),
        prove: Prover | None = None,
    ) -> None:
        """Read and split. `data` replaces the recipe's, prompts in `avoid` are dropped, and `finish` may drop a row.

        `seen` prompts, which the starting weights were trained on, may be trained on again, but are never held out.
        `reset` shows an environment's tasks, and a row with a prompt of `avoid_tasks` is dropped whatever its columns.
        `was_same_game`: the run that is resumed held out seeds and not tasks, and goes on doing so.
        `prove` names the rows that the rewards fail on. They are dropped, and the fingerprint still holds them.
        """
        self._recipe, self._data = recipe, (data := data or recipe.data)
        self._source, self._rows = UsableRows(recipe, chat, data, finish), RowTable(recipe, seen)
        self.dropped, self.warnings, self._warn = self._source.dropped, self._source.warnings, self._source.warn
        self.columns = self._rows.columns
        self._tasks = TaskSplit(self._rows, reset, recipe.grpo.seed, self._warn)
        self._barred = KeySet(self._rows.task_of(row) for row in avoid_tasks) if avoid_tasks else None

        usable = self._source.training()
        is_generated = callable(data.source) and not data.limit
        wanted = USUAL_HELD_OUT if data.held_out is None else data.held_out
        head = max(SHARE * wanted, ROWS_FOR_COLUMNS) if is_generated else None
        keys = [self._rows.add(row) for row in itertools.islice(usable, head)]
        self._rest = usable if len(keys) == head else None

        self._rows.adds_seeds = recipe.environment is not None and "seed" not in self.columns
        replays = 0
        avoided = [self._rows.key(row) for row in avoid]
        has_source = data.held_out_source is not None or bool(data.held_out_split)
        test_keys = [self._rows.add(row) for row in self._source.held_out(wanted)] if has_source else []
        self.proof = prove(self._rows.__getitem__, self._held_out_first(len(keys), wanted)) if prove else Proof()
        keys = self._drop_unproved(keys)
        if has_source:
            self._held = self._choose(range(len(keys), len(self._rows)), wanted)
            if data.held_out_source is not None:
                avoided += test_keys  # chosen or not, so that the whole source can be scored later
                self._check_held_out(wanted, len(test_keys))
        elif self._rows.adds_seeds and len(set(keys)) < SHARE:
            self._held, replays = [], wanted
        else:
            self._held = self._choose(range(len(keys)), self._affordable(len(set(keys))))
        self._episodes = self._new_replays(len(keys), replays) if replays else list(enumerate(self._held))
        """The held-out episodes' seeds and places."""
        self.differs_only_by_seed = bool(replays)
        """Whether the held-out episodes start from the rows that are trained on."""
        if recipe.environment is not None and self._episodes:
            self._hold_out_tasks(len(keys), was_same_game)
        self.is_same_game = self._tasks.is_same_game
        """Whether held-out episodes may open as training's do, and differ only by their seed or in what is hidden."""
        self.most_images = self._rows.most_images
        self._avoided = KeySet([*(self._rows.keys[i] for i in self._held), *avoided])
        self._train = [i for i, key in enumerate(keys) if key not in self._avoided and not self._is_barred(i)]
        if repeats := len(keys) - len(self._train) - sum(i < len(keys) for i in self._held):
            self.dropped[avoided_as] += repeats
        self.columns |= {"seed"} if self._rows.adds_seeds else set()
        self._report_losses()

    @property
    def context(self) -> tuple[str, ...]:
        """The columns that are shown beside the prompt."""
        return self._source.context

    @property
    def shape(self) -> SourceShape | None:
        return self._source.shape

    @property
    def held_out(self) -> list[Row]:
        return [self._rows.seeded(self._rows[i], seed) for seed, i in self._episodes]

    @property
    def held_out_tasks(self) -> list[Row]:
        """An environment's held-out rows with `reset`'s text, where training is kept from those."""
        return [opened(self._rows[start.place], start.reset) for start in self._tasks.held]

    @property
    def record(self) -> dict[str, Any]:
        """The `data` of run.json."""
        counts = {"train": self.training_size, "held_out": len(self._episodes), "dropped": self.dropped}
        return counts | {"same_game": self.is_same_game, "unproved": self.proof.dropped}

    @property
    def training_size(self) -> int | None:
        """The number of training rows; None for a generator that has not ended."""
        return None if self._rest else len(self._train)

    @property
    def fingerprint(self) -> str:
        return self._rows.digest.hexdigest()[:16]

    def in_source_order(self) -> Iterator[tuple[Row, bool]]:
        """Every row read so far, and whether it is held out."""
        held = set(self._held)
        return ((self._rows.seeded(self._rows[i], i), i in held) for i in sorted([*self._train, *held]))

    def unseen(self) -> list[Row]:
        """The rows to evaluate on: one for each prompt or task that was not trained on. Others count as dropped."""
        places = sorted([*self._train, *self._held])
        starts = {i: start for i in places if (start := self._tasks.start(i, i))} if self._tasks.reset else {}
        starts = {} if is_one_game(starts.values()) else starts
        rows: dict[Key, Row] = {}
        for i in places:
            row, start = self._rows.seeded(self._rows[i], i), starts.get(i)
            key = start.task if start else self._rows.keys[i]
            if not self._rows.is_new(row, start and start.reset.observation):
                self.dropped[TRAINED_ON] += 1
            elif rows.setdefault(key, row) is not row:
                self.dropped[_REPEATED] += 1
        if not rows:
            raise UsageError(f"No row is left to evaluate on. Dropped: {self._source.losses()}")
        return list(rows.values())

    @property
    def failed_starts(self) -> tuple[list[Row], int]:
        """The rows that an environment failed to start as its tasks were counted, and the number tried."""
        return self._tasks.failing, self._tasks.tried

    def first(self, count: int) -> list[Row]:
        """Some training rows, evenly spread, without advancing a generator."""
        places = self._train[:: max(len(self._train) // count, 1)][:count]
        if self._rows.adds_seeds:
            places = list(itertools.islice(itertools.cycle(places), count))
        return [self._tasks.for_training(self._rows[i], number, i, self._train) for number, i in enumerate(places)]

    def stream(self, start: int = 0) -> Iterator[Row]:
        """Training rows without end, from the `start`-th on. The order depends on the seed alone."""
        for number, (row, place) in enumerate(self._stream(start), start):
            yield self._tasks.for_training(row, number, place, self._train)

    def _held_out_first(self, size: int, wanted: int) -> list[int]:
        """The rows' places in the order in which they would be held out. The first `size` are the training source's."""
        train, test = (
            sorted(part, key=self._rows.ranks.__getitem__) for part in (range(size), range(size, len(self._rows)))
        )
        return [*test[: 2 * wanted], *train]  # with as many again, to take the place of those that fail

    def _drop_unproved(self, keys: list[Key]) -> list[Key]:
        """Forget the rows that failed the proof. Returns what is left of the training source's `keys`."""
        self.dropped.update({reason: len(places) for reason, places in self.proof.dropped.items()})
        for warning in self.proof.warnings:
            self._warn(warning)
        failed = {place for places in self.proof.dropped.values() for place in places}
        self._rows.remove(failed)
        return [key for i, key in enumerate(keys) if i not in failed]

    def _hold_out_tasks(self, size: int, was_same_game: bool) -> None:
        are_replays, is_count_set = self.differs_only_by_seed, self._data.held_out is not None
        if (sought := self._tasks.hold_out(self._episodes, size, are_replays, is_count_set, was_same_game)) is not None:
            self._report_few_new(len(self._tasks.held), sought)
            self._episodes = [(start.seed, start.place) for start in self._tasks.held]
            self._held = [] if are_replays else [start.place for start in self._tasks.held]

    def _is_barred(self, row: Row | int) -> bool:
        if not self._barred:
            return False
        return self._rows.task_of(self._rows[row] if isinstance(row, int) else row) in self._barred

    def _choose(self, among: range, count: int) -> list[int]:
        """Choose held-out rows that no earlier run trained on, trying no more of them than is needed."""
        size = count
        while True:
            places = choose(among, self._rows.keys, self._rows.ranks, size)
            new = [i for i in places if self._rows.is_new(self._rows[i])]
            if len(new) >= count or len(places) < size:
                break
            size *= 4
        self._report_few_new(len(new), min(count, len(places)))
        return choose(new, self._rows.keys, self._rows.ranks, count)

    def _new_replays(self, size: int, count: int) -> list[tuple[int, int]]:
        """Held-out episodes where there are too few rows to hold any out: the training rows, under other seeds."""
        episodes = enumerate(itertools.islice(itertools.cycle(range(size)), count))
        new = [(seed, i) for seed, i in episodes if self._rows.is_new(self._rows.seeded(self._rows[i], seed))]
        self._report_few_new(len(new), count)
        return new

    def _report_few_new(self, found: int, wanted: int) -> None:
        if self._rows.seen and found < wanted:
            self._warn(
                f"{found:,} prompts are held out and not {wanted:,}, since an earlier run trained these weights, or "
                "the teacher, on the others. For more, give new prompts in data.held_out_source."
            )

    def _stream(self, start: int) -> Iterator[tuple[Row, int | None]]:
        if self._rest:
            yield from ((row, None) for row in itertools.islice(self._generated(), start, None))
        epochs_done, skip = divmod(start, len(self._train))
        for epoch in itertools.count(epochs_done):
            order = list(self._train)
            if self._data.shuffle:
                random.Random(f"{self._recipe.grpo.seed} {epoch}").shuffle(order)
            yield from ((self._rows[i], i) for i in order[skip:])
            skip = 0

    def _generated(self) -> Iterator[Row]:
        yield from (self._rows[i] for i in self._train)
        rows, misses = self._rest, 0
        while misses < MOST_DROPS_IN_A_ROW:
            misses += 1
            for row in rows or self._source.training():
                if self._rows.key(row) not in self._avoided and not self._is_barred(row):
                    misses = 0
                    yield row
                elif (misses := misses + 1) >= MOST_DROPS_IN_A_ROW:
                    break
            rows = None
        raise UsageError("The generator now makes only held-out prompts. Vary it more, or lower data.held_out.")

    def _affordable(self, distinct: int) -> int:
        asked = self._data.held_out
        usual = min(distinct // SHARE, USUAL_HELD_OUT)
        if asked is None or (asked and asked >= distinct):
            if asked and distinct:
                self._warn(f"data.held_out is {asked}, but there are only {distinct} prompts: holding out {usual}.")
            return usual
        return asked

    def _check_held_out(self, wanted: int, usable: int) -> None:
        if wanted and not usable:
            raise UsageError(f"data.held_out_source has no usable row. Dropped: {self._source.losses()}")
        if self._held and "answer" in self.columns and not any("answer" in self._rows[i] for i in self._held):
            self._warn("data.held_out_source has no gold, though the training rows do. Name its column `answer`.")

    def _report_losses(self) -> None:
        if not self._train:
            why = f"{self._source.losses()} {self.proof.error or ''}"
            raise UsageError(f"No row is left to train on. Dropped: {why.strip()}")
        for reason, count in self.dropped.items():
            if "image" in reason or reason in (NO_SUCH_CHOICE, NO_SUCH_ENVIRONMENT):
                self._warn(f"{count:,} rows were dropped: {reason}. {REMEDIES.get(reason, '')}".rstrip())
        # A generator that repeats a held-out prompt has lost nothing: it has more.
        lost = self.dropped.total() - (self.dropped[ALSO_HELD_OUT] if self._rest else 0)
        if lost > len(self._train) + len(self._held):
            self._warn(f"Over half of the rows were dropped: {self._source.losses()}")
