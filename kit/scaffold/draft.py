"""A recipe in the making, and its source."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kit.core.episodes import Row
from kit.recipe.loading import literal

_WIDTH = 120


class Code(str):
    """Python source, where any other string is text."""


def solution_of(row: Row) -> str:
    return str(row.get("solution") or row.get("answer") or "")


@dataclass
class Draft:
    goal: str
    """Ends the sentence "Teach the model to"."""
    rewards: str
    data: dict[str, Any]
    model: str = "Qwen/Qwen2.5-1.5B-Instruct"
    grpo: dict[str, Any] = field(default_factory=dict)
    tools: str = ""
    imports: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    """Constants and functions, which go above the recipe."""
    notes: list[str] = field(default_factory=list)
    """What the user should know before training it."""
    labels: list[str] = field(default_factory=list)
    reasons: bool = False
    """Whether replies work towards their answer, which takes more tokens than the rows can show."""
    reply: Callable[[Row], str] = solution_of
    """A reply about as long as the model's to this row should be."""
    least_new_tokens: int = 0
    warm_start: bool = True

    def source(self, about: str) -> str:
        summary = literal(f"Teach {self.model.rpartition('/')[2]} to {self.goal}, from {about}.")
        data = {name: value for name, value in self.data.items() if value is not None}
        parts = [
            _call("model=Model", self.model),
            _call("data=Data", data.pop("source"), **data),
            *([f"    tools={self.tools},"] if self.tools else []),
            f"    rewards={self.rewards},",
            *(['    warm_start="auto",'] if self.warm_start else []),
            _call("grpo=GRPO", **self.grpo),
        ]
        head = [f'""{summary}""', "\n".join(self.imports)]
        sandbox = ", Sandbox" if "Sandbox(" in self.rewards else ""
        head.append(f"from kit import GRPO, Data, Model, Recipe{sandbox}, rewards{', tools' if self.tools else ''}")
        body = [f"\n{each}\n" if each.startswith("def ") else each for each in self.definitions]
        return "\n\n".join([*filter(None, head), *body, "\n".join(["recipe = Recipe(", *parts, ")\n"])])


def _call(start: str, /, *values: Any, **named: Any) -> str:
    arguments = [*map(_written, values), *(f"{name}={_written(value)}" for name, value in named.items())]
    line = f"    {start}({', '.join(arguments)}),"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"    {start}(", *(f"        {each}," for each in arguments), "    ),"])


def _written(value: Any) -> str:
    return value if isinstance(value, Code) else literal(value)
