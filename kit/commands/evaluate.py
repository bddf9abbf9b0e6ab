"""`kit eval`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kit.commands import run_prompts
from kit.commands.evaluate_recipe import baseline
from kit.commands.loaded_model import load_base_of
from kit.commands.preflight import (
    chat_format_or_guess,
    require_agent_columns,
    require_answers_for_pass_at,
    resetter,
    start_judges,
)
from kit.commands.retention import RetentionProbe
from kit.commands.run import Run, RunLike, recorded_recipe
from kit.core.episodes import Row
from kit.data.mapping.tool_schemas import with_schemas
from kit.data.retain_rows import retain_rows
from kit.data.seen_prompts import RecipePromptFormat, SeenPrompts
from kit.data.splits import TRAINED_ON, Prompts
from kit.evaluation.baseline import Baseline
from kit.evaluation.halves import PickedOn, picked_on
from kit.evaluation.replies import reply_to, samples_for_each, side_by_side
from kit.evaluation.results import NO_VERDICT, Evaluation, about_the_rate, about_the_run, evaluation_record
from kit.recipe import Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.rendering.chat_format import ChatFormat
from kit.report.meter import metering
from kit.rewards.calling import require_columns
from kit.runs import files, images
from kit.runs.folder import RunFolder
from kit.runs.migrate import recipe_in, redaction_warning, with_its_context
from kit.support.errors import Dropped, UsageError, did_you_mean
from kit.support.listing import recipe_files, source_of
from kit.support.log import quietly
from kit.support.text import REDACTED, is_redacted

_PICKED_ON = "prompt was used to pick these weights"


def evaluate(
    run: RunLike | RecipeLike,
    *,
    data: Any = None,
    checkpoint: int | str | None = None,
    recipe: RecipeLike | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Evaluation | Baseline:
    """Score a run's model before and after training again, and keep the result under its evals/. Given a recipe,
    its name or its file, score the untrained model, and say whether GRPO has anything to work with.

    `data` is any source of other prompts; those that trained or picked the weights are left out. `checkpoint` is a
    step, "best", "last" or "warm_start". `recipe` gives other rewards; without it, the run's copy of its recipe file is
    executed for them. `changes` sets fields by dotted path, such as `{"eval.pass_at": 8}`.
    """
    changes = dict(changes or {})
    if not isinstance(run, Recipe) and not _names_a_recipe(run):
        return _evaluate_run(run, data, checkpoint, recipe, changes)
    if checkpoint is not None or recipe is not None:
        raise UsageError("--checkpoint and --recipe go with a run folder, and this is a recipe. Leave them out.")
    own = load_recipe(run if isinstance(run, Recipe) else Path(run))
    return baseline(own.replace(_reading(data, own.data.source) | changes), has_other_prompts=data is not None)


def _names_a_recipe(given: RunLike) -> bool:
    """Whether this names a recipe. A run folder comes before a recipe of the same name."""
    path = Path(given).expanduser()
    if isinstance(given, Run) or RunFolder(path).info_file.exists():
        return False
    if str(given).replace("_", "-") in recipe_files() or (path.suffix == ".py" and not path.is_dir()):
        return True
    if path.exists() or len(path.parts) > 1:
        return False
    hint = did_you_mean(str(given), recipe_files(), "`kit runs` and `kit recipes` list those that there are.")
    raise UsageError(f"{path} is not a run folder, nor a recipe. {hint}")


def _reading(data: Any, own_source: Any) -> dict[str, Any]:
    """The changes that put other prompts in place of a recipe's."""
    if data is None:
        return {}
    is_same = isinstance(data, str) and isinstance(own_source, str) and data == own_source
    return {"data.source": data} | dict.fromkeys(["data.split", "data.limit", *([] if is_same else ["data.config"])])


def _evaluate_run(
    run: RunLike, data: Any, checkpoint: int | str | None, recipe: RecipeLike | None, changes: dict[str, Any]
) -> Evaluation:
    folder = RunFolder.open(run)
    info, weights, start = folder.info(), folder.weights(checkpoint), folder.starting_weights()
    changes = _reading(data, info.recipe.data.source) | changes
    warnings: list[str] = []
    code = load_recipe(recipe) if recipe else getattr(run, "recipe", None) or _own_recipe(folder, warnings)
    settings = recorded_recipe(folder, trust_remote_code=True)
    own = {"rewards": code.rewards, "data.map": code.data.map, "eval.metric": code.eval.metric}
    own |= {"tools": code.tools, "environment": code.environment, "agent": code.agent}
    _require_same_kind(folder, code)
    if not recipe:  # as it trained, with whatever --set changed then
        own |= {f"rewards.{name}.weight": weight for name, weight in info.recipe.reward_weights.items()}
        own["eval.metric"] = info.recipe.eval.metric
    settings = settings.replace(own | changes)
    picked = picked_on(folder, checkpoint)
    if has_other_prompts := any(path.startswith("data.") for path in changes):
        rows, dropped = _other_rows(folder, settings, chat_format_or_guess(settings)[0], picked)
    else:
        rows, dropped = folder.held_out(), {}
        images.restore(folder.path, rows)
        if settings.is_multi_turn:  # a tool may have changed, and the model must be shown those that will run
            rows = [with_schemas(settings, row) for row in rows]
    if not rows:
        raise UsageError(f"{folder.path} held no prompts out. Give some with --data.")
    require_columns(settings, {name for row in rows for name in row})
    require_agent_columns(settings, rows[:1])
    require_answers_for_pass_at(settings, rows)
    retain = _rows_to_retain(folder, settings, changes, warnings)

    later = {"warm_start": folder.warm_start_weights, "after": weights}
    later = {stage: place for stage, place in later.items() if place.exists()}
    with metering() as meter, quietly():
        meter.phase(f"Loading {settings.model.name}")
        start_judges(settings)
        model = load_base_of(folder, settings)
        episodes = len(rows) * samples_for_each(settings) * (1 + len(later))
        meter.phase(f"Answering {len(rows):,} prompts with each model", episodes)
        stages, policy = {}, model.policy
        probe = RetentionProbe(model, retain, warnings.append) if retain else None
        for stage, place in {"before": start, **later}.items():
            if place:
                model.policy.load(place)
            stages[stage] = reply_to(meter.counting(model.collector(settings)), settings, rows)
            if probe and stage == "before":
                general = probe.before(), policy.copy_weights() if start else policy.initial
        judged = side_by_side(stages, settings, rows)
        record = evaluation_record(judged, settings, None if has_other_prompts else picked)
        if probe:
            meter.phase(f"Answering {len(retain):,} general prompts")
            record["retention"] = probe.compare(*general, folder)
    name = folder.warm_start.name if weights == folder.warm_start_weights else weights.name
    record |= {"weights": name, "data": str(data) if isinstance(data, str | Path) else None, "dropped": dropped}
    is_picked = bool(info.picked) and folder.step_of(weights) == folder.step_of(folder.final_weights)
    record |= about_the_run(info, is_picked and not has_other_prompts) | about_the_rate(folder)
    if has_other_prompts and (gaps := run_prompts.gaps(folder)):
        warnings += gaps
        if record["verdict"] == "better":  # which it would be on prompts that it has learnt by heart
            record |= {"verdict": NO_VERDICT, "may_have_trained_on": True}
    warnings += filter(None, [redaction_warning(info, rows)])
    record |= {"warnings": warnings} if warnings else {}
    folder.add_evaluation(record)
    return Evaluation(record)


def _rows_to_retain(folder: RunFolder, settings: Recipe, changes: dict[str, Any], warnings: list[str]) -> list[Row]:
    """The rows to measure forgetting on. The run has a copy of the user's own, whose source may be gone."""
    if isinstance(settings.eval.retain, bool) or any(path.startswith("eval.retain") for path in changes):
        rows, notes = retain_rows(settings, chat_format_or_guess(settings)[0])
        warnings += notes
        return rows
    if not folder.retention_start_file.exists():
        raise UsageError(f"{folder.retention_start_file} is missing. Add --set eval.retain=FILE, or true or false.")
    return files.read_json(folder.retention_start_file)["rows"]


def _require_same_kind(folder: RunFolder, code: Recipe) -> None:
    for part in ("tools", "environment", "agent"):
        if getattr(folder.info().recipe, part) and not getattr(code, part):
            raise UsageError(f"{folder.path} was trained with Recipe({part}=...). Give a --recipe that has that too.")


def _own_recipe(folder: RunFolder, warnings: list[str]) -> Recipe:
    """Load a run's recipe from its copy, or from the original where that is the same but for the blanked keys."""
    recorded, file = folder.info().recipe, folder.recipe_file.resolve()
    original = Path(recorded.file or file)
    if file.exists():
        if REDACTED in source_of(file):
            if original.is_file() and original != file and is_redacted(source_of(file), of=source_of(original)):
                file = original
            else:
                warnings.append(f"The rewards come from a file with {REDACTED} in it. If they need that, use --recipe.")
        recipe = recipe_in(file, home=original.parent)
        if {name for name, _, _ in recipe.rewards} == recorded.rewards.keys():
            return with_its_context(recipe, folder.info())
    raise UsageError(f"The rewards of {folder.path} were made in a notebook or a script. Give them with --recipe.")


def _other_rows(
    folder: RunFolder, settings: Recipe, chat: ChatFormat, picked: PickedOn
) -> tuple[list[Row], dict[str, int]]:
    trained, prompt_format = SeenPrompts(run_prompts.recorded_signatures(folder)), RecipePromptFormat.of(settings)
    picking = SeenPrompts(run_prompts.picking_marks(folder, picked))

    def if_new(row: Row) -> Row:
        if trained.include(row, prompt_format):
            raise Dropped(TRAINED_ON)
        if picked and picking.include(row, prompt_format):
            raise Dropped(_PICKED_ON)
        return row

    data = settings.data.replace(held_out=0, held_out_split=None, held_out_source=None)
    seen = SeenPrompts([*trained.signatures, *picking.signatures])
    prompts = Prompts(settings, chat, data, finish=if_new, seen=seen, reset=resetter(settings, chat))
    return prompts.unseen(), dict(+prompts.dropped)
