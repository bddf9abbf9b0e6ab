"""Rows kept on disk. Arrow would force one type on a column of golds that mixes numbers and text."""

import array
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from kit.core.episodes import Row


class RowStore:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the store
        self._offsets = array.array("q")
        self._end = 0
        weakref.finalize(self, self._file.close)

    def append(self, row: Row) -> None:
        if self._file.tell() != self._end:
            self._file.seek(self._end)
        self._offsets.append(self._end)
        self._end += self._file.write(pickle.dumps(row))

    def keep_only(self, places: Iterable[int]) -> None:
        self._offsets = array.array("q", (self._offsets[i] for i in places))

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Row]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Row:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)
