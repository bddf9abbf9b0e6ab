"""One episode's tools and environment instance, and calling them."""

import asyncio
import contextlib
import functools
import inspect
import re
import sqlite3
from collections.abc import Callable
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS, factory_for
from kit.execution.calls import Called, call_within
from kit.execution.event_loop import LoopBlocked, Queued, resolve
from kit.execution.randomness import OwnRandomness
from kit.execution.threads import Strand
from kit.recipe import Recipe
from kit.recipe.environment import class_of, is_game, methods_of, name_of
from kit.recipe.schema_tool import SchemaTool
from kit.rendering.tool_signatures import converted
from kit.rewards.calling import copied, place_of
from kit.support.errors import ToolError, UsageError, one_line

_NO_LIMIT = 86_400  # seconds
_BLOCKED = "another async call blocked the event loop. Make a function that blocks a plain def, which gets a thread"
_NEEDS_THE_MAIN_THREAD = re.compile("signal only works in main thread|SQLite objects created in a thread")


class Instance:
    def __init__(self, recipe: Recipe, row: Row, workers: asyncio.Semaphore) -> None:
        """`workers` limits the calls that run at once, over all episodes."""
        self._factory = factory_for(recipe, row)
        self.row, self.schemas = row, row.get(TOOL_SCHEMAS)
        self.kind = class_of(self._factory) if self._factory else None
        self.environment: Any = None
        """The user's own object, from `reset` until `close`."""
        self.opening = ""
        """How the model's next turn starts before it writes."""
        self._tools, self._grpo, self._workers = {name_of(tool): tool for tool in recipe.tools}, recipe.grpo, workers
        self._strand, self._in_order = Strand(), asyncio.Lock()

    @property
    def is_game(self) -> bool:
        return self.kind is not None and is_game(self.kind)

    @property
    def is_done(self) -> bool:
        """Whether the environment has ended the episode, by setting `self.done`."""
        return getattr(self.environment, "done", None) is True

    def has(self, method: str) -> bool:
        return hasattr(self.environment, method)

    async def reset(self) -> Called:
        """The global generators are seeded too, so that a class which takes no seed still gives its group one task."""
        assert self._factory and self.kind
        factory, reset = self._factory, getattr(self.kind, "reset", None)

        def begin() -> Any:
            self.environment = factory()
            result = self.environment.reset(**arguments_for(self.environment.reset, self.row)) if reset else None
            return resolve(result, self._grpo.tool_timeout) if inspect.isawaitable(result) else result

        seed = self.row.get("seed")
        randomness = OwnRandomness(seed % 2**32 if isinstance(seed, int) else sum(map(ord, str(seed))))
        return await self._run("reset", reset or self.kind, lambda: randomness.call(begin), self._strand, True)

    async def ask(self, method: str, *arguments: Any) -> Called:
        bound = getattr(self.environment, method)
        async with self._in_order, self._workers:
            return await self._run(method, bound, functools.partial(bound, *arguments), self._strand)

    async def call(self, name: str, arguments: dict[str, Any]) -> Called:
        """Call a tool. Only what the model was shown can be called, whatever else the instance has."""
        methods = methods_of(self.kind) if self.kind else {}
        tool = getattr(self.environment, name) if name in methods else self._tools.get(name)
        if tool is None:
            known = ", ".join([*self._tools, *methods])
            return Called(error=ToolError(f"there is no tool {name!r}. The tools are: {known}."))

        def work() -> Any:
            given = copied(arguments)
            result = tool(**(given if isinstance(tool, SchemaTool) else converted(tool, given)))
            return list(result) if inspect.isgenerator(result) else result

        definition, ready = (tool.function, tool.ready) if isinstance(tool, SchemaTool) else (tool, None)
        async with self._in_order if name in methods else contextlib.nullcontext(), self._workers:
            if ready:
                await ready(False)
            called = await self._run(name, definition, work, self._strand if name in methods else None)
            if ready and isinstance(called.error, TimeoutError):
                await ready(True)
            return called

    async def close(self) -> None:
        with contextlib.closing(self._strand):
            if self.has("close"):
                await self.ask("close")
        self.environment = None

    async def _run(
        self, name: str, definition: Any, work: Callable[[], Any], strand: Strand | None, is_exclusive: bool = False
    ) -> Called:
        seconds = _NO_LIMIT if hasattr(definition, "keeps_its_own_time") else self._grpo.tool_timeout
        place, on_main = place_of(name, definition)._replace(kind="tool"), self._grpo.tool_workers == 1
        queued = Queued()
        watching = asyncio.create_task(queued.watch(seconds))
        try:
            called = await call_within(
                seconds,
                lambda: queued.resolve(work(), seconds),
                place,
                on_main=on_main,
                strand=strand,
                is_exclusive=is_exclusive,
            )
        finally:
            watching.cancel()
        if called.has_hung and queued.was_held_up:
            return Called(error=LoopBlocked(_BLOCKED))
        # TRL calls tools on the main thread, so those written for it may set alarms or share a connection.
        error = called.error
        if isinstance(error, ValueError | sqlite3.ProgrammingError) and _NEEDS_THE_MAIN_THREAD.match(str(error)):
            raise UsageError(f"{name} works only on the main thread ({one_line(error)}). Set grpo.tool_workers=1.")
        return Called(error=TimeoutError(f"no answer within {seconds:g} s")) if called.has_hung else called


def arguments_for(function: Callable[..., Any], row: Row) -> Row:
    """Copies of the columns that a function takes by name: a group's episodes share one row."""
    parameters = inspect.signature(function).parameters.values()
    columns = {name: copied(value) for name, value in row.items() if name != TOOL_SCHEMAS}
    for p in parameters:
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in columns:
            raise UsageError(
                f"{getattr(function, '__qualname__', name_of(function))} needs the column {p.name!r}, "
                f"and the row has: {', '.join(columns)}. Rename the parameter, or add the column."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return columns
    return {parameter.name: columns[parameter.name] for parameter in parameters if parameter.name in columns}
