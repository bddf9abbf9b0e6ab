"""A recipe in the making, and its source."""

from dataclasses import dataclass, field
from typing import Any

from kit.recipe.loading import literal

_WIDTH = 120


class Code(str):
    """Python source, where any other string is text."""


@dataclass
class Draft:
    goal: str
    """Ends the sentence "Teach the model to"."""
    rewards: str
    data: dict[str, Any]
    model: str = "Qwen/Qwen2.5-1.5B-Instruct"
    bits: int = 16
    grpo: dict[str, Any] = field(default_factory=dict)
    tools: str = ""
    imports: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    """Constants and functions, which go above the recipe."""
    notes: list[str] = field(default_factory=list)
    """What the user should know before training it."""

    def source(self, about: str, max_prompt_tokens: int) -> str:
        summary = literal(f"Teach {self.model.rpartition('/')[2]} to {self.goal}, from {about}.")
        grpo: dict[str, Any] = {"steps": 250, "group_size": 8, "prompts_per_step": 4, "learning_rate": 1e-5}
        grpo |= {"max_prompt_tokens": max_prompt_tokens, "max_new_tokens": 512} | self.grpo
        data = {name: value for name, value in self.data.items() if value is not None}
        parts = [
            _call("model=Model", self.model, bits=self.bits),
            _call("data=Data", data.pop("source"), **data),
            *([f"    tools={self.tools},"] if self.tools else []),
            f"    rewards={self.rewards},",
            _call("grpo=GRPO", **grpo),
        ]
        head = [f'""{summary}""', "\n".join(self.imports)]
        head.append(f"from kit import GRPO, Data, Model, Recipe, rewards{', tools' if self.tools else ''}")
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
