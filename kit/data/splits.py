"""A recipe's prompts, split into training and held-out sets that share none."""

import hashlib
import itertools
import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kit.core.episodes import Row, images_in
from kit.data.data_warnings import data_warnings, watched
from kit.data.keys import Key, KeySet, choose
from kit.data.mapping.columns import column_names, expected_names, find_columns, first_of, optional_columns
from kit.data.mapping.messages import MEDIA
from kit.data.mapping.prompts import PromptMaker, system_prompt
from kit.data.mapping.questions import NO_SUCH_CHOICE, Reader
from kit.data.mapping.row_images import MISMATCHED
from kit.data.mapping.tool_schemas import NO_SUCH_ENVIRONMENT
from kit.data.readers import sources
from kit.data.seen_prompts import RecipePromptFormat, SeenPrompts
from kit.data.store import RowStore
from kit.data.tasks import SHARE, Reset, Resetter, Start, Survey, is_one_game, opened
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.image_files import CORRUPT, MISSING, NOT_FETCHED
from kit.support.errors import Dropped, UsageError

USUAL_HELD_OUT = 128
_ROWS_FOR_COLUMNS = 20
_ROWS_FOR_CHOICES = 2000
_MOST_DROPS_IN_A_ROW = 10_000  # after which a generator is taken to have nothing left
_FIRST_TRAINING_SEED = 2**24  # held-out episodes count theirs from 0
_MOST_REDRAWS = 20
TRAINED_ON = "prompt was trained on"
_REPEATED = "same prompt as an earlier row"
_ALSO_HELD_OUT = "same prompt as a held-out row"
_REMEDIES = {
    "prompt too long": "Raise grpo.max_prompt_tokens, which covers any images and tools, or set data.shorten=true.",
    "no gold": "Check data.answer.",
    "gold has no final answer": "A gold is short, boxed, or ends in a #### line; for free text, use rouge().",
    "empty prompt": "Check data.prompt.",
    MEDIA: "Images need a vision model, and audio and files are not read. Take those parts out with data.map.",
    MISSING: "A relative path starts at the data file's folder. If another column has the images, set data.image.",
    CORRUPT: "An image is a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF: its path, its bytes, or a PIL image.",
    NOT_FETCHED: "To download them, set data.fetch_images=true.",
    MISMATCHED: "A prompt needs one <image> or image part for each of its row's images, or none at all.",
    _ALSO_HELD_OUT: "Lower data.held_out.",
}


class Prompts:
    """A recipe's training and held-out rows. The source is read once; a generator, only as far as the split needs."""

    def __init__(
        self,
        recipe: Recipe,
        chat: ChatFormat,
        data: Data | None = None,
        *,
        avoid: Sequence[Row] = (),
        avoided_as: str = _ALSO_HELD_OUT,
        finish: Callable[[Row], Row] = lambda row: row,
        seen: SeenPrompts | None = None,
        reset: Resetter | None = None,
        was_same_game: bool = False,
        avoid_tasks: Sequence[Row] = (),
    ) -> None:
        """Read and split. `data` replaces the recipe's, prompts in `avoid` are dropped, and `finish` may drop a row.

        `seen` prompts, which the starting weights were trained on, may be trained on again, but are never held out.
        `reset` shows an environment's tasks, and a row with a prompt of `avoid_tasks` is dropped whatever its columns.
        `was_same_game`: the run that is resumed held out seeds and not tasks, and goes on doing so.
        """
        self.dropped: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.columns: set[str] = set()
        self.most_images = 0
        self._recipe, self._chat, self._finish = recipe, chat, finish
        self._data = data = data or recipe.data
        self._system = system_prompt(recipe)
        self._reading: str | None = None
        self._store = RowStore()
        self._digest = hashlib.sha256()
        self._adds_seeds = False
        self._seen, self._prompt_format = seen, RecipePromptFormat.of(recipe)
        self._keys: list[Key] = []
        self._ranks: list[bytes] = []
        self._reset = reset
        self._tasks: list[Start] = []
        self._safe: list[Start] = []
        """Episodes that are known to open on no held-out task."""
        self._known: dict[int, Start] = {}
        self._barred = KeySet(self._task_of(row) for row in avoid_tasks) if avoid_tasks else None

        usable = self._usable_rows(data)
        is_generated = callable(data.source) and not data.limit
        wanted = USUAL_HELD_OUT if data.held_out is None else data.held_out
        head = max(SHARE * wanted, _ROWS_FOR_COLUMNS) if is_generated else None
        keys = [self._keep(row) for row in itertools.islice(usable, head)]
        self._rest = usable if len(keys) == head else None

        self._adds_seeds = recipe.environment is not None and "seed" not in self.columns
        replays = 0
        avoided = [self._key(row) for row in avoid]
        if data.held_out_source is not None or data.held_out_split:
            test_keys = [self._keep(row) for row in self._held_out_rows(wanted)]
            self._held = self._choose(range(len(keys), len(self._keys)), wanted)
            if data.held_out_source is not None:
                avoided += test_keys  # chosen or not, so that the whole source can be scored later
                self._check_held_out(wanted, len(test_keys))
        elif self._adds_seeds and len(set(keys)) < SHARE:
            self._held, replays = [], wanted
        else:
            self._held = self._choose(range(len(keys)), self._affordable(len(set(keys))))
        self._episodes = self._new_replays(len(keys), replays) if replays else list(enumerate(self._held))
        """The held-out episodes' seeds and places."""
        self.differs_only_by_seed = bool(replays)
        """Whether the held-out episodes start from the rows that are trained on."""
        self.is_same_game = False
        """Whether held-out episodes may open as training's do, and differ only by their seed or in what is hidden."""
        if recipe.environment is not None and self._episodes:
            self._hold_out_tasks(len(keys), was_same_game)
        self._avoided = KeySet([*(self._keys[i] for i in self._held), *avoided])
        self._train = [i for i, key in enumerate(keys) if key not in self._avoided and not self._is_barred(i)]
        if repeats := len(keys) - len(self._train) - sum(i < len(keys) for i in self._held):
            self.dropped[avoided_as] += repeats
        self.columns |= {"seed"} if self._adds_seeds else set()
        self._report_losses()

    @property
    def held_out(self) -> list[Row]:
        return [self._seeded(self._store[i], seed) for seed, i in self._episodes]

    @property
    def held_out_tasks(self) -> list[Row]:
        """An environment's held-out rows with `reset`'s text, where training is kept from those."""
        return [opened(self._store[start.place], start.reset) for start in self._tasks]

    @property
    def record(self) -> dict[str, Any]:
        """The `data` of run.json."""
        counts = {"train": self.training_size, "held_out": len(self._episodes), "dropped": self.dropped}
        return counts | {"same_game": self.is_same_game}

    @property
    def training_size(self) -> int | None:
        """The number of training rows; None for a generator that has not ended."""
        return None if self._rest else len(self._train)

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()[:16]

    def in_source_order(self) -> Iterator[tuple[Row, bool]]:
        """Every row read so far, and whether it is held out."""
        held = set(self._held)
        return ((self._seeded(self._store[i], i), i in held) for i in sorted([*self._train, *held]))

    def unseen(self) -> list[Row]:
        """The rows to evaluate on: one for each prompt or task that was not trained on. Others count as dropped."""
        places = sorted([*self._train, *self._held])
        starts = {i: start for i in places if (start := self._start(i, i))} if self._reset else {}
        starts = {} if is_one_game(starts.values()) else starts
        rows: dict[Key, Row] = {}
        for i in places:
            row, start = self._seeded(self._store[i], i), starts.get(i)
            key = start.task if start else self._keys[i]
            if not self._is_new(row, start and start.reset.observation):
                self.dropped[TRAINED_ON] += 1
            elif rows.setdefault(key, row) is not row:
                self.dropped[_REPEATED] += 1
        if not rows:
            raise UsageError(f"No row is left to evaluate on. Dropped: {self._losses()}")
        return list(rows.values())

    def first(self, count: int) -> list[Row]:
        """Some training rows, evenly spread, without advancing a generator."""
        places = self._train[:: max(len(self._train) // count, 1)][:count]
        if self._adds_seeds:
            places = list(itertools.islice(itertools.cycle(places), count))
        return [self._for_training(self._store[i], number, i) for number, i in enumerate(places)]

    def stream(self, start: int = 0) -> Iterator[Row]:
        """Training rows without end, from the `start`-th on. The order depends on the seed alone."""
        for number, (row, place) in enumerate(self._stream(start), start):
            yield self._for_training(row, number, place)

    def _for_training(self, row: Row, number: int, place: int | None) -> Row:
        """The seeded row of the `number`-th training episode. One that opens on a held-out task is drawn again and
        not skipped, so that a resumed run finds its position with no `reset`."""
        seed = random.Random(f"{self._recipe.grpo.seed} episode {number}").randrange(_FIRST_TRAINING_SEED, 2**31)
        if not self._tasks:
            return self._seeded(row, seed)
        draws = random.Random(f"{self._recipe.grpo.seed} redraw {number}")
        for _ in range(_MOST_REDRAWS):
            if self._task_of(row) not in self._held_prompts:
                return self._seeded(row, seed)
            if (start := self._start(place, seed, row)) is None:
                break
            if start.task not in self._held_tasks:
                return self._seeded(row, seed)
            place, seed = draws.choice(self._train), draws.randrange(_FIRST_TRAINING_SEED, 2**31)
            row = self._store[place]
        start = draws.choice(self._safe)
        return self._seeded(self._store[start.place], start.seed)

    def _hold_out_tasks(self, size: int, was_same_game: bool) -> None:
        """Narrow the held-out episodes to one for each task. The first `size` rows are the training source's."""
        prompts = {self._task_of(self._store[i]) for i in range(len(self._keys))}
        tells_all = not self.differs_only_by_seed and len(prompts) == len(set(self._keys))
        if was_same_game or not self._reset:
            self.is_same_game = was_same_game or not tells_all
            return
        if tells_all:  # no two rows share a prompt, so no `reset` can make them one task
            self._reset = lambda row: Reset()
        wanted, survey = len(self._episodes), self._survey(size)
        if not survey.is_reproducible(lambda place, seed: self._start(place, seed, is_fresh=True)):
            self._reset, self._known = lambda row: Reset(state=str(row["seed"])), {}  # only the prompts can be told
            survey = self._survey(size)
        if survey.failures:
            self._warn(f"The environment failed to start {survey.failures:,} episodes as its tasks were counted.")
        if not tells_all and is_one_game(survey.starts):
            self.is_same_game = True
            return

        has_source = size < len(self._keys)
        tasks = [start for start in survey.tasks() if start.place >= size or not has_source]
        found, count = len(survey.counts), min(wanted, len(tasks))
        is_asked = has_source or self._data.held_out is not None
        if not (survey.has_plenty or tells_all or (is_asked and count < found)):
            count = min(count, max(found // SHARE, 1))
        if count < wanted:
            self._warn(f"The environment opened on only {found:,} different tasks: holding out {count:,}, once each.")
        rows = ((start, self._seeded(self._store[start.place], start.seed)) for start in tasks)
        new = (start for start, row in rows if self._is_new(row, start.reset.observation))
        self._tasks = list(itertools.islice(new, count))
        self._report_few_new(len(self._tasks), count)
        self._episodes = [(start.seed, start.place) for start in self._tasks]
        self._held = [] if self.differs_only_by_seed else [start.place for start in self._tasks]
        self._held_prompts = KeySet(self._task_of(self._store[start.place]) for start in self._tasks)
        self._held_tasks = KeySet(start.task for start in self._tasks)
        held = KeySet(self._keys[i] for i in [*self._held, *range(size, len(self._keys))])
        self._safe = [start for start in survey.others(self._held_tasks) if self._keys[start.place] not in held]
        if not self._safe:
            raise UsageError("Every training row opens on a held-out task. Vary them more, or lower data.held_out.")
        self._digest.update(repr([(start.seed, start.place, start.task.question) for start in self._tasks]).encode())

    def _survey(self, size: int) -> Survey:
        """Survey the held-out episodes' tasks, and then others', under seeds that `grpo.seed` does not change."""
        draws, held = random.Random(0), set(self._held)
        places = [i for i in choose(range(size), self._keys, self._ranks, size) if i not in held]
        draws.shuffle(places)
        others = itertools.cycle(places) if self._adds_seeds and len(places) < SHARE else places
        seeded = ((draws.randrange(len(self._episodes), _FIRST_TRAINING_SEED), i) for i in others)
        starts = (self._start(i, seed) for seed, i in itertools.chain(self._episodes, seeded))
        return Survey(starts, len(self._episodes))

    def _start(self, place: int | None, seed: int, row: Row | None = None, is_fresh: bool = False) -> Start | None:
        """Reset the environment, unless the row brings its own seed and has been reset before."""
        assert self._reset
        if place in self._known and not is_fresh:
            return self._known[place]
        row = self._seeded(row or self._store[place or 0], seed)
        if (reset := self._reset(row)) is None:
            return None
        hidden = self._key({name: value for name, value in row.items() if name != "seed"}).question.hex()
        start = Start(place or 0, seed, reset._replace(state=reset.state + hidden), self._task_of(opened(row, reset)))
        if place is not None and not self._adds_seeds:
            self._known[place] = start
        return start

    def _task_of(self, row: Row) -> Key:
        return Key.of(row, self._system)

    def _is_barred(self, row: Row | int) -> bool:
        return bool(self._barred and self._task_of(self._store[row] if isinstance(row, int) else row) in self._barred)

    def _choose(self, among: range, count: int) -> list[int]:
        """Choose held-out rows that no earlier run trained on, trying no more of them than is needed."""
        size = count
        while True:
            places = choose(among, self._keys, self._ranks, size)
            new = [i for i in places if self._is_new(self._store[i])]
            if len(new) >= count or len(places) < size:
                break
            size *= 4
        self._report_few_new(len(new), min(count, len(places)))
        return choose(new, self._keys, self._ranks, count)

    def _new_replays(self, size: int, count: int) -> list[tuple[int, int]]:
        """Held-out episodes where there are too few rows to hold any out: the training rows, under other seeds."""
        episodes = enumerate(itertools.islice(itertools.cycle(range(size)), count))
        new = [(seed, i) for seed, i in episodes if self._is_new(self._seeded(self._store[i], seed))]
        self._report_few_new(len(new), count)
        return new

    def _is_new(self, row: Row, observation: str | None = None) -> bool:
        return not (self._seen and self._seen.include(row, self._prompt_format, observation))

    def _report_few_new(self, found: int, wanted: int) -> None:
        if self._seen and found < wanted:
            self._warn(
                f"{found:,} prompts are held out and not {wanted:,}, since an earlier run trained these weights on "
                "the others. For more, give new prompts in data.held_out_source."
            )

    def _seeded(self, row: Row, seed: int) -> Row:
        return row | {"seed": seed} if self._adds_seeds else row

    def _stream(self, start: int) -> Iterator[tuple[Row, int | None]]:
        if self._rest:
            yield from ((row, None) for row in itertools.islice(self._generated(), start, None))
        epochs_done, skip = divmod(start, len(self._train))
        for epoch in itertools.count(epochs_done):
            order = list(self._train)
            if self._data.shuffle:
                random.Random(f"{self._recipe.grpo.seed} {epoch}").shuffle(order)
            yield from ((self._store[i], i) for i in order[skip:])
            skip = 0

    def _generated(self) -> Iterator[Row]:
        yield from (self._store[i] for i in self._train)
        rows, misses = self._rest, 0
        while misses < _MOST_DROPS_IN_A_ROW:
            misses += 1
            for row in rows or self._usable_rows(self._data):
                if self._key(row) not in self._avoided and not self._is_barred(row):
                    misses = 0
                    yield row
                elif (misses := misses + 1) >= _MOST_DROPS_IN_A_ROW:
                    break
            rows = None
        raise UsageError("The generator now makes only held-out prompts. Vary it more, or lower data.held_out.")

    def _held_out_rows(self, wanted: int) -> Iterator[Row]:
        data, source = self._data, self._data.held_out_source
        if source is None:
            yield from self._usable_rows(data, data.held_out_split)
            return
        is_same = isinstance(source, str) and isinstance(data.source, str) and source == data.source
        config = data.config if is_same else None
        other = data.replace(source=source, config=config, split=None, limit=None, held_out_split=None)
        rows = self._usable_rows(other, data.held_out_split)
        try:
            yield from itertools.islice(rows, SHARE * wanted if callable(source) else None)
        except UsageError as error:
            raise UsageError(f"data.held_out_source: {error}") from error

    def _usable_rows(self, data: Data, split: str | None = None) -> Iterator[Row]:
        is_other = data is not self._data
        # One generator may be both sources, and it is seeded by whether it is read as the held-out one.
        read_as = data if is_other else data.replace(held_out_source=None)
        rows = sources.read(read_as, expected_names(data), self._warn, split, sees=bool(self._chat.vision))
        head = list(itertools.islice(rows, _ROWS_FOR_COLUMNS))
        if not head:
            raise UsageError("The data has no rows. Check that it is the right source and split.")
        if is_other:
            data = self._for_other_columns(data, head)
        has_images = self._chat.vision and first_of([data.image or "image", "images"], head)
        needs_no_words = self._recipe.environment is not None or (has_images and (data.template or self._system))
        if needs_no_words and not data.prompt and not optional_columns(data, head).prompt:
            head = [row | {"prompt": ""} for row in head]
        columns = find_columns(data, column_names(head), head)
        reader = Reader(self._recipe, data, columns, head, self._reading)
        if len(reader.readings) > 1:  # more rows may settle how the golds name their choices
            head += itertools.islice(rows, _ROWS_FOR_CHOICES)
            reader = Reader(self._recipe, data, columns, head, self._reading)
        self._reading = self._reading or reader.reading
        make = PromptMaker(self._recipe, data, self._chat, reader)
        shown = make.fillers | ({"tools": make.tools_column} if make.tools_column else {})
        shown |= {f"image {name}": name for name in make.images.columns} if make.images else {}
        for warning in data_warnings(self._recipe, data, self._chat, reader, shown):
            self._warn(warning)
        misses = 0
        for source in itertools.chain(head, watched(self._recipe, reader, shown, rows, self._warn)):
            try:
                row = self._finish(make(source))
            except Dropped as reason:
                self.dropped[str(reason)] += 1
                if (misses := misses + 1) >= _MOST_DROPS_IN_A_ROW and callable(data.source):
                    raise UsageError(f"The generator makes no usable rows: {self._losses()}") from None
            else:
                misses = 0
                yield row
        if make.shortened:
            self._warn(f"{make.shortened:,} prompts were shortened to fit grpo.max_prompt_tokens.")

    def _for_other_columns(self, data: Data, head: Sequence[Row]) -> Data:
        """Find the prompt and gold columns of a held-out source, which need not have the training source's names."""
        for field, name in (("prompt", data.prompt), ("answer", data.answer)):
            if name and not first_of([name], head):
                data = data.replace({field: None})
                found = getattr(optional_columns(data, head), field)
                self._warn(f"data.held_out_source has no column {name!r}, so its {field} is taken from {found!r}.")
        return data

    def _keep(self, row: Row) -> Key:
        self._store.append(row)
        self.columns.update(row)
        self.most_images = max(self.most_images, len(images_in(row["prompt"])))
        self._digest.update(json.dumps(row, default=lambda value: type(value).__name__).encode())
        self._keys.append(self._key(row))
        self._ranks.append(self._key(row, is_literal=True).question)
        return self._keys[-1]

    def _key(self, row: Row, is_literal: bool = False) -> Key:
        if self._adds_seeds:
            row = {name: value for name, value in row.items() if name != "seed"}
        with_columns = self._recipe.environment is not None
        return Key.of(row, self._system, with_columns, is_literal)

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
            raise UsageError(f"data.held_out_source has no usable row. Dropped: {self._losses()}")
        if self._held and "answer" in self.columns and not any("answer" in self._store[i] for i in self._held):
            self._warn("data.held_out_source has no gold, though the training rows do. Name its column `answer`.")

    def _report_losses(self) -> None:
        if not self._train:
            raise UsageError(f"No row is left to train on. Dropped: {self._losses()}")
        for reason, count in self.dropped.items():
            if "image" in reason or reason in (NO_SUCH_CHOICE, NO_SUCH_ENVIRONMENT):
                self._warn(f"{count:,} rows were dropped: {reason}. {_REMEDIES.get(reason, '')}".rstrip())
        # A generator that repeats a held-out prompt has lost nothing: it has more.
        lost = self.dropped.total() - (self.dropped[_ALSO_HELD_OUT] if self._rest else 0)
        if lost > len(self._train) + len(self._held):
            self._warn(f"Over half of the rows were dropped: {self._losses()}")

    def _losses(self) -> str:
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in self.dropped.most_common())
        return f"{counts}. {_REMEDIES.get(self.dropped.most_common(1)[0][0], '')}".rstrip()

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
