"""The part of `kit check` that measures a teacher, or a hint that a cold start could use."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from kit.checks.findings import Check, Finding, warning
from kit.commands.loaded_model import LoadedModel
from kit.commands.loaded_teacher import LoadedTeacher
from kit.core.episodes import Group, episodes_of
from kit.data.lessons import SOLUTION
from kit.data.mapping.columns import first_of
from kit.data.splits import Prompts
from kit.evaluation import teacher_gap
from kit.recipe import Teacher
from kit.report.meter import Meter
from kit.rewards.marks import full_marks
from kit.training.cold_start import is_cold, probe_of
from kit.training.distillation import teacher_kl

_SAME = 0.01  # nats a token, which 16-bit rounding alone can make
_SOLUTIONS = (SOLUTION, "worked_solution", "rationale", "explanation", "reasoning")


def with_teacher(check: Check, model: LoadedModel, prompts: Prompts, groups: Sequence[Group], meter: Meter) -> Check:
    """Add the teacher's score and KL, or else the advice to use a hint."""
    recipe = model.plan.recipe
    if not recipe.teacher:
        return _with_hint_advice(check, model, prompts, groups, meter)
    teacher, findings, blocks = LoadedTeacher(model, recipe.teacher, model.policy.copy_weights()), [], []
    record = {"kl": (kl := _kl(teacher, model, groups))}
    if kl is not None:
        blocks.append(f"KL to the teacher: {kl:.3f} a token, on the student's samples.")
    if kl is not None and abs(kl) < _SAME:
        findings.append(warning("There is nothing to learn from the teacher: it writes as the student already does."))
    if recipe.rewards.functions:
        rows = prompts.first(max(len(episodes_of(groups)), teacher_gap.PROMPTS))
        meter.phase(f"Scoring the teacher and the student on {len(rows)} prompts", 2 * len(rows))
        if not (gap := teacher.gap(rows, meter.counting)):
            findings.append(warning(teacher_gap.UNSCORED))
        elif gap.verdict == "better":
            blocks.append(gap.text(recipe))
        else:
            findings.append(Finding("error" if gap.verdict == "worse" else "warning", None, gap.text(recipe)))
        record |= gap.as_json() if gap else {}
    return Check(
        [*check.findings, *findings], (check.sampled or {}) | {"teacher": record}, [*check.sample_blocks, *blocks]
    )


def _kl(teacher: LoadedTeacher, model: LoadedModel, groups: Sequence[Group]) -> float | None:
    grpo = model.plan.recipe.grpo.replace(report_to="none")
    with model.scratch_learner(grpo) as learner:
        (graded,) = teacher.distillation(learner, lambda _: None).graded([list(groups)])
    episodes = episodes_of(graded)
    return teacher_kl(episodes, [list(compress(e.sampler_log_probs, e.loss_mask)) for e in episodes])


def _with_hint_advice(
    check: Check, model: LoadedModel, prompts: Prompts, groups: Sequence[Group], meter: Meter
) -> Check:
    recipe, rows = model.plan.recipe, prompts.first(teacher_gap.PROMPTS)
    column = first_of(_SOLUTIONS, rows)
    if not (column and is_cold(probe_of(groups, recipe, full_marks(recipe, rows) or 1.0))):
        return check
    meter.phase(f"Trying the column {column} as a hint", 2 * len(rows))
    gap = LoadedTeacher(model, Teacher(hint=column), model.policy.copy_weights()).gap(rows, meter.counting)
    if not (gap and gap.verdict == "better"):
        return check
    advice = (
        f"The column {column} helps as a hint: {gap.figures('the hinted model')}. To learn from it even where groups "
        f"tie, add teacher=Teacher(hint={column!r})."
    )
    return replace(check, findings=[*check.findings, warning(advice)])
