"""What all parts of a recipe share: frozen fields, plain errors, and overrides by dotted path."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, PydanticSchemaGenerationError, TypeAdapter, ValidationError

from kit.recipe.bundle import Bundle
from kit.support.arguments import plain, refuse_bool
from kit.support.errors import UsageError, did_you_mean
from kit.support.text import quoted

_WORDS = {"none": None, "null": None, "true": True, "false": False}


class Typed(str):
    """A value as typed after `--set`; the field that it is meant for decides what it means."""

    def read(self, annotation: Any) -> Any:
        if any(self in get_args(choice) for choice in get_args(annotation)):  # a literal, such as "none"
            return str(self)
        try:
            value = _WORDS[self.lower()] if self.lower() in _WORDS else json.loads(self)
            TypeAdapter(annotation).validate_python(value)
        except (ValueError, PydanticSchemaGenerationError):  # no JSON value is a bundle
            return str(self)
        return value


class Part(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    def __init__(self, /, **fields: Any) -> None:
        fields = {name: plain(value) for name, value in fields.items()}
        for name, value in fields.items():
            if field := type(self).model_fields.get(name):
                refuse_bool(f"{type(self).__name__}.{name}", value, field.annotation)
            else:
                self._check_unknown(name, value)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise UsageError(_explain(type(self).__name__, error)) from None

    @classmethod
    def _check_unknown(cls, name: str, value: Any) -> None:
        raise UsageError(f"{cls.__name__} has no field {name!r}. {did_you_mean(name, cls.model_fields)}")

    def replace(self, changes: Mapping[str, Any] | None = None, /, **fields: Any) -> Self:
        """A copy with some fields changed: `replace({"grpo.steps": 50})` or `replace(rewards=[...])`."""
        direct: dict[str, Any] = {}
        nested: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, value in {**(changes or {}), **fields}.items():
            name, _, rest = path.partition(".")
            field = type(self).model_fields.get(name)
            if rest:
                nested[name][rest] = value
            else:
                annotation = field.annotation if field else Any
                direct[name] = value.read(annotation) if isinstance(value, Typed) else value
        values = dict(self) | self._implied_by(direct) | direct
        for name, inner in nested.items():
            values[name] = self._changed_part(name, values.get(name) or self._new_part(name), inner)
        return type(self)(**values)

    def _changed_part(self, name: str, part: Any, changes: Mapping[str, Any]) -> Any:
        if not isinstance(part, Part):
            raise UsageError(f"{name} has no fields to set. Set {name} itself, or edit the recipe.")
        return part.replace(changes)

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Other fields that these changes reset."""
        return {}

    def _new_part(self, name: str) -> "Part | None":
        fields = type(self).model_fields
        kinds = {key: _part_in(field.annotation) for key, field in fields.items()}
        if name not in fields:
            parts = [key for key, kind in kinds.items() if kind or isinstance(getattr(self, key, None), Bundle)]
            hint = did_you_mean(name, parts) if parts else "Its fields take no dot after them."
            raise UsageError(f"{type(self).__name__} has no part {name!r}. {hint}")
        kind = kinds[name]
        return kind.model_construct() if kind else None


def _part_in(annotation: Any) -> type[Part] | None:
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Part)), None)


def _explain(part: str, error: ValidationError) -> str:
    reasons: dict[str, list[str]] = defaultdict(list)
    given = {}
    for problem in error.errors():
        place = f"{part}.{problem['loc'][0]}"
        if problem["type"] == "missing":
            return f"{place} is required."
        reasons[place].append(problem["msg"].removeprefix("Input ").removeprefix("should be "))
        given[place] = quoted(problem["input"], 80)
    return "\n".join(f"{at} should be {' or '.join(why)}; got {given[at]}." for at, why in reasons.items())
