"""Where the memory goes, by formula. Training takes its memory share and micro-batch from here."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import psutil

from kit.checks.shapes import Shape
from kit.engine.settings import optimizer_of
from kit.engine.setup import Setup
from kit.recipe import GRPO, Model
from kit.support.card import Card

GIB = 2**30
Verdict = Literal["fits", "tight", "does not fit"]

_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # 4 bits, a byte of scale per 64, and a float per 256 scales
_UNSLOTH_4BIT_BYTES = 5 / 8  # what Unsloth's estimator assumes, when it decides whether to cut the context
_CUDA_CONTEXT = 0.5 * GIB
_CUDA_GRAPHS = 0.15 * GIB
_PYTHON = 1.2 * GIB  # the imported libraries, in RAM
_MOST_SHARE = 0.9
_TIGHT = 0.93
_MOST_STEPS_PER_SAMPLE = 4
_MOST_TOKENS_AT_ONCE = 16_384  # a card gains nothing from larger micro-batches
_CPU_ROWS_AT_ONCE = 64
_CPU_COMPLETION_TOKENS = 512  # attention over one prefix tree is quadratic, so larger ones are slower
_CPU_ACTIVATIONS = 2 * GIB  # past this, recomputing is worth its time


@dataclass(frozen=True)
class Budget:
    """Sizes are in bytes, at the longest prompt and completion."""

    setup: Setup
    capacity: float
    weights: float
    adapter: float
    """The copy that sampling uses."""
    training_state: float
    """float32 trainable weights and their gradients."""
    optimiser: float
    kv_cache: float
    kv_tokens: int
    activations: float
    logits: float
    other: float
    """The runtime itself, and any judge."""
    sampling_peak: float
    group_tokens: int
    holds_context: bool

    @property
    def update_peak(self) -> float:
        resident = self.weights + self.adapter + self.training_state + self.optimiser + self.other
        return resident + self.activations + self.logits

    @property
    def peak(self) -> float:
        return max(self.sampling_peak, self.update_peak)

    @property
    def verdict(self) -> Verdict:
        if not self.holds_context or self.peak > self.capacity:
            return "does not fit"
        is_cramped = self.update_peak > _TIGHT * self.capacity or self.kv_tokens < self.group_tokens
        return "tight" if is_cramped else "fits"


def budget(model: Model, grpo: GRPO, shape: Shape, card: Card | None, judges: float = 0) -> Budget:
    """`judges` is the memory, in bytes, of the reward models that share the device."""
    uses_unsloth = model.lora is not None and not shape.encoder_layers
    rows = grpo.group_size * grpo.prompts_per_step

    def at(micro_batch: int) -> Budget:
        setup = Setup(card, uses_unsloth, micro_batch)
        return (_with_vllm if setup.uses_vllm else _in_process)(model, grpo, shape, setup, judges)

    if grpo.micro_batch:
        return at(grpo.micro_batch)
    if card and uses_unsloth:
        size = max(min(rows, _MOST_TOKENS_AT_ONCE // grpo.context), 1)
    else:  # whole groups, where they are short enough, so that each prompt is computed once
        groups = max(_CPU_COMPLETION_TOKENS // (grpo.group_size * grpo.max_new_tokens), 1)
        size = min(rows, groups * grpo.group_size, max(8 * _CPU_COMPLETION_TOKENS // grpo.max_new_tokens, 1))
    # The formulas are estimates, so the micro-batch leaves more room than the verdict asks for.
    while size > 1 and (planned := at(size)).update_peak > 0.85 * planned.capacity:
        size = -(-size // 2)
    return at(size)


def weight_bytes(shape: Shape, bits: int, *, unquantised: int = 2, quantised: float = _NF4_BYTES) -> float:
    in_4_bits = shape.linear_weights * (1 - shape.kept_16_bit) if bits == 4 else 0
    return in_4_bits * quantised + (shape.weights - in_4_bits) * unquantised


def _with_vllm(model: Model, grpo: GRPO, shape: Shape, setup: Setup, judges: float) -> Budget:
    assert setup.card and model.lora
    capacity = setup.card.memory_gib * GIB
    free = max(capacity - _CUDA_CONTEXT - judges, 1)
    trained = shape.adapter_weights(model.lora.rank, model.lora.targets)
    weights, optimiser = weight_bytes(shape, model.bits), _optimiser_bytes(trained, grpo, setup)
    slots = 2 * shape.adapter_weights(max(8, 2 ** math.ceil(math.log2(model.lora.rank))))
    graphs = max(_CUDA_GRAPHS, 172 * 4 * shape.hidden * shape.layers)
    profiling = 256 * shape.vocabulary * 24  # vLLM's trial run: the logits of a full batch, and their sorting

    # Unsloth cuts the context by its own, rougher sum, so whichever of the two is larger binds.
    by_unsloth = weight_bytes(shape, model.bits, quantised=_UNSLOTH_4BIT_BYTES) * 1.002
    before_cache = max(weights + profiling, by_unsloth) + slots + graphs
    group_tokens = grpo.max_prompt_tokens + grpo.group_size * grpo.max_new_tokens
    wanted = (before_cache + (group_tokens + 512) * shape.kv_bytes_per_token / 0.95) / free
    # The engine wakes beside the trainer's state, and Unsloth sets some activations aside for it.
    set_aside = 2.5 * (2 * grpo.context * (3 * shape.hidden + 2 * shape.mlp + 2) + shape.hidden * shape.mlp)
    most = min(_MOST_SHARE, 1 - (max(4 * trained + optimiser, set_aside) + _CUDA_CONTEXT) / free)
    share = (
        model.memory_share or max(math.floor(100 * min(max(_usual_share(setup.card), wanted + 0.01), most)), 1) / 100
    )
    engine = min(share * free, capacity - set_aside)
    sure_tokens = 0.95 * (engine - before_cache) / shape.kv_bytes_per_token // 256 * 256
    kv_cache = max(engine - weights - slots - profiling - graphs, 0)
    kv_tokens = int(kv_cache / shape.kv_bytes_per_token)

    tokens = setup.micro_batch * grpo.context
    steps = _steps_per_sample(grpo, kv_tokens // (group_tokens * grpo.prompts_per_step))
    return Budget(
        setup=replace(setup, memory_share=share, steps_per_sample=steps),
        capacity=capacity,
        weights=weights,
        adapter=2 * trained,
        training_state=8 * trained,
        optimiser=optimiser,
        kv_cache=kv_cache,
        kv_tokens=kv_tokens,
        # One layer and its gradients at a time; Unsloth parks the other layers' inputs in RAM.
        activations=2 * 2 * tokens * _layer_values(shape) + 2 * shape.hidden * shape.mlp,
        # 16-bit logits for every row, and a quarter of a row in float32 with its gradient.
        logits=shape.vocabulary * (2 * tokens + 2 * grpo.context),
        other=_CUDA_CONTEXT + graphs + judges,
        sampling_peak=max(engine, before_cache + grpo.context * shape.kv_bytes_per_token)
        + 4 * trained
        + optimiser
        + _CUDA_CONTEXT
        + judges,
        group_tokens=group_tokens,
        holds_context=sure_tokens >= grpo.context,
    )


def _in_process(model: Model, grpo: GRPO, shape: Shape, setup: Setup, judges: float) -> Budget:
    trained = shape.adapter_weights(model.lora.rank, model.lora.targets) if model.lora else shape.weights
    groups = -(-setup.micro_batch // grpo.group_size)
    tokens = groups * grpo.max_prompt_tokens + setup.micro_batch * grpo.max_new_tokens
    layers, one_layer = shape.layers + shape.encoder_layers, 4 * tokens * _layer_values(shape)
    recomputes = layers * one_layer > _CPU_ACTIVATIONS
    rows = grpo.group_size * grpo.prompts_per_step
    steps = _steps_per_sample(grpo, _CPU_ROWS_AT_ONCE // rows)
    kv_tokens = max(min(rows * steps, _CPU_ROWS_AT_ONCE), grpo.group_size) * grpo.context
    kv_cache = 2 * kv_tokens * shape.kv_bytes_per_token
    weights, optimiser = weight_bytes(shape, model.bits, unquantised=4), _optimiser_bytes(trained, grpo, setup)
    # With an adapter: it and its gradient. Without: the gradient, and on a CPU the starting weights too.
    state = trained * (8 if model.lora or not setup.card else 4)
    merged = 4 * shape.linear_weights if model.lora and shape.linear_weights <= 10**9 else 0
    other = (_CUDA_CONTEXT if setup.card else _PYTHON) + judges
    logit_rows = setup.micro_batch * grpo.max_new_tokens if shape.encoder_layers else 128
    return Budget(
        setup=replace(setup, steps_per_sample=steps, recomputes=recomputes),
        capacity=setup.card.memory_gib * GIB if setup.card else psutil.virtual_memory().total,
        weights=weights,
        adapter=0,
        training_state=state,
        optimiser=optimiser,
        kv_cache=kv_cache,
        kv_tokens=kv_tokens,
        activations=2 * one_layer + 4 * tokens * shape.hidden * layers if recomputes else layers * one_layer,
        logits=3 * 4 * logit_rows * shape.vocabulary,
        other=other,
        sampling_peak=weights + state + optimiser + merged + kv_cache + other,
        group_tokens=0,
        holds_context=True,
    )


def _usual_share(card: Card) -> float:
    """What Unsloth's standby picks for a card of this size; the plan goes higher only where it must."""
    return next(
        share for gib, share in [(40, 0.87), (25, 0.85), (20, 0.78), (14, 0.76), (0, 0.72)] if card.memory_gib >= gib
    )


def _layer_values(shape: Shape) -> int:
    """What one layer keeps of each token for the backward pass."""
    return 10 * shape.hidden + 4 * shape.mlp


def _optimiser_bytes(trained: int, grpo: GRPO, setup: Setup) -> int:
    return trained * (2 if "8bit" in optimizer_of(grpo, setup) else 8)


def _steps_per_sample(grpo: GRPO, room: int) -> int:
    return max(min(room, _MOST_STEPS_PER_SAMPLE), 1) if grpo.steps_per_sample == "auto" else grpo.steps_per_sample
