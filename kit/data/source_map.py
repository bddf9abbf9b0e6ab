"""`data.map` for rows that are to be answered, which may lack a gold that the map reads or drops rows on."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.columns import expected_names
from kit.data.readers import sources
from kit.data.readers.in_memory import with_lists
from kit.execution.randomness import OwnRandomness
from kit.recipe import Data
from kit.support.errors import Dropped, KitError, one_line

_ROWS_READ, _ROWS_TRIED = 1000, 20


class SourceMap:
    """Training rows show which columns reach the prompt. For any other, a training row's value can stand in."""

    def __init__(self, data: Data, shown: Callable[[Row], Any], may_stand_in: bool) -> None:
        """`shown` gives all that the model sees of a mapped row."""
        self._function, self._shown = data.map, shown
        self._randomness = OwnRandomness(sources.MAP_SEED)
        self._sample: list[Row] = []
        with contextlib.suppress(KitError):  # the training data may be gone
            rows = sources.read(data.replace(map=None, limit=_ROWS_READ), expected_names(data), lambda _: None)
            self._sample = list(itertools.islice(filter(self._seen, rows), _ROWS_TRIED))
        first = self._sample[0] if self._sample else {}
        self.columns = list(filter(self._is_shown, first))
        """The source's columns that the prompt is made from."""
        self._stand_ins = {name: value for name, value in first.items() if may_stand_in and name not in self.columns}

    def __call__(self, source: Row) -> Row:
        if self._stand_ins:
            with contextlib.suppress(Dropped):
                return self._mapped(self._stand_ins | source, self._randomness)
        return self._mapped(source | self._stand_ins, self._randomness)

    def _mapped(self, source: Row, randomness: OwnRandomness) -> Row:
        assert self._function
        try:
            row = randomness.call(self._function, copy.deepcopy(source))
        except Exception as error:
            raise Dropped(f"data.map failed ({one_line(error)})") from None
        if not isinstance(row, Mapping):
            raise Dropped("data.map dropped it")
        return with_lists({str(name).strip(): value for name, value in row.items()})

    def _seen(self, source: Row) -> Any:
        try:
            return self._shown(self._mapped(source, OwnRandomness(sources.MAP_SEED)))  # the same draws each time
        except Dropped:
            return None

    def _is_shown(self, name: str) -> bool:
        """Whether another value in this column gives another prompt."""
        first = self._sample[0]
        others = [row[name] for row in self._sample[1:] if name in row]
        others += [f"{first[name]}0"] if isinstance(first[name], str) else []  # every row may have the same
        usual = self._seen(first)
        return any(self._seen(first | {name: value}) not in (None, usual) for value in others)
