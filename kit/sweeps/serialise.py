"""Serialising a recipe for another process."""

import io
import linecache
import marshal
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from kit.recipe.fields import Recipe
from kit.recipe.loading import MODULE_PREFIX, load_recipe
from kit.support.errors import UsageError, one_line
from kit.support.listing import source_of


class SentFile:
    """A recipe sent as its file. The other process runs that, so it may hold connections and the like."""

    def __init__(self, file: Path) -> None:
        self._file, self._text = file, source_of(file)

    def open(self, changes: Mapping[str, Any]) -> Recipe:
        if source_of(self._file) != self._text:
            raise UsageError(f"{self._file} was edited while the sweep ran. Run the sweep again.")
        return load_recipe(self._file, changes)


class SentObject:
    """A recipe made in a notebook or a script, neither of which can be run again.

    Its functions' source goes with it, since a run records that and must know it again in this process.
    """

    def __init__(self, recipe: Recipe) -> None:
        own = {name: module for name, module in list(sys.modules.items()) if name.startswith(MODULE_PREFIX)}
        for module in own.values():
            cloudpickle.register_pickle_by_value(module)
        own["__main__"] = sys.modules["__main__"]
        self._files = {name: getattr(module, "__file__", None) for name, module in own.items()}
        # A cell's source is in no file, which linecache marks by giving it no time.
        self._cells = {name: entry for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)}
        try:
            _Pickler(pickled := io.BytesIO()).dump(recipe)
        except Exception as error:
            raise UsageError(
                f"The recipe cannot be sent to a trial's process ({one_line(error)}). Open connections and locks "
                "inside the function that uses them, and give data.source a generator's function, not its result. "
                "Or put the recipe in a file, and give the sweep its path."
            ) from None
        self._pickled = pickled.getvalue()

    def open(self, changes: Mapping[str, Any]) -> Recipe:
        linecache.cache.update(self._cells)
        recipe = cloudpickle.loads(self._pickled)
        for name, file in self._files.items():  # where inspect looks for a class's source
            names = vars(sys.modules.setdefault(name, types.ModuleType(name)))
            if file:
                names["__file__"] = file
            else:
                names.pop("__file__", None)  # a notebook has none, and None would break inspect
        return recipe.replace(changes)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops its file's name, by which its source is found
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


Sent = SentFile | SentObject
