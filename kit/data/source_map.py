"""`data.map` for rows that are to be answered, which may lack a gold that the map reads or drops rows on."""

import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kit.core.episodes import Row
from kit.data.mapping.columns import expected_names, respelt
from kit.data.readers import sources
from kit.data.readers.in_memory import with_lists
from kit.execution.randomness import OwnRandomness
from kit.recipe import Data
from kit.support.errors import Dropped, KitError, one_line

_ROWS_READ, _ROWS_TRIED, _VALUES_TRIED, _STAND_INS = 1000, 20, 200, 4
_ADDRESS = re.compile(r" at 0x\w+>")  # in the repr of an image, which each copy changes


class View(NamedTuple):
    """A mapped row, as the model gets it."""

    prompt: Any
    columns: str
    """Those that an agent or an environment could show, but for the gold's."""
    gold: Any


class _Watched(dict[str, Any]):
    """A row that notes which names it is asked for."""

    asked: set[Any]

    def __getitem__(self, name: Any) -> Any:
        self.asked.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self.asked.add(name)
        return super().__contains__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: Any, *default: Any) -> Any:
        self.asked.add(name)
        return super().pop(name, *default)


class SourceMap:
    """A row needs each column that the map reads. Only for the gold's source do training's values stand in."""

    def __init__(self, data: Data, view: Callable[[Row], View], gold_column: str) -> None:
        self._function, self._view, self._gold_column = data.map, view, gold_column
        self._randomness = OwnRandomness(sources.MAP_SEED)
        self._rows: list[Row] = []
        with contextlib.suppress(KitError):  # the training data may be gone
            self._rows = [*sources.read(data.replace(map=None, limit=_ROWS_READ), expected_names(data), lambda _: None)]
        self.names = list(dict.fromkeys(name for row in self._rows for name in row))
        """The training source's columns. Empty if it is gone."""
        self._usual = [name for name in self.names if all(name in row for row in self._rows)]
        asked: set[Any] = set()
        self._kept = [(row, mapped) for row in self._rows if (mapped := self._tried(row, asked)) is not None]
        self._sample = list(itertools.islice(filter(self._seen, (row for row, _ in self._kept)), _ROWS_TRIED))
        asked.update(self._missed([name for name in self._usual if name not in asked]))
        read = [name for name in self._usual if name in asked]
        golds = [name for name in read if self._sample and self._is_the_golds_alone(name)]
        self.columns = [name for name in read if name not in golds]
        """The source's columns that a row cannot do without."""
        stand_ins = ({name: row[name] for name in golds} for row, _ in self._kept if golds)
        self._stand_ins = list({repr(each): each for each in stand_ins}.values())[:_STAND_INS]

    def __call__(self, source: Row) -> Row:
        source = respelt(source, self.names)
        self._require(self.columns, source)
        draws = copy.copy(self._randomness)
        try:
            return self._mapped(source, self._randomness)
        except Dropped as reason:
            failure = reason
        rows = []
        for stand_in in self._stand_ins:
            self._randomness = copy.copy(draws)
            try:
                rows.append(self._mapped(source | stand_in, self._randomness))
            except Dropped as reason:
                failure = reason
        if not rows:
            raise failure
        first, *others = (self._view(row)[:2] for row in rows)
        if any(other != first for other in others) or len(rows) < min(2, len(self._stand_ins)):
            raise Dropped(f"data.map needs a value for this row: {', '.join(self._stand_ins[0])}")
        return rows[0] | {self._gold_column: None}

    def _require(self, names: list[str], source: Row) -> None:
        if lacking := [name for name in names if name not in source]:
            raise Dropped(f"data.map reads a column that the row lacks: {', '.join(lacking)}")

    def _mapped(self, source: Row, randomness: OwnRandomness, asked: set[Any] | None = None) -> Row:
        assert self._function
        given = _Watched(copy.deepcopy(source))
        given.asked = set() if asked is None else asked
        try:
            row = randomness.call(self._function, given)
        except Exception as error:
            raise Dropped(f"data.map failed ({one_line(error)})") from None
        if asked is None:  # a branch that no training row took may ask for more
            self._require([name for name in self._usual if name in given.asked], source)
        if not isinstance(row, Mapping):
            raise Dropped("data.map dropped it")
        return with_lists({str(name).strip(): value for name, value in row.items()})

    def _tried(self, source: Row, asked: set[Any]) -> Row | None:
        try:
            return self._mapped(source, OwnRandomness(sources.MAP_SEED), asked)  # the same draws each time
        except Dropped:
            return None

    def _seen(self, source: Row) -> View | None:
        with contextlib.suppress(Dropped):
            return None if (row := self._tried(source, set())) is None else self._view(row)
        return None

    def _missed(self, names: list[str]) -> list[str]:
        """Those that matter though they are not asked for by name: the map may copy its row, or pass it on."""

        def without(row: Row | None, *left_out: str) -> Row:
            return {name: value for name, value in (row or {}).items() if name not in left_out}

        def changes(row: Row, mapped: Row, *left_out: str) -> bool:
            rest = without(self._tried(without(row, *left_out), set()), *left_out)
            return _ADDRESS.sub("", repr(rest)) != _ADDRESS.sub("", repr(without(mapped, *left_out)))

        def prompt(row: Row) -> Any:
            return (view := self._seen(row)) and view.prompt

        changed = [pair for pair in self._kept if names and changes(*pair, *names)]
        shown = [row for row in self._sample if names and prompt(row) != prompt(without(row, *names))]
        return [
            name
            for name in names
            if any(changes(*pair, name) for pair in changed)
            or any(prompt(row) != prompt(without(row, name)) for row in shown)
        ]

    def _is_the_golds_alone(self, name: str) -> bool:
        """Whether other values in this column change the gold, and nothing that the model may be shown."""
        first, usual, changes_gold = self._sample[0], self._seen(self._sample[0]), False
        assert usual
        values = list({repr(row[name]): row[name] for row in self._rows}.values())[:_VALUES_TRIED]
        values += [f"{first[name]}0"] if isinstance(first[name], str) else []  # every row may have the same
        for view in filter(None, (self._seen(first | {name: value}) for value in values)):
            if view[:2] != usual[:2]:
                return False
            changes_gold |= repr(view.gold) != repr(usual.gold)
        return changes_gold
