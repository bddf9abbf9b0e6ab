"""`kit plan`: whether a recipe fits a device, and the smallest changes that would make it."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kit.backends.base import Backend
from kit.backends.unsloth_tables import mirror
from kit.core.budget import GIB, Budget
from kit.core.shape import Shape
from kit.planning.choice import choose_backend
from kit.planning.shapes import known_shape, shape_of
from kit.recipe import Lora, Recipe
from kit.rewards.calling import built_ins
from kit.support.display import Block, Note, Shown, Table
from kit.support.errors import KitError, UsageError
from kit.support.gpu import GPU, find_gpu

_MOST_CPU_WEIGHTS = 10**9
_JUDGE_RUNTIME = 0.9 * GIB

Option = tuple[float, dict[str, Any]]
"""Changes to a recipe, after their cost: roughly how much they change about the run."""


@dataclass(frozen=True)
class Plan(Shown):
    recipe: Recipe
    shape: Shape
    budget: Budget
    backend: Backend
    why_not_vllm: str | None = None
    """On a GPU, why `model.sampler="auto"` goes without vLLM."""

    @property
    def verdict(self) -> str:
        """ "fits", "tight" or "does not fit"."""
        return self.budget.verdict

    @property
    def fits(self) -> bool:
        return self.verdict != "does not fit"

    @property
    def sampler(self) -> str:
        """ "vllm" or "transformers"."""
        return self.backend.sampler_name

    @functools.cached_property
    def changes(self) -> dict[str, Any]:
        """The least that would move the verdict up; empty when it fits, or nothing helps."""
        return {} if self.verdict == "fits" else _smallest_changes(self)

    @property
    def advice(self) -> str:
        if self.changes:
            settings = " ".join(f"--set {path}={value}" for path, value in self.changes.items())
            return f"{'For more room' if self.fits else 'It would fit with'}: {settings}"
        if not self.fits:
            return "No setting makes it fit. Choose a smaller model or a larger GPU."
        return "If memory runs out, close other programs on the device, or lower grpo.max_new_tokens."

    def as_json(self) -> dict[str, Any]:
        budget = self.budget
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
        }
        return {
            "fits": self.fits,
            "verdict": self.verdict,
            "sampler": self.sampler,
            "why_not_vllm": self.why_not_vllm,
            **{f"{name}_gib": round(size / GIB, 4) for name, size in sizes.items()},
            "kv_bytes_per_token": self.shape.kv_bytes_per_token,
            "memory_share": budget.setup.memory_share,
            "micro_batch": budget.setup.micro_batch,
            "steps_per_sample": budget.setup.steps_per_sample,
            "max_sequences": budget.setup.max_sequences,
            "changes": self.changes,
        }

    def _blocks(self) -> Sequence[Block]:
        budget, setup, model, gpu = self.budget, self.budget.setup, self.recipe.model, self.backend.gpu
        held_in: str = "4 bits" if model.bits == 4 else setup.precision
        if model.bits == 4 and self.shape.kept_16_bit:
            held_in += f", {self.shape.kept_16_bit:.0%} left in 16"
        micro_batch = f"micro-batch {setup.micro_batch}, {self.recipe.grpo.context:,} tokens each"
        sampling = f"{self.sampler}, up to {setup.max_sequences} sequences at once"
        if setup.memory_share:
            sampling += f", memory share {setup.memory_share}"
        rows = [
            ("weights", budget.weights, f"{self.backend.repository(model)}, {held_in}"),
            ("adapter" if model.lora else "gradients", budget.adapter + budget.training_state, "with all its copies"),
            ("optimiser", budget.optimiser, ""),
            ("KV cache", budget.kv_cache, f"{budget.kv_tokens:,} tokens, while sampling"),
            ("activations", budget.activations, micro_batch),
            ("logits", budget.logits, ""),
            ("runtime and judges", budget.other, ""),
            ("peak while sampling", budget.sampling_peak, sampling),
            ("peak while updating", budget.update_peak, "an estimate; runs record the real peak in run.json"),
        ]
        blocks: list[Block] = [
            Table(["", "GiB", ""], [(name, f"{size / GIB:6.2f}", note) for name, size, note in rows])
        ]
        if self.why_not_vllm:
            blocks.append(Note(without_vllm(self.why_not_vllm), "yellow"))
        device = f"{gpu.name if gpu else 'this CPU'} ({budget.capacity / GIB:.1f} GiB)"
        style = {"fits": "bold green", "tight": "bold yellow"}.get(self.verdict, "bold red")
        blocks.append(Note(f"{self.recipe.name} on {device}: {self.verdict}.", style))
        if self.verdict != "fits":
            blocks.append(self.advice)
        if gpu is None:
            blocks.append("To plan for a GPU, add --gpu t4 or --vram 24.")
        return blocks


def without_vllm(reason: str) -> str:
    return f"Sampling goes without vLLM, and is slower for it: {reason}."


def gpu_for(recipe: Recipe) -> GPU | None:
    return None if recipe.model.device == "cpu" else find_gpu()


def make_plan(recipe: Recipe, gpu: GPU | None) -> Plan:
    model = recipe.model
    shape = shape_of(model.name, model.bits, on_gpu=bool(gpu and model.lora), revision=model.revision)
    backend, why_not_vllm = choose_backend(model, shape, gpu)
    judges = [reward.local_model for reward in built_ins(recipe.rewards.functions) if reward.local_model]
    budget = backend.budget(model, recipe.grpo, shape, sum(_judge_bytes(name, gpu) for name in judges))
    return Plan(recipe, shape, budget, backend, why_not_vllm)


def plan_to_run(recipe: Recipe) -> Plan:
    """The plan for this machine; or an error, before anything large is downloaded."""
    model, gpu = recipe.model, gpu_for(recipe)
    if gpu is None and model.device == "auto" and (weights := _weights_of(recipe)) > _MOST_CPU_WEIGHTS:
        raise KitError(
            f"There is no NVIDIA GPU here, and {model.name} has {weights / 1e9:.1f} billion weights: far too "
            "slow for a CPU. Try `make demo`, which trains a small model in minutes. To insist, add: "
            "--set model.device=cpu"
        )
    plan = make_plan(recipe, gpu)
    if not plan.fits:
        raise KitError(f"{recipe.name} does not fit {gpu.name if gpu else 'in memory'}. {plan.advice}")
    return plan


def _weights_of(recipe: Recipe) -> float:
    name = recipe.model.name
    try:
        return (known_shape(name) or shape_of(name, 16, on_gpu=False, revision=recipe.model.revision)).weights
    except KitError:
        if size := re.search(r"(?i)[-_](\d+(?:\.\d+)?)b(?:[-_]|$)", name):
            return float(size[1]) * 1e9
        raise


def _judge_bytes(name: str, gpu: GPU | None) -> float:
    bytes_each = 2 if gpu and gpu.has_bfloat16 else 4
    return shape_of(name, 16, on_gpu=False).weights * bytes_each + _JUDGE_RUNTIME


def _smallest_changes(plan: Plan) -> dict[str, Any]:
    combinations = itertools.product(*([(0.0, {}), *options] for options in _options(plan)))
    for combination in sorted(combinations, key=lambda options: sum(cost for cost, _ in options)):
        changes = {path: value for _, change in combination for path, value in change.items()}
        try:
            verdict = make_plan(plan.recipe.replace(changes), plan.backend.gpu).verdict
        except UsageError:  # no backend runs that combination
            continue
        if verdict not in (plan.verdict, "does not fit"):
            return changes
    return {}


def _options(plan: Plan) -> list[list[Option]]:
    """Lists of options, of each of which at most one is taken."""
    model, grpo = plan.recipe.model, plan.recipe.grpo

    def halvings(path: str, value: int, floor: int, cost: float) -> list[Option]:
        return [(cost * n, {path: value >> n}) for n in (1, 2, 3) if value >> n >= floor]

    weights: list[Option] = []
    in_4_bits = {"model.bits": 4} if model.bits == 16 else {}
    if model.lora is None:
        weights += [(5, {"model.lora.rank": Lora().rank}), (6, {"model.lora.rank": Lora().rank} | in_4_bits)]
    elif in_4_bits:
        weights.append((1.5, in_4_bits))
    dynamic = mirror(model.name, 4)
    plain = dynamic.replace("unsloth-bnb-4bit", "bnb-4bit")
    if model.lora and plan.backend.gpu and plain != dynamic and mirror(plain, 16) != plain:
        weights.append((2, {"model.name": plain} | in_4_bits))
    return [
        weights,
        halvings("model.lora.rank", model.lora.rank, 8, 1) if model.lora else [],
        halvings("grpo.max_prompt_tokens", grpo.max_prompt_tokens, 128, 1.1),
        halvings("grpo.max_new_tokens", grpo.max_new_tokens, 128, 1.2),
        [(0.1, {"grpo.micro_batch": None})] if grpo.micro_batch else [],
        [(0.1, {"model.memory_share": None})] if model.memory_share else [],
        [(7, {"model.sampler": "transformers"})] if plan.backend.gpu else [],
    ]
