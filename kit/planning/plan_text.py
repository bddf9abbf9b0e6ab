"""A plan as `kit plan` shows it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kit.core.budget import GIB
from kit.planning.duration import hours_in_words
from kit.planning.speeds import speed_of
from kit.support.display import Block, Note, Table

if TYPE_CHECKING:
    from kit.planning.planner import Plan


def _about_the_time(plan: "Plan") -> list[Block]:
    if not (plan.backend.gpu and plan.hours and plan.fits):
        return []
    grpo = plan.recipe.grpo
    text = f"{grpo.steps:,} steps and the evaluations: {hours_in_words(*plan.hours)}."
    if steps := plan.steps:
        text = f"grpo.hours={grpo.hours:g} buys {steps[1]:,} to {steps[0]:,} steps, beside the evaluations."
    text += (
        f" That is an estimate, for longest replies of {grpo.max_new_tokens // 2:,} to {grpo.max_new_tokens:,} "
        "tokens, without rewards' time."
    )
    if speed_of(plan.backend.gpu) is None:
        text += " This GPU's speed is not known, so the range runs from an RTX 4090's to a T4's."
        text += "" if plan.backend.gpu.is_here else " To name one, use --gpu."
    blocks: list[Block] = [plan.fill.summary(plan.recipe), text]
    if plan.why_short_of_time:
        blocks.append(Note(plan.why_short_of_time, "yellow"))
    if plan.faster_in_16_bits:
        blocks.append("It would also fit in 16 bits, which sample faster: --set model.bits=16")
    return blocks


def _about_the_model(plan: "Plan") -> str:
    shape, coverage = plan.shape, plan.lora_coverage
    text = f"{plan.recipe.model.name} has {'' if shape.counts else 'about '}{_in_words(shape.weights)} parameters"
    if shape.vision_weights:
        text += f", {_in_words(shape.vision_weights)} of them for vision"
    if coverage is not None:
        text += f". LoRA adapts {coverage:.0%} of the language model's linear weights"
    return f"{text}."


def _held_in(plan: "Plan") -> str:
    shape, setup = plan.shape, plan.budget.setup
    held_in: str = setup.precision
    if plan.is_in_4_bits:
        held_in = f"{shape.quantised_weights(on_gpu=plan.backend.gpu is not None) / shape.weights:.0%} in 4 bits"
    return f"{held_in}, the embedding in RAM" if setup.offload_embedding else held_in


def blocks_of(plan: "Plan") -> Sequence[Block]:
    budget, setup, model, gpu = plan.budget, plan.budget.setup, plan.recipe.model, plan.backend.gpu
    kept = "also while updating, since standby is off" if budget.keeps_cache else "while sampling"
    micro_batch = f"micro-batch {setup.micro_batch}, {plan.recipe.grpo_with_hints.context:,} tokens each"
    sampling = f"{plan.sampler}, up to {setup.max_sequences} sequences at once"
    if setup.memory_share:
        sampling += f", memory share {setup.memory_share}"
    gpus, teacher = plan.backend.world_size, plan.teacher
    rows = [
        ("weights", budget.weights, f"{plan.backend.repository(model)}, {_held_in(plan)}"),
        ("adapter" if model.lora else "gradients", budget.adapter + budget.training_state, "with all its copies"),
        ("optimiser", budget.optimiser, f"sharded over {gpus} processes" if gpus > 1 and not model.lora else ""),
        ("KV cache", budget.kv_cache, f"{budget.kv_tokens:,} tokens, {kept}"),
        ("activations", budget.activations, micro_batch),
        ("logits", budget.logits, ""),
        *([("teacher", teacher.size, teacher.held_as)] if teacher else []),
        ("runtime and judges", budget.other - (teacher.resident if teacher else 0), ""),
        ("peak while sampling", budget.sampling_peak, sampling),
        ("peak while updating", budget.update_peak, "an estimate; runs record the real peak in run.json"),
    ]
    blocks: list[Block] = [
        _about_the_model(plan),
        Table(["", "GiB", ""], [(name, f"{size / GIB:6.2f}", note) for name, size, note in rows]),
    ]
    if plan.why_these_bits:
        blocks.append(f"Settled: model.bits={model.bits}, since {plan.why_these_bits}.")
    if plan.why_these_prompts:
        prompts = plan.recipe.grpo.prompts_per_step
        blocks.append(f"Settled: grpo.prompts_per_step={prompts}, since {plan.why_these_prompts}.")
    if plan.shape.why_rough:
        blocks.append(Note(rough(plan.shape.why_rough), "yellow"))
    if plan.why_not_vllm:
        blocks.append(Note(without_vllm(plan.why_not_vllm), "yellow"))
    device = f"{gpu.name if gpu else 'this CPU'} ({budget.capacity / GIB:.1f} GiB)"
    style = {"fits": "bold green", "does not fit": "bold red"}.get(plan.verdict, "bold yellow")
    blocks.append(Note(f"{plan.recipe.name} on {f'{gpus} x ' if gpus > 1 else ''}{device}: {plan.verdict}.", style))
    if plan.verdict != "fits":
        blocks.append(plan.advice)
    blocks += _about_the_time(plan)
    if gpu is None:
        blocks.append("To plan for a GPU, add --gpu t4 or --vram 24.")
    if plan.measured:
        blocks += plan.measured.blocks()
    return blocks


def without_vllm(reason: str) -> str:
    return f"Sampling goes without vLLM, and is slower for it: {reason}."


def rough(reason: str) -> str:
    return f"The plan's figures are rough: {reason}."


def _in_words(count: int) -> str:
    for size, word in ((10**9, "billion"), (10**6, "million")):
        if count >= size:
            return f"{count / size:,.1f} {word}"
    return f"{count:,}"
