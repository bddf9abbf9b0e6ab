"""A recipe as run.json holds it, and what differs between two."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kit.recipe import GRPO, Data, Eval, Lora, Model, Recipe, WarmStart
from kit.recipe.frozen import Part
from kit.runs.files import to_json
from kit.support.text import redact, shorten

# None of these changes what is learnt. The data is compared by its fingerprint, so that it can move.
_MAY_CHANGE = {
    "file", "data.source", "data.system", "data.encoding", "warm_start.data.source", "model.device",
    "model.sampler", "model.memory_share", "grpo.steps", "grpo.micro_batch", "grpo.save_every",
    "grpo.save_minutes", "grpo.keep_checkpoints", "grpo.reward_timeout", "grpo.report_to", "grpo.run_name",
    "eval.every",
}  # fmt: skip
_PARTS: dict[str, type[Part]] = {
    "model": Model, "lora": Lora, "data": Data, "grpo": GRPO, "eval": Eval, "warm_start": WarmStart,
}  # fmt: skip


def snapshot(recipe: Recipe, definitions: Mapping[str, str]) -> dict[str, Any]:
    """`definitions` describes each reward by name."""
    record = recipe.model_dump(exclude={"rewards": True, "data": True, "warm_start": {"data"}})
    record["data"] = _data(recipe.data)
    if recipe.warm_start:
        record["warm_start"]["data"] = recipe.warm_start.data and _data(recipe.warm_start.data)
    for field in ("name", "adapter"):
        record["model"][field] = _absolute(record["model"][field])
    record["rewards"] = {
        name: {"weight": weight, "definition": definitions[name]} for name, _, weight in recipe.rewards
    }
    return json.loads(redact(to_json(record)))


def with_defaults(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record with the fields that were added after it was written. Their defaults keep what its run did."""
    filled = dict(record)
    for name, part in _PARTS.items():
        if isinstance(record.get(name), dict):
            added = {key: field for key, field in part.model_fields.items() if key not in record[name]}
            defaults = json.loads(to_json({key: field.default for key, field in added.items()}))
            filled[name] = with_defaults(record[name]) | defaults
    return filled


def differences(old: Mapping[str, Any], new: Mapping[str, Any], ignore: set[str] = _MAY_CHANGE) -> list[str]:
    before, after = dict(flatten(with_defaults(old))), dict(flatten(with_defaults(new)))
    return [
        f"{path}: {shorten(repr(before.get(path)), 100)} -> {shorten(repr(after.get(path)), 100)}"
        for path in {**before, **after}
        if path not in ignore and before.get(path) != after.get(path)
    ]


def flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _data(data: Data) -> dict[str, Any]:
    source = _absolute(data.source) if isinstance(data.source, str) else None  # None: rows made in Python
    return {"source": source, **data.model_dump(exclude={"source", "map", "held_out_source"})}


def _absolute(name: str | None) -> str | None:
    return str(Path(name).resolve()) if name and Path(name).exists() else name
