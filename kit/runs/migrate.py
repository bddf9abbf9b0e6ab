"""Read the run.json of an earlier release as today's."""

import ast
import re
from typing import Any

from kit.rewards.definition import checksum_of
from kit.support.text import redact

_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A wrapper quotes the definitions of its parts. Any other quoted text, such as a rubric, is passed over.
_PIECE = re.compile(rf"(?:\b(function|reward|when)=)?({_LITERAL})| with \{{.*", re.DOTALL)
_LAST_CLASS = re.compile(r", (\w+ \(source \w{8}\))$")


def migrated(info: dict[str, Any]) -> dict[str, Any]:
    """Drop the values that users' functions held, since any may be a key. It changes `info` in place."""
    recipe = info.get("recipe") or {}
    for entry in recipe.get("rewards", {}).values():
        written, values = entry["definition"], entry.pop("values", None)
        entry["definition"] = _without_values(written)
        if values or entry["definition"] != written:  # `kit compare` still has to tell such rewards apart
            entry["bound_checksum"] = checksum_of(f"{written} {values}")
    for name, written in recipe.get("tools", {}).items():
        recipe["tools"][name] = _without_values(written)
    for name, written in recipe.get("environment", {}).items():
        recipe["environment"][name] = ", ".join(dict.fromkeys([_without_values(written), *_class_after(written)]))
    for data in (recipe.get("data"), (recipe.get("warm_start") or {}).get("data")):
        if data and data.get("map"):
            data["map"] = _without_values(data["map"])
    return info


def migrated_episode(record: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's episode. Earlier releases saved one advantage for it, and left out what was as usual."""
    if "advantages" in record:
        return record
    mask = record.get("loss_mask", [1] * len(record["ids"]))
    usual: dict[str, Any] = {"loss_mask": mask, "images": [], "faults": [], "interaction": None}
    usual |= {"messages": [{"role": "assistant", "content": record["text"]}]}
    usual |= {"stop_reason": "truncated" if record["cut_off"] else "finished"}
    return usual | record | {"rewards": record["scores"], "advantages": [record["advantage"] * own for own in mask]}


def _without_values(definition: str) -> str:
    def cleaned(piece: re.Match[str]) -> str:
        option, literal = piece.groups()
        return f"{option}={_without_values(ast.literal_eval(literal))!r}" if option else literal or ""

    return redact(_PIECE.sub(cleaned, definition))


def _class_after(factory: str) -> list[str]:
    return _LAST_CLASS.findall(factory) if " with {" in factory else []
