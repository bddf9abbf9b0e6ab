"""`kit plan`: whether a recipe fits a device, and the smallest changes that would make it."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from kit.backends.backend import Backend
from kit.backends.sizing.estimates import weight_bytes
from kit.core.budget import GIB, Budget
from kit.core.shape import Shape
from kit.planning.changes import smallest_changes
from kit.planning.choice import choose_backend
from kit.planning.duration import Fill, hours, steps_in_its_hours
from kit.planning.measurement import Measurement
from kit.planning.plan_text import blocks_of
from kit.planning.shapes import is_named_as_quantised, known_shape, shape_of
from kit.planning.speeds import Timing
from kit.planning.step_size import least_prompts, prompts_for
from kit.planning.teacher_plan import TeacherPlan, with_teacher
from kit.recipe import Model, Recipe
from kit.rewards.calling import built_ins
from kit.support.display import Block, Shown
from kit.support.env_vars import world_size
from kit.support.errors import KitError, UsageError
from kit.support.gpu import GPU, find_gpu

T = TypeVar("T")
_MOST_CPU_WEIGHTS = 10**9
_JUDGE_RUNTIME = 0.9 * GIB
_ENOUGH_SEQUENCES = 64  # at once; with more, room is worth less than 16 bits' speed
_MOST_SERVED_IN_16_BITS = 8 * GIB  # which leaves room to sample even on a T4


@dataclass(frozen=True)
class Plan(Shown):
    recipe: Recipe
    shape: Shape
    budget: Budget
    backend: Backend
    why_not_vllm: str | None = None
    """On a GPU, why `model.sampler="auto"` goes without vLLM."""
    teacher: TeacherPlan | None = None
    measured: Measurement | None = None
    why_these_bits: str | None = None
    """Why `model.bits="auto"` came out as it did."""
    why_these_prompts: str | None = None
    """Why `grpo.prompts_per_step="auto"` came out as it did."""

    def for_data(self, rows: int | None) -> "Plan":
        """The plan for so many training prompts, with its epochs as steps. None stands for a generator."""
        plan = self
        if self.why_these_prompts:  # an environment's row is a new task under each seed
            plan = self._with_settled_prompts(None if self.recipe.environment and not self.recipe.grpo.epochs else rows)
        return replace(plan, recipe=plan.recipe.replace(grpo=plan.recipe.grpo.in_steps(rows)))

    def settling(self, changes: dict[str, Any]) -> "Plan":
        """The plan with more settings that the data decides."""
        plan = self._for(self.recipe.replace(changes))
        return replace(plan, why_these_bits=self.why_these_bits, why_these_prompts=self.why_these_prompts)

    def _with_settled_prompts(self, rows: int | None) -> "Plan":
        gpus = self.backend.world_size
        prompts, why = least_prompts(gpus, rows), "a CPU pays for each sample"
        if self.backend.gpu:
            least = self.recipe.replace({"grpo.prompts_per_step": prompts})
            prompts, why = prompts_for(least, lambda other: self._for(other).budget, self._timing, gpus, rows)
        plan = self._for(self.recipe.replace({"grpo.prompts_per_step": prompts}))
        return replace(plan, why_these_bits=self.why_these_bits, why_these_prompts=why)

    @property
    def verdict(self) -> str:
        """The verdict: "fits", "tight" or "does not fit"; or, from rough figures, "may fit" or "may not fit"."""
        measured = self.measured
        if measured and measured.ran_out and measured.on_gpu == bool(self.backend.gpu):  # a CPU cannot answer for a GPU
            return "does not fit"
        is_hopeless = self.shape.counts and weight_bytes(self.shape, 4) > self.budget.capacity
        if self.shape.why_rough and not is_hopeless:
            return "may not fit" if self.budget.verdict == "does not fit" else "may fit"
        return self.budget.verdict

    @property
    def fits(self) -> bool:
        return self.verdict not in ("does not fit", "may not fit")

    @property
    def sampler(self) -> str:
        """The sampler: "vllm", "transformers", or a server's URL."""
        return self.backend.sampler_name

    @functools.cached_property
    def changes(self) -> dict[str, Any]:
        """The smallest recipe changes that would improve the verdict; empty when it fits, or nothing helps."""
        if self.budget.verdict == "fits":
            return {}
        return smallest_changes(self.recipe, bool(self.backend.gpu), lambda other: self._for(other).budget.verdict)

    @property
    def hours(self) -> tuple[float, float] | None:
        """The estimated training time, at best and at worst. None on a CPU."""
        given = self.recipe.grpo.hours
        return (given, given) if given and self.backend.gpu else self._estimate(hours)

    @property
    def steps(self) -> tuple[int, int] | None:
        """The estimated steps that `grpo.hours` buys, at best and at worst. None without it, or on a CPU."""
        return self._estimate(steps_in_its_hours) if self.recipe.grpo.hours else None

    @property
    def why_short_of_time(self) -> str | None:
        """A warning that `grpo.hours` may hold no step. The plan cannot be sure, since replies may be very short."""
        if not self.steps or self.steps[0]:
            return None
        others = "data.held_out or warm_start.steps" if self.recipe.fixed_warm_start else "data.held_out"
        return (
            f"Unless prompts and replies are far below their token limits, grpo.hours={self.recipe.grpo.hours:g} "
            f"cannot hold the evaluations and a step. Raise grpo.hours, or lower {others}."
        )

    def _estimate(self, of: Callable[[Recipe, Budget, Timing, int], T]) -> tuple[T, T] | None:
        if not self.backend.gpu:
            return None
        best, worst = (of(self.recipe, self.budget, self._timing(b), self.backend.world_size) for b in (True, False))
        return best, worst

    def _timing(self, at_best: bool) -> Timing:
        assert self.backend.gpu
        teacher = self.teacher.shape.weights / self.shape.weights if self.teacher else 0
        return Timing(self.backend.gpu, self.shape, self.is_in_4_bits, self.sampler != "transformers", at_best, teacher)

    @functools.cached_property
    def faster_in_16_bits(self) -> bool:
        """Whether this 4-bit recipe would also fit in 16 bits, and take less time."""
        if not (self.hours and self.recipe.model.bits == 4):
            return False
        if weight_bytes(self.shape, 16) > self.budget.capacity:  # which spares a look at another repository
            return False
        try:
            other = self._for(self.recipe.replace({"model.bits": 16}))
        except KitError:
            return False
        theirs, ours = other._estimate(hours), self._estimate(hours)
        return other.verdict == "fits" and bool(theirs and ours and theirs[1] < 0.9 * ours[1])

    @property
    def advice(self) -> str:
        if self.changes:
            settings = " ".join(f"--set {path}={value}" for path, value in self.changes.items())
            is_sure = self.verdict == self.budget.verdict == "does not fit"
            return f"{'It would fit with' if is_sure else 'For more room'}: {settings}"
        if self.verdict == self.budget.verdict == "does not fit":
            if (teacher := self.recipe.teacher) and teacher.hint and teacher.hint_tokens != "auto":
                return (
                    f"Hints take up to {teacher.hint_tokens:,} tokens: lower teacher.hint_tokens, or use a larger GPU."
                )
            smaller = "model or teacher," if self.teacher and self.teacher.model else "model"
            return f"No setting makes it fit. Choose a smaller {smaller} or a larger GPU."
        return "If memory runs out, close other programs on the device, or lower grpo.max_new_tokens."

    def as_json(self) -> dict[str, Any]:
        budget, context, coverage = self.budget, self.recipe.grpo.context, self.lora_coverage
        sizes = {
            "weights": budget.weights + budget.adapter,
            "kv_cache": budget.kv_cache,
            "peak": budget.peak,
            "adapter": budget.adapter,
            "optimiser": budget.optimiser,
            "activations": budget.activations,
            "logits": budget.logits,
            "update_peak": budget.update_peak,
            "device": budget.capacity,
        } | ({"teacher": self.teacher.size} if self.teacher else {})
        return {
            "fits": self.fits,
            "verdict": self.verdict,
            "why_rough": self.shape.why_rough,
            "parameters": self.shape.weights,
            "vision_parameters": self.shape.vision_weights,
            "lora_coverage": None if coverage is None else round(coverage, 4),
            "bits": self.recipe.model.bits,
            "prompts_per_step": self.recipe.grpo.prompts_per_step,
            "sampler": self.sampler,
            "why_not_vllm": self.why_not_vllm,
            "gpus": self.backend.world_size,
            **{f"{name}_gib": round(size / GIB, 4) for name, size in sizes.items()},
            "kv_bytes_per_token": self.shape.cache.of_tokens(context) // context,
            "state_bytes_per_sequence": self.shape.cache.state,
            "memory_share": budget.setup.memory_share,
            "micro_batch": budget.setup.micro_batch,
            "steps_per_sample": budget.setup.steps_per_sample,
            "max_sequences": budget.setup.max_sequences,
            "max_batched_tokens": budget.setup.max_batched_tokens,
            "sampler_fill": round(self.fill.share, 4),
            "hours": self.hours and [float(f"{value:.3g}") for value in self.hours],
            "steps": self.steps and list(self.steps),
            "faster_in_16_bits": self.faster_in_16_bits,
            "offload_embedding": budget.setup.offload_embedding,
            "changes": self.changes,
            "measured": asdict(self.measured) if self.measured else None,
        }

    @property
    def lora_coverage(self) -> float | None:
        return self.shape.lora_coverage if self.recipe.model.lora else None

    def _for(self, recipe: Recipe) -> "Plan":
        """The plan for another recipe on the same hardware."""
        return make_plan(recipe, self.backend.gpu, self.backend.world_size)

    @property
    def fill(self) -> Fill:
        return Fill.of(self.recipe, self.budget, self.backend.world_size)

    @property
    def is_in_4_bits(self) -> bool:
        return self.recipe.model.bits == 4 or self.shape.is_stored_in_4_bits

    def _blocks(self) -> Sequence[Block]:
        return blocks_of(self)


def require_a_prompt_each(recipe: Recipe, processes: int) -> None:
    if recipe.grpo.prompts_per_step != "auto" and recipe.grpo.prompts_per_step < processes:
        raise UsageError(
            f"Each of the {processes} processes needs a prompt. Set grpo.prompts_per_step={processes} or more."
        )


def gpu_for(recipe: Recipe) -> GPU | None:
    return None if recipe.model.device == "cpu" else find_gpu()


def make_plan(recipe: Recipe, gpu: GPU | None, gpus: int | None = None) -> Plan:
    """Plan the memory of each of `gpus` processes; by default, as many as the launcher started."""
    model = recipe.model
    if recipe.grpo.prompts_per_step == "auto":  # the bits are those that the smallest step takes
        least = recipe.replace({"grpo.prompts_per_step": least_prompts(gpus or world_size(), None)})
        return make_plan(least, gpu, gpus)._with_settled_prompts(None)
    if model.bits == "auto":
        return _with_settled_bits(recipe, gpu, gpus)
    shape = _shape_of(model, on_gpu=bool(gpu and model.lora))
    backend, why_not_vllm = choose_backend(model, shape, gpu)
    backend = replace(backend, world_size=gpus or world_size())
    judges = [reward.local_model for reward in built_ins(recipe.rewards.functions) if reward.local_model]
    taken = sum(_judge_bytes(name, gpu) for name in judges)

    def budget_beside(teacher: float) -> Budget:
        return backend.budget(model, recipe.grpo_with_hints, shape, taken + teacher)

    if not recipe.teacher:
        return Plan(recipe, shape, budget_beside(0), backend, why_not_vllm)
    teacher, budget = with_teacher(recipe, backend, shape, budget_beside)
    return Plan(recipe, shape, budget, backend, why_not_vllm, teacher)


def _with_settled_bits(recipe: Recipe, gpu: GPU | None, gpus: int | None) -> Plan:
    """The plan for `model.bits="auto"`. Its recipe has a number."""

    def in_bits(bits: int, why: str) -> Plan:
        return replace(make_plan(recipe.replace({"model.bits": bits}), gpu, gpus), why_these_bits=why)

    model = recipe.model
    if model.lora is None:
        return in_bits(16, "every weight is trained")
    if is_named_as_quantised(model.name) or (wide := in_bits(16, "they fit with room to sample")).shape.is_prequantised:
        return in_bits(4, "the repository is quantised")
    if model.has_server:  # `kit serve` must come to the same number, and may run on another GPU
        has_room = weight_bytes(wide.shape, 16) <= _MOST_SERVED_IN_16_BITS
    else:
        groups = min(math.ceil(recipe.grpo.settled_prompts / wide.backend.world_size), _groups_at_once(recipe))
        has_room = wide.budget.verdict == "fits" and wide.budget.kv_tokens >= groups * wide.budget.group_tokens
    if has_room:
        return wide
    try:
        narrow = in_bits(4, "16 would leave too little room" + " on a small server" * model.has_server)
    except UsageError:
        return replace(wide, why_these_bits="this model and sampler cannot run in 4")
    if narrow.sampler != wide.sampler and wide.budget.verdict == "fits":
        return replace(wide, why_these_bits="they fit, and 4 would go without vLLM")
    return narrow


def _groups_at_once(recipe: Recipe) -> int:
    return max(_ENOUGH_SEQUENCES // recipe.grpo.group_size, 1)


def plan_to_run(recipe: Recipe) -> Plan:
    """The plan for this machine; or an error, before anything large is downloaded."""
    gpu = gpu_for(recipe)
    if gpu is None:
        require_small_on_a_cpu(recipe)
    return fitting(make_plan(recipe, gpu))


def fitting(plan: Plan) -> Plan:
    if plan.verdict == "does not fit":
        gpu = plan.backend.gpu
        raise KitError(f"{plan.recipe.name} does not fit {gpu.name if gpu else 'in memory'}. {plan.advice}")
    return plan


def require_small_on_a_cpu(recipe: Recipe) -> None:
    model = recipe.model
    if model.device == "auto" and (weights := _weights_of(recipe)) > _MOST_CPU_WEIGHTS:
        raise KitError(
            f"There is no NVIDIA GPU here, and {model.name} has {weights / 1e9:.1f} billion weights: far too "
            "slow for a CPU. Try `kit train demo`, which trains a small model in minutes, or use that model: "
            "--set model.name=HuggingFaceTB/SmolLM2-135M-Instruct. To insist, add: --set model.device=cpu"
        )


def _shape_of(model: Model, *, on_gpu: bool) -> Shape:
    return shape_of(
        model.name,
        model.settled_bits,
        on_gpu=on_gpu,
        revision=model.revision,
        targets=model.lora.targets if model.lora else None,
        trust_remote_code=model.trust_remote_code,
    )


def _weights_of(recipe: Recipe) -> float:
    """The model's parameter count; 0 where it could only be guessed."""
    name = recipe.model.name
    try:
        shape = known_shape(name) or _shape_of(recipe.model.replace(bits=16), on_gpu=False)
    except KitError:  # the run would stop anyway, and its size is then the more useful thing to say
        if size := re.search(r"(?i)[-_](\d+(?:\.\d+)?)b(?:[-_]|$)", name):
            return float(size[1]) * 1e9
        raise
    return shape.weights if shape.counts else 0


def _judge_bytes(name: str, gpu: GPU | None) -> float:
    bytes_each = 2 if gpu and gpu.has_bfloat16 else 4
    return shape_of(name, 16, on_gpu=False).weights * bytes_each + _JUDGE_RUNTIME
