"""`kit plan`: whether a recipe fits a device, and the smallest changes that would make it."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kit.checks.budget import GIB, Budget, budget
from kit.checks.shapes import Shape, known_shape, shape_of
from kit.recipe import Lora, Recipe
from kit.rewards.calling import built_ins
from kit.support.card import Card, find_card
from kit.support.display import Block, Note, Shown, Table
from kit.support.errors import KitError, UsageError
from kit.support.mirrors import mirror

_MOST_CPU_WEIGHTS = 10**9
_LOWEST_CAPABILITY = 7.5  # the CUDA 13 wheels hold no code for older cards
_HIGHEST_RANK = 512
_JUDGE_RUNTIME = 0.9 * GIB


@dataclass(frozen=True)
class Plan(Shown):
    recipe: Recipe
    shape: Shape
    budget: Budget

    @property
    def verdict(self) -> str:
        """ "fits", "tight" or "does not fit"."""
        return self.budget.verdict

    @property
    def fits(self) -> bool:
        return self.verdict != "does not fit"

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
            return "No setting makes it fit. Choose a smaller model or a larger card."
        return "If memory runs out, close other programs on the device, or lower grpo.max_new_tokens."

    def as_json(self) -> dict[str, Any]:
        b = self.budget
        sizes = {
            "weights": b.weights + b.adapter,
            "kv_cache": b.kv_cache,
            "peak": b.peak,
            "adapter": b.adapter,
            "optimiser": b.optimiser,
            "activations": b.activations,
            "logits": b.logits,
            "update_peak": b.update_peak,
            "device": b.capacity,
        }
        return {
            "fits": self.fits,
            "verdict": self.verdict,
            **{f"{name}_gib": round(size / GIB, 4) for name, size in sizes.items()},
            "kv_bytes_per_token": self.shape.kv_bytes_per_token,
            "memory_share": b.setup.memory_share,
            "micro_batch": b.setup.micro_batch,
            "steps_per_sample": b.setup.steps_per_sample,
            "changes": self.changes,
        }

    def _blocks(self) -> Sequence[Block]:
        b, setup, model = self.budget, self.budget.setup, self.recipe.model
        loaded = mirror(model.name, model.bits) if setup.uses_vllm else model.name
        kept = f", {self.shape.kept_16_bit:.0%} left in 16" if model.bits == 4 and self.shape.kept_16_bit else ""
        rows = [
            ("weights", b.weights, f"{loaded}, {f'4 bits{kept}' if model.bits == 4 else setup.precision}"),
            ("adapter" if model.lora else "gradients", b.adapter + b.training_state, "with all its copies"),
            ("optimiser", b.optimiser, ""),
            ("KV cache", b.kv_cache, f"{b.kv_tokens:,} tokens, while sampling"),
            (
                "activations",
                b.activations,
                f"micro-batch {setup.micro_batch}, {self.recipe.grpo.context:,} tokens each",
            ),
            ("logits", b.logits, ""),
            ("runtime and judges", b.other, ""),
            ("peak while sampling", b.sampling_peak, f"vLLM's share: {setup.memory_share}" if setup.uses_vllm else ""),
            ("peak while updating", b.update_peak, "an estimate; runs record the real peak in run.json"),
        ]
        device = f"{setup.card.name if setup.card else 'this CPU'} ({b.capacity / GIB:.1f} GiB)"
        style = {"fits": "bold green", "tight": "bold yellow"}.get(self.verdict, "bold red")
        blocks: list[Block] = [
            Table(["", "GiB", ""], [(name, f"{size / GIB:6.2f}", note) for name, size, note in rows]),
            Note(f"{self.recipe.name} on {device}: {self.verdict}.", style),
        ]
        if self.verdict != "fits":
            blocks.append(self.advice)
        return blocks if setup.card else [*blocks, "To plan for a card, add --gpu t4 or --vram 24."]


def make_plan(recipe: Recipe, card: Card | None) -> Plan:
    model = recipe.model
    shape = shape_of(model.name, model.bits, on_card=bool(card and model.lora), revision=model.revision)
    judges = sum(
        _judge_bytes(reward.local_model, card) for reward in built_ins(recipe.rewards.functions) if reward.local_model
    )
    _refuse_impossible(recipe, shape, card)
    return Plan(recipe, shape, budget(model, recipe.grpo, shape, card, judges))


def plan_to_run(recipe: Recipe) -> Plan:
    """The plan for this machine; or an error, before anything large is downloaded."""
    model = recipe.model
    card = None if model.device == "cpu" else find_card()
    if card is None and model.device == "auto" and (weights := _weights_of(recipe)) > _MOST_CPU_WEIGHTS:
        raise KitError(
            f"There is no NVIDIA GPU here, and {model.name} has {weights / 1e9:.1f} billion weights: far too "
            "slow for a CPU. Try `make demo`, which trains a small model in minutes. To insist, add: "
            "--set model.device=cpu"
        )
    plan = make_plan(recipe, card)
    if not plan.fits:
        raise KitError(f"{recipe.name} does not fit {card.name if card else 'in memory'}. {plan.advice}")
    return plan


def _weights_of(recipe: Recipe) -> float:
    name = recipe.model.name
    try:
        return (known_shape(name) or shape_of(name, 16, on_card=False, revision=recipe.model.revision)).weights
    except KitError:
        if size := re.search(r"(?i)[-_](\d+(?:\.\d+)?)b(?:[-_]|$)", name):
            return float(size[1]) * 1e9
        raise


def _judge_bytes(name: str, card: Card | None) -> float:
    return shape_of(name, 16, on_card=False).weights * (2 if card and card.has_bfloat16 else 4) + _JUDGE_RUNTIME


def _refuse_impossible(recipe: Recipe, shape: Shape, card: Card | None) -> None:
    model = recipe.model
    if shape.encoder_layers and model.bits == 4:
        raise UsageError("Unsloth's 4-bit loader takes no encoder-decoder model. Set model.bits=16.")
    if model.lora is None and shape.is_prequantised:
        raise UsageError(f"{model.name} is quantised, so it cannot be tuned in full. Name its 16-bit twin.")
    if card and card.capability < _LOWEST_CAPABILITY:
        raise KitError(f"The {card.name} has compute capability {card.capability}; torch and vLLM need 7.5 or more.")
    if card and model.lora and not shape.encoder_layers:
        if model.revision:
            raise UsageError("vLLM ignores model.revision. Download that revision, and give its folder as model.name.")
        if model.lora.rank > _HIGHEST_RANK:
            raise UsageError(f"vLLM takes LoRA ranks up to {_HIGHEST_RANK}. Lower model.lora.rank.")


def _smallest_changes(plan: Plan) -> dict[str, Any]:
    model, grpo, card = plan.recipe.model, plan.recipe.grpo, plan.budget.setup.card

    def halvings(path: str, value: int, floor: int, cost: float) -> list[tuple[float, dict[str, Any]]]:
        return [(cost * n, {path: value >> n}) for n in (1, 2, 3) if value >> n >= floor]

    # Each choice costs roughly what it changes about the run.
    dynamic = mirror(model.name, 4)
    plain = dynamic.replace("unsloth-bnb-4bit", "bnb-4bit")
    can_quantise = model.lora and not plan.shape.encoder_layers
    weights: list[tuple[float, dict[str, Any]]] = (
        [(1.5, {"model.bits": 4})] if can_quantise and model.bits == 16 else []
    )
    if can_quantise and card and plain != dynamic and mirror(plain, 16) != plain:
        weights.append((2, {"model.name": plain} | ({"model.bits": 4} if model.bits == 16 else {})))
    if not model.lora:
        weights += [(5, {"model.lora.rank": Lora().rank}), (6, {"model.lora.rank": Lora().rank, "model.bits": 4})]
    choices = [
        weights,
        halvings("model.lora.rank", model.lora.rank, 8, 1) if model.lora else [],
        halvings("grpo.max_prompt_tokens", grpo.max_prompt_tokens, 128, 1.1),
        halvings("grpo.max_new_tokens", grpo.max_new_tokens, 128, 1.2),
        [(0.1, {"grpo.micro_batch": None})] if grpo.micro_batch else [],
        [(0.1, {"model.memory_share": None})] if model.memory_share else [],
    ]
    judges = plan.budget.other - budget(model, grpo, plan.shape, card).other
    shapes = functools.cache(lambda name, bits, on_card: shape_of(name, bits, on_card=on_card))
    combinations = itertools.product(*([(0.0, {}), *options] for options in choices))
    for combination in sorted(combinations, key=lambda parts: sum(cost for cost, _ in parts)):
        changes = {path: value for _, change in combination for path, value in change.items()}
        changed = plan.recipe.replace(changes)
        shape = shapes(changed.model.name, changed.model.bits, bool(card and changed.model.lora))
        if budget(changed.model, changed.grpo, shape, card, judges).verdict not in (plan.verdict, "does not fit"):
            return changes
    return {}
