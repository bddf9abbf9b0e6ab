"""Where a teacher's weights go: in the student's own layers, beside them, or in RAM between its turns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kit.backends.backend import Backend
from kit.backends.loading.unsloth_tables import canonical
from kit.backends.sizing import estimates
from kit.core.budget import Budget
from kit.core.shape import Shape
from kit.planning.shapes import is_named_as_quantised, shape_of
from kit.recipe import Lora, Model, Recipe
from kit.runs.teacher_source import TeacherSource
from kit.support.errors import UsageError

_ROOM_KEPT = 0.5  # of the KV cache, or a teacher that stays would slow sampling more than moving it does


@dataclass(frozen=True)
class TeacherPlan:
    shape: Shape
    adapter: Path | None = None
    model: Model | None = None
    """The base that it loads for itself. None where it shares the student's."""
    size: float = 0
    """The bytes that it adds."""
    is_parked: bool = False
    """Whether it waits in RAM while the student samples and updates."""

    @property
    def resident(self) -> float:
        return self.size if self.model and not self.is_parked else 0

    @property
    def held_as(self) -> str:
        if not self.model:
            return "an adapter in RAM, on the student's weights" if self.adapter else "the student's own weights"
        where = "in RAM except while it grades" if self.is_parked else "beside the student"
        return f"{self.model.name} in {self.model.bits} bits, {where}"


def with_teacher(
    recipe: Recipe, backend: Backend, shape: Shape, budget_beside: Callable[[float], Budget]
) -> tuple[TeacherPlan, Budget]:
    """Place the teacher. `budget_beside` gives the student's budget with so many bytes of the device taken."""
    teacher, student, alone = recipe.teacher, recipe.model, budget_beside(0)
    assert teacher
    if teacher.model is None:
        return TeacherPlan(shape), alone
    source = TeacherSource.of(teacher.model, student)
    lora = source.model.lora
    is_same_base = (canonical(source.model.name), source.model.revision) == (canonical(student.name), student.revision)
    has_same_rank = not (lora and student.lora) or lora.rank == student.lora.rank
    if is_same_base and source.fits_in(student.lora) and (has_same_rank or shape.experts <= 1):
        size = 4 * shape.adapter_weights(lora.rank, lora.targets) if lora else 0
        return TeacherPlan(shape, source.adapter, size=size), replace(alone, teacher_visit=alone.logits + size)

    choices = [16, 4] if teacher.bits == "auto" else [teacher.bits]
    plans = [each for bits in choices if (each := _on_its_own(source, bits, backend, is_last=bits == choices[-1]))]
    plans += [replace(plans[-1], is_parked=True)] if backend.gpu else []
    for plan in plans:
        work = estimates.teacher_work(recipe.grpo_with_hints, plan.shape, alone.setup)
        budget = replace(budget_beside(plan.resident), teacher_visit=work + plan.size - plan.resident)
        if budget.verdict in ("fits", alone.verdict) and budget.kv_tokens >= _ROOM_KEPT * alone.kv_tokens:
            break
    return plan, budget


def _on_its_own(source: TeacherSource, bits: int, student: Backend, is_last: bool) -> TeacherPlan | None:
    """The teacher as a second model. The loaders want an adapter, and a new one changes nothing."""
    backend = student.without_vllm()
    model = source.model.replace(lora=source.model.lora or Lora(rank=1), bits=bits, sampler="transformers")
    shape = shape_of(
        model.name,
        bits,
        on_gpu=backend.is_unsloth_gpu,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
    )
    refusal = backend.refusal(model, shape)
    if not is_last and (refusal or shape.is_prequantised or is_named_as_quantised(model.name)):
        return None
    if refusal:
        raise UsageError(f"The teacher cannot be loaded as it is: {refusal.replace('model.bits', 'teacher.bits')}.")
    unquantised = 2 if backend.is_unsloth_gpu else 4
    size = estimates.weight_bytes(shape, bits, on_gpu=backend.gpu is not None, unquantised=unquantised)
    assert model.lora
    return TeacherPlan(shape, source.adapter, model, size + 4 * shape.adapter_weights(model.lora.rank, None))
