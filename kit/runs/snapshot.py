"""A recipe as run.json holds it, and what differs between two."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit.recipe import Data, Recipe
from kit.recipe.bundle import RewardFunction
from kit.recipe.environment import OwnReward, class_of, factories_of, name_of
from kit.recipe.locations import recorded
from kit.rendering.jinja import template_text
from kit.rewards.base import Reward
from kit.rewards.calling import compares, parts_of
from kit.rewards.definition import Reach, definition_of
from kit.runs.records import ModelRecord, RecipeRecord, flatten
from kit.runs.teacher_source import TeacherSource
from kit.support.strict_json import to_json
from kit.support.text import redact, shorten

# None of these changes what is learnt. The data is compared by its fingerprint, so that it can move.
_MAY_CHANGE = {
    "file", "data.source", "data.system", "data.encoding", "warm_start.data.source", "model.device",
    "model.sampler", "model.memory_share", "grpo.steps", "grpo.micro_batch", "grpo.save_every",
    "grpo.save_minutes", "grpo.keep_checkpoints", "grpo.reward_timeout", "grpo.report_to", "grpo.run_name",
    "eval.every", "data.held_out_source", "data.map", "data.good_reply", "warm_start.data.map",
    "grpo.epochs", "grpo.tool_timeout", "grpo.tool_workers", "grpo.max_environments", "eval.patience",
    "model.sampler_timeout", "model.sampler_folder", "grpo.hours", "data.prove", "grpo.agent_timeout",
    "data.answer", "data.context", "data.decimal", "data.gold_is", "warm_start.data.context",
    "teacher.hint_tokens", "teacher.bits", "eval.retain",
}  # fmt: skip
_FUNCTIONS = ("tools", "environment", "agent", "advantage")
_CODE = {"rewards", "checksums", *_FUNCTIONS}
EDITED = "its code, or a value that it uses, was edited, and stored replies cannot show that it behaves the same"
_SOURCE = re.compile(r" \(source \w{8}\)")


def snapshot(recipe: Recipe, earlier: RecipeRecord | None = None) -> RecipeRecord:
    """Record a recipe. Its functions are as an `earlier` snapshot found them, since a call may change their state."""
    record = recipe.model_dump(
        exclude=dict.fromkeys(("data", "rewards", "teacher", *_FUNCTIONS), True)
        | {"warm_start": {"data"}, "eval": {"retain"}}
    )
    record["data"], retain = _data(recipe.data), recipe.eval.retain
    record["eval"]["retain"] = _data(retain)["source"] or "rows made in Python" if isinstance(retain, Data) else retain
    if stage := recipe.fixed_warm_start:
        record["warm_start"]["data"] = stage.data and _data(stage.data)
    if teacher := recipe.teacher:
        record["teacher"] = teacher.model_dump(exclude={"hint"}) | {"model": _absolute(teacher.model)}
        record["teacher"]["hint"] = f"{name_of(teacher.hint)}(row)" if callable(teacher.hint) else teacher.hint
    for field in ("name", "adapter"):
        record["model"][field] = _absolute(record["model"][field])
    record["model"]["chat_template"] = template_text(recipe.model.chat_template)
    code = earlier.model_dump(include=_CODE, exclude_unset=True) if earlier else _code(recipe)
    return RecipeRecord.model_validate(json.loads(to_json(record | code)))


def with_recorded_bits(recipe: Recipe, recorded: ModelRecord | None) -> Recipe:
    """An adapter fits the weights that it was trained on, so "auto" means the run's bits, on whatever device."""
    is_open = recipe.model.bits == "auto" and recipe.model.lora
    return recipe.replace({"model.bits": recorded.bits}) if recorded and is_open else recipe


def _code(recipe: Recipe) -> dict[str, Any]:
    record: dict[str, Any] = {}
    record["rewards"] = {name: _reward(function, weight, recipe) for name, function, weight in recipe.rewards}
    for part, functions in {"tools": recipe.tools, "agent": [recipe.agent], "advantage": [recipe.advantage]}.items():
        for function in filter(None, functions):
            record.setdefault(part, {})[name_of(function)] = redact(definition_of(function))
            record.setdefault("checksums", {})[f"{part}.{name_of(function)}"] = Reach(function).checksum
    if (teacher := recipe.teacher) and callable(teacher.hint):
        record.setdefault("checksums", {})["teacher.hint"] = Reach(teacher.hint).checksum
    if teacher and teacher.model and (digest := TeacherSource.of(teacher.model, recipe.model).digest):
        record.setdefault("checksums", {})["teacher.model"] = digest
    for factory in factories_of(recipe.environment):
        kind = class_of(factory)
        definitions = dict.fromkeys([definition_of(factory), definition_of(kind)])
        record.setdefault("environment", {})[kind.__name__] = redact(", ".join(definitions))
        record.setdefault("checksums", {})[f"environment.{kind.__name__}"] = _environment(recipe, kind.__name__)
    return record


def changes_since(old: RecipeRecord, new: RecipeRecord) -> list[str]:
    """The differences that forbid resuming, apart from the user's own rewards, which their scores decide."""
    changes, then, now = differences(_without_digests(old), _without_digests(new)), old.settings(), new.settings()
    for path in filter(then.get, new.checksums):
        evidence = f"checksums.{path}" if path in old.checksums else path  # without a checksum, its definition
        if then[evidence] != now[evidence]:
            changes.append(f"{path}: {'its weights have changed' if path == 'teacher.model' else EDITED}")
    return changes


def _without_digests(record: RecipeRecord) -> dict[str, Any]:
    settings = {path: value for path, value in record.settings().items() if not is_checksum(path)}
    settings |= {f"rewards.{name}.definition": _SOURCE.sub("", r.definition) for name, r in record.rewards.items()}
    if "teacher.model" in record.checksums:  # its weights stand for it, so it can move
        settings["teacher.model"] = "given"
    return settings | {path: "given" for path in settings if path.partition(".")[0] in _FUNCTIONS}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = dict(flatten(old)), dict(flatten(new))
    # Earlier releases recorded other checksums, or none.
    ignore = _MAY_CHANGE | {path for path in before.keys() ^ after.keys() if is_checksum(path)}
    return [
        f"{path}: {shorten(repr(before.get(path)), 100)} -> {shorten(repr(after.get(path)), 100)}"
        for path in {**before, **after}
        if path not in ignore and before.get(path) != after.get(path)
    ]


def is_checksum(path: str) -> bool:
    return path.startswith("checksums.") or (path.startswith("rewards.") and path.endswith("checksum"))


def comparable(value: Any) -> str:
    """A setting as text that is equal for equal values. A default of 30 is recorded as 30.0 once it is validated."""
    return to_json(float(value) if type(value) is int else value)


def differing_paths(recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    """The dotted paths at which flattened recipes differ."""
    paths = {path: None for recipe in recipes for path in recipe if path != "file"}
    return [path for path in paths if len({comparable(recipe.get(path)) for recipe in recipes}) > 1]


def _reward(function: RewardFunction, weight: float, recipe: Recipe) -> dict[str, Any]:
    definition = redact(definition_of(function))  # a judge's URL may hold a key
    record = {"weight": weight, "definition": definition, "compares": compares(function)}
    if isinstance(function, OwnReward) and recipe.agent:
        return record | {"checksum": Reach(recipe.agent).checksum}
    if isinstance(function, OwnReward):
        return record | {"checksum": _environment(recipe, function.__name__)}
    is_built_in = all(isinstance(part, Reward) for part in parts_of(function))
    return record if is_built_in else record | {"checksum": Reach(function).checksum}


def _environment(recipe: Recipe, name: str) -> str:
    """The checksum of an environment class, with all the factories that make it."""
    factories = [factory for factory in factories_of(recipe.environment) if class_of(factory).__name__ == name]
    return Reach([*factories, *map(class_of, factories)]).checksum


def _data(data: Data) -> dict[str, Any]:
    Reach([data.map, data.source if callable(data.source) else None])  # so that their keys are blanked too
    code = {
        "source": recorded(data.source),
        "held_out_source": recorded(data.held_out_source),
        "map": data.map and redact(definition_of(data.map)),
        "good_reply": data.good_reply if isinstance(data.good_reply, str) else None,
    }
    return data.model_dump(exclude=set(code)) | code


def _absolute(name: str | None) -> str | None:
    return str(Path(name).resolve()) if name and Path(name).exists() else name
