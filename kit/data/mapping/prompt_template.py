"""Filling `data.template`. It is not `str.format`, since prompts are full of braces that are text."""

import re
from collections.abc import Mapping
from typing import Any

MISSING: Any = object()
_PLACEHOLDER = re.compile(r"\{(\w[\w ]*(?:\.\w[\w ]*|\[[^\[\]{}]+\])*)\}")
_LATEX = re.compile(r"(?:\\[a-zA-Z]{2,}|\^|(?<=\w)_)(?:\{+[^{}]*\}+)+")


def paths(template: str) -> list[str]:
    """A template's placeholders, as they are written: `prompt`, `choices[0]`, `meta.topic`."""
    return list(dict.fromkeys(_PLACEHOLDER.findall(template)))


def names(template: str) -> list[str]:
    """The columns that a template asks for, in order. LaTeX's braces, as in `\\boxed{N}`, ask for none."""
    columns = (steps(path)[0] for path in paths(_LATEX.sub(" ", template)))
    return list(dict.fromkeys(name for name in columns if not name.isdigit()))


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Fill a template, in one pass. Braces that name no value stay as they are, and None is empty."""

    def text(match: re.Match[str]) -> str:
        value = lookup(values, match[1])
        if value is MISSING:
            return match[0]
        return "" if value is None else str(value)

    return _PLACEHOLDER.sub(text, template)


def steps(path: str) -> list[str]:
    """Split a column path: `a.b[0]` is a, b and 0."""
    return [step.strip("'\"") for step in re.findall(r"[^.\[\]]+", path)] or [path]


def lookup(values: Mapping[str, Any], path: str) -> Any:
    """A column, or a value inside one, in any letter case. MISSING if there is none."""
    value = _inside(values, path)  # a column's own name may hold a dot
    if value is MISSING:
        value = values
        for step in steps(path):
            value = _inside(value, step)
    return value


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        if step in value:
            return value[step]
        return next((inner for key, inner in value.items() if str(key).lower() == step.lower()), MISSING)
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return MISSING
