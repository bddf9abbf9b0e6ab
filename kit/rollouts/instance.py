"""One episode's tools and environment instance, and the jobs that call them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from kit.core.episodes import Row
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.execution.event_loop import resolve
from kit.execution.randomness import OwnRandomness
from kit.recipe.environment import Factory, Tool, class_of, is_game, methods_of, name_of
from kit.rendering.tool_signatures import converted
from kit.rewards.calling import copied, place_of
from kit.rollouts.runner import Job, Strand
from kit.support.errors import ToolError, UsageError


class Instance:
    def __init__(self, tools: Sequence[Tool], factory: Factory | None, row: Row) -> None:
        self.row, self.schemas = row, row.get(TOOL_SCHEMAS)
        self.kind = class_of(factory) if factory else None
        self.environment: Any = None
        """The user's own object, once `reset` has made it."""
        self.opening = ""
        """How the model's next turn starts before it writes."""
        self.strand = Strand()
        self._tools, self._factory = {name_of(tool): tool for tool in tools}, factory

    @property
    def is_game(self) -> bool:
        return self.kind is not None and is_game(self.kind)

    @property
    def is_done(self) -> bool:
        """As it says by setting `self.done`."""
        return getattr(self.environment, "done", None) is True

    def has(self, method: str) -> bool:
        return hasattr(self.environment, method)

    def reset(self) -> Job:
        """The global generators are seeded too, so that a class which takes no seed still gives its group one task."""
        assert self._factory and self.kind
        factory, reset = self._factory, getattr(self.kind, "reset", None)

        def begin() -> Any:
            self.environment = factory()
            result = self.environment.reset(**_columns_for(self.environment.reset, self.row)) if reset else None
            return resolve(result, None) if inspect.isawaitable(result) else result

        seed = self.row.get("seed")
        randomness = OwnRandomness(seed % 2**32 if isinstance(seed, int) else sum(map(ord, str(seed))))
        return self._job("reset", lambda: randomness.call(begin), reset or self.kind)

    def ask(self, method: str, *arguments: Any) -> Job:
        bound = getattr(self.environment, method)
        return self._job(method, functools.partial(bound, *arguments), bound)

    def call(self, name: str, arguments: dict[str, Any]) -> Job:
        """Only what the model was shown can be called, whatever else the instance has."""
        methods = methods_of(self.kind) if self.kind else {}
        tool = getattr(self.environment, name) if name in methods else self._tools.get(name)

        def work() -> Any:
            if tool is None:
                raise ToolError(f"there is no tool {name!r}. The tools are: {', '.join([*self._tools, *methods])}.")
            result = tool(**converted(tool, copied(arguments)))
            return list(result) if inspect.isgenerator(result) else result

        place = place_of(name, tool or work)._replace(kind="tool")
        return Job(work, place, self.strand if name in methods else None, hasattr(tool, "keeps_its_own_time"))

    def _job(self, name: str, work: Callable[[], Any], definition: Callable[..., Any]) -> Job:
        return Job(work, place_of(name, definition)._replace(kind="tool"), self.strand)


def _columns_for(reset: Callable[..., Any], row: Row) -> Row:
    """Copies of those that it takes: a group's episodes share one row."""
    parameters = inspect.signature(reset).parameters.values()
    columns = {name: copied(value) for name, value in row.items() if name != TOOL_SCHEMAS}
    for p in parameters:
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in columns:
            raise UsageError(
                f"{reset.__qualname__} needs the column {p.name!r}, and the row has: {', '.join(columns)}. "
                "Rename the parameter, or add the column."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return columns
    return {parameter.name: columns[parameter.name] for parameter in parameters if parameter.name in columns}
