"""Drafting a recipe, trying it on its data, and writing it only if it passes the check."""

import math
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.commands.check import check
from kit.commands.preflight import chat_format_or_guess
from kit.commands.preview import preview
from kit.recipe import Data, Recipe
from kit.recipe.loading import free_path, run_file, write_recipe
from kit.scaffold import answer_tasks, json_tasks, program_tasks
from kit.scaffold.draft import Draft
from kit.scaffold.source_head import SourceHead
from kit.support.display import Block, Note, Shown
from kit.support.errors import UsageError, did_you_mean

TASKS: dict[str, Callable[[SourceHead], Draft]] = {
    "maths": answer_tasks.maths,
    "code": program_tasks.code,
    "sql": program_tasks.sql,
    "json": json_tasks.records,
    "choice": answer_tasks.choice,
    "tools": json_tasks.tools,
    "vision": answer_tasks.vision,
}
_ROWS_TRIED, _IMAGES_TRIED = 2000, 100
_MOST_PROMPT_TOKENS = 8192
_IMAGE_TOKENS = (answer_tasks.IMAGE_SIDE // 32) ** 2  # Qwen3-VL's, for a square picture
_COLUMN_FIELDS = ("prompt", "answer", "image")


@dataclass(frozen=True)
class Written(Shown):
    name: str
    path: Path
    text: str
    warnings: Sequence[str]

    def _blocks(self) -> Sequence[Block]:
        return [
            self.text,
            *(Note(warning, "yellow") for warning in self.warnings),
            Note(f"Wrote {self.path}. Its first rows pass the model-free check.", "bold"),
            f"Next: kit data {self.name}, kit check {self.name} and kit train {self.name}",
        ]


def new_for_task(
    name: str | None,
    task: str,
    source: str,
    *,
    model: str | None = None,
    database: str | None = None,
    tests: str | None = None,
    changes: Mapping[str, Any],
) -> Written:
    task = "maths" if task.lower() == "math" else task.lower()
    if task not in TASKS:
        raise UsageError(f"There is no task {task!r}. {did_you_mean(task, TASKS)}")
    for option, value, owner in (("--database", database, "sql"), ("--tests", tests, "code")):
        if value and task != owner:
            raise UsageError(f"{option} goes with --task {owner}.")
    name = name or _name_from(source) or f"my-{task}"
    path = free_path(name)
    sample = SourceHead(_as_described(source, changes), database, tests)

    draft = TASKS[task](sample)
    given = {field: value for field, value in sample.data if value != Data.model_fields[field].default}
    kept = {field: value for field, value in given.items() if field not in ("source", *_COLUMN_FIELDS)}
    draft.data = {"source": sample.data.source} | draft.data | kept
    draft.model = model or draft.model

    about = Path(source).name or source
    rows = _IMAGES_TRIED if task == "vision" else _ROWS_TRIED
    roomy = _loaded(draft.source(about, _MOST_PROMPT_TOKENS), rows)
    text = draft.source(about, _room_for_prompts(roomy, task))
    result = check(_loaded(text, rows), model=False)
    if result.errors:
        errors = "\n".join(map(str, result.errors))
        raise sample.refusal(
            f"Nothing was written, since the recipe would fail its check:\n{errors}\n",
            f"--set data.answer=COLUMN if the gold is another, or try a --task other than {task}",
        )
    warnings = [f"note: {note}" for note in draft.notes] + [str(each) for each in result.findings if not each.by_design]
    return Written(name, write_recipe(path, text), text, warnings)


def _name_from(source: str) -> str:
    stem = Path(source).absolute().name.partition(".")[0]
    return "-".join(re.findall("[a-z0-9]+", stem.lower()))[:100]


def _as_described(source: str, changes: Mapping[str, Any]) -> Data:
    for path in changes:
        if not path.startswith("data.") or path == "data.source":
            raise UsageError(
                f"With kit new, --set takes fields of data, such as data.prompt. Edit {path} in the recipe."
            )
    return Data(source).replace({path.removeprefix("data."): value for path, value in changes.items()})


def _loaded(text: str, rows: int) -> Recipe:
    """The recipe that this source makes, on its first rows."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = run_file(write_recipe(Path(folder, "draft.py"), text), Path("recipes").absolute())
    return recipe.replace({"data.limit": min(recipe.data.limit or rows, rows)})


def _room_for_prompts(recipe: Recipe, task: str) -> int:
    """Half as much again as all but the longest in a hundred take, since one long prompt should not set the memory."""
    lengths = sorted(row["tokens"] for row in preview(recipe, rows=None).rows)
    usual = lengths[len(lengths) * 99 // 100]
    if not chat_format_or_guess(recipe)[0].backend:  # an estimate, which is low for digits and leaves images out
        usual += usual // 2 + (_IMAGE_TOKENS if task == "vision" else 0)
    least = 1024 if task == "tools" else 512  # so that another model's chat template fits too
    return min(max(256 * math.ceil(1.5 * usual / 256), least), _MOST_PROMPT_TOKENS)
