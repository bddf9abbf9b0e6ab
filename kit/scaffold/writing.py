"""Drafting a recipe, trying it on its data, and writing it only if it passes the check."""

import json
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.commands.check import check
from kit.commands.preflight import chat_format_or_guess
from kit.data.ambiguity import Ambiguous
from kit.recipe import Data, Recipe
from kit.recipe.loading import free_path, run_file, write_recipe
from kit.scaffold import answer_tasks, json_tasks, program_tasks, settings
from kit.scaffold.detection import task_of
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
            f"To train for a set time, such as an hour: kit train {self.name} --set grpo.hours=1",
        ]


def new_for_task(
    name: str | None,
    task: str | None,
    source: str,
    *,
    model: str | None = None,
    database: str | None = None,
    tests: str | None = None,
    reasoning: bool = False,
    changes: Mapping[str, Any],
) -> Written:
    if task is not None:
        task = "maths" if task.lower() == "math" else task.lower()
        if task not in TASKS:
            raise UsageError(f"There is no task {task!r}. {did_you_mean(task, TASKS)}")
    sample = SourceHead(_as_described(source, changes), database, tests, reasoning)
    try:
        return _written(sample, name, task or task_of(sample), model)
    except Ambiguous as doubt:
        ways = [f"--set {_setting(doubt.field, value)} {why}" for value, why in doubt.settings]
        raise sample.refusal(doubt.problem, ", or ".join(ways)) from None


def _setting(field: str, value: Any) -> str:
    return shlex.quote(f"data.{field}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")


def _written(sample: SourceHead, name: str | None, task: str, model: str | None) -> Written:
    source, database, tests, reasoning = str(sample.data.source), sample.database, sample.tests, sample.reasoning
    for option, value, owner in (("--database", database, "sql"), ("--tests", tests, "code")):
        if value and task != owner:
            raise UsageError(f"{option} goes with --task {owner}.")
    name = name or _name_from(source) or f"my-{task}"
    path = free_path(name)

    draft = TASKS[task](sample)
    if reasoning and not draft.reasons:
        raise UsageError(f"--reasoning is for choices, labels and short answers, and the task is {task}. Leave it out.")
    given = {field: value for field, value in sample.data if value != Data.model_fields[field].default}
    kept = {field: value for field, value in given.items() if field not in ("source", *_COLUMN_FIELDS)}
    draft.data = {"source": sample.data.source} | draft.data | kept
    draft.model = model or draft.model

    about = Path(source).name or source
    rows = _IMAGES_TRIED if task == "vision" else _ROWS_TRIED
    chat = chat_format_or_guess(_loaded(draft.source(about), rows))[0]
    settings.show_labels(draft, chat, has_system="system" in kept)
    recipe = _loaded(draft.source(about), rows)
    if task == "vision":  # images are slow to read, and their paths start at the source
        count = None
    else:
        spread, count = sample.spread
        recipe = recipe.replace({"data.source": spread, "data.config": None, "data.split": None, "data.limit": None})
    draft.grpo = settings.fitted(draft, recipe, chat, count) | draft.grpo
    text = draft.source(about)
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
