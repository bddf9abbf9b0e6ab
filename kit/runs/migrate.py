"""Read a run that an earlier release wrote as today's: its run.json, eval.json, checkpoints and copy of the recipe."""

import ast
import contextlib
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import safetensors

from kit.recipe import GRPO, Data, Eval, Lora, Model, Recipe, WarmStart, passthrough
from kit.recipe.frozen import Part
from kit.recipe.loading import RecipeLike, run_file
from kit.recipe.model import EMBEDDINGS
from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.fences import fenced  # noqa: F401
from kit.rewards.definition import checksum_of
from kit.runs.records import RunRecord
from kit.support.arguments import reading_a_run
from kit.support.strict_json import to_json
from kit.support.text import REDACTED, redact

_PARTS: dict[str, type[Part]] = {
    "model": Model, "lora": Lora, "data": Data, "grpo": GRPO, "eval": Eval, "warm_start": WarmStart,
}  # fmt: skip
_MOVED_MODULES = {"kit.rewards.fences": __name__}  # a shipped recipe imported `fenced` and `final_part` from it
_OPTIMISTIC = (
    "It was picked on these same prompts, so the gain is optimistic. For a fair figure, give `kit eval` other "
    "prompts with --data."
)
_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A wrapper quotes the definitions of its parts. Any other quoted text, such as a rubric, is passed over.
_PIECE = re.compile(rf"(?:\b(function|reward|when)=)?({_LITERAL})| with \{{.*", re.DOTALL)
_LAST_CLASS = re.compile(r", (\w+ \(source \w{8}\))$")


def migrated(info: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run.json with all of today's keys. It changes `info` in place."""
    recipe = info["recipe"]
    if "same_game" not in info["data"]:  # 0.1.0, which held out seeds and not tasks
        info["data"]["same_game"], info["predates_auto"] = bool(recipe.get("environment")), True
        if recipe["data"].get("edition", 1) == 1:
            info["may_be_redacted"] = True
        if "template_time" not in info:
            started = datetime.fromisoformat(info["started"]).astimezone()
            info["template_time"] = started.replace(tzinfo=None).isoformat()
        if (lora := recipe["model"]["lora"]) and lora["targets"]:
            lora["targets"] = _adapted(lora["targets"], folder)
    recipe["grpo"] = passthrough.in_effect(recipe["grpo"], GRPO.model_fields)
    _drop_values(recipe)
    for entry in recipe["rewards"].values():
        if "compares" not in entry:
            entry["compares"] = _compares(entry["definition"])
    _fit_fields(recipe)
    return info


def recipe_in(file: Path, home: Path) -> Recipe:
    """Execute the recipe file of a run, with the imports and settings that were allowed when it trained."""
    token = reading_a_run.set(True)
    try:
        recipe = run_file(file, home, _migrated_source)
    finally:
        reading_a_run.reset(token)
    return recipe.replace(grpo=GRPO(**passthrough.in_effect(dict(recipe.grpo), GRPO.model_fields)))


def migrated_recipe(recipe: RecipeLike) -> RecipeLike:
    """The recipe that a path to a run's own copy holds. Any other name, path or recipe is returned as it is."""
    if isinstance(recipe, Recipe) or (file := Path(recipe).expanduser().resolve()).name != "recipe.py":
        return recipe
    return recipe_in(file, file.parent) if file.is_file() and file.with_name("run.json").is_file() else recipe


def with_its_context(recipe: Recipe, info: RunRecord) -> Recipe:
    """A run's recipe, with the prompts that it began with. 0.1.0 put no context in them."""
    if not info.predates_auto:
        return recipe
    stage = recipe.fixed_warm_start
    sources = {"data": recipe.data, "warm_start.data": stage and stage.data}
    return recipe.replace({f"{path}.context": () for path, data in sources.items() if data and data.context is None})


def migrated_evaluation(record: dict[str, Any]) -> dict[str, Any]:
    """An eval.json. 0.1.0 judged the weights that it picked on the prompts that picked them, and did not say so."""
    if record.get("picked", {}).get("evaluations", 0) <= 1 or "picked_on" in record:
        return record
    return record | {"warnings": [*record.get("warnings", []), _OPTIMISTIC]}


def redaction_warning(info: RunRecord, rows: Any = None) -> str | None:
    """A warning for a run whose prompt format, or these `rows`, the first release redacted as if they held a key."""
    if info.may_be_redacted:
        data, options = info.recipe.data, info.recipe.grpo.chat_template_kwargs
        shown = [info.chat_template, info.system_prompt, data.template, data.example, options, rows]
        if REDACTED in to_json(shown):
            return (
                f"The run's prompts hold {REDACTED}, which grpo-kit 0.1.0 wrote in place of text that looked like a "
                "key. If training saw other text there, put it back in run.json and held_out.jsonl."
            )
    return None


def final_part(text: str) -> str:
    return final_answer(text).part


def _migrated_source(tree: ast.Module) -> ast.Module:
    """Rewrite an old recipe's syntax tree with today's modules, and without `data.edition`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            node.module = _MOVED_MODULES.get(node.module, node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Data", ".replace")):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "edition"]
        elif isinstance(node, ast.Dict):
            kept = [i for i, key in enumerate(node.keys) if not (key and ast.unparse(key).endswith("data.edition'"))]
            node.keys, node.values = [node.keys[i] for i in kept], [node.values[i] for i in kept]
    return tree


def _fit_fields(record: dict[str, Any]) -> None:
    """Give its default to each field that was added since the record was written."""
    for name, part in _PARTS.items():
        if isinstance(settings := record.get(name), dict):
            _fit_fields(settings)
            settings.pop("edition", None)
            defaults = {key: field.default for key, field in part.model_fields.items() if not field.is_required()}
            settings |= json.loads(to_json({key: value for key, value in defaults.items() if key not in settings}))


def _adapted(targets: list[str], folder: Path) -> list[str] | None:
    """The LoRA targets that the saved adapter has in its language model. One that matched nothing was let through."""
    for file in folder.rglob("adapter_model.safetensors"):
        with contextlib.suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(file, "numpy") as saved:
            names = " ".join(name for name in saved.keys() if not re.search("vision|visual|audio", name))  # noqa: SIM118
            found = [target for target in targets if target in EMBEDDINGS or f".{target}." in names]
            return None if set(found) <= set(EMBEDDINGS) else found
    return targets


def _drop_values(recipe: dict[str, Any]) -> None:
    """Drop the values that users' functions held, since any may be a key."""
    for entry in recipe["rewards"].values():
        written, values = entry["definition"], entry.pop("values", None)
        entry["definition"] = _without_values(written)
        if values or entry["definition"] != written:  # `kit compare` still has to tell such rewards apart
            entry["bound_checksum"] = checksum_of(f"{written} {values}")
    for name, written in recipe.get("tools", {}).items():
        recipe["tools"][name] = _without_values(written)
    for name, written in recipe.get("environment", {}).items():
        recipe["environment"][name] = ", ".join(dict.fromkeys([_without_values(written), *_class_after(written)]))
    stage = recipe.get("warm_start")
    for data in (recipe.get("data"), stage.get("data") if isinstance(stage, dict) else None):
        if data and data.get("map"):
            data["map"] = _without_values(data["map"])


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


def _compares(definition: str) -> bool:
    parts = (ast.literal_eval(literal) for option, literal in _PIECE.findall(definition) if option)
    return "compare=True" in _PIECE.sub("", definition) or any(map(_compares, parts))


def _class_after(factory: str) -> list[str]:
    return _LAST_CLASS.findall(factory) if " with {" in factory else []
