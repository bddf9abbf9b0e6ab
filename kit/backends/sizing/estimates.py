"""Where each backend's memory goes, by formula. Training takes its settings from here."""

import dataclasses
import math
import os
from typing import Any

import psutil

from kit.backends.backend import Backend
from kit.backends.loading.unsloth_tables import SHARE_PROMPTS
from kit.backends.sizing import vllm_limits
from kit.core.budget import GIB, ROOMY, Budget, Setup
from kit.core.shape import Shape
from kit.recipe import GRPO, Model
from kit.support.gpu import GPU

MOST_MERGED_WEIGHTS = 10**9
"""In float32 the in-process sampler makes a merged copy of the adapted layers, unless they are larger than this."""
TEACHER_SEQUENCES = 16
"""How many a teacher on another base samples at once, while it is measured."""

_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # 4 bits, a byte of scale per 64, and a float per 256 scales
_UNSLOTH_4BIT_BYTES = 5 / 8  # what Unsloth's estimator assumes, when it decides whether to cut the context
_CUDA_CONTEXT = 0.5 * GIB
_CUDA_GRAPHS = 0.15 * GIB
_PYTHON = 1.2 * GIB  # the imported libraries, in RAM
_MOST_SHARE = 0.9
_MOST_STEPS_PER_SAMPLE = 3
_LONG_REPLY = 128  # tokens
_SEQUENCES_WITHOUT_VLLM = 64
_UNSLOTH_SPARE_TOKENS = 512  # its generation grows the KV cache by this much at a time
_MOST_ACTIVATIONS = 2 * GIB  # past this, gradient checkpointing is worth its time
_BUSY_TOKENS = 2048  # a micro-batch that should keep a GPU's matrix products busy


def weight_bytes(
    shape: Shape, bits: int, *, on_gpu: bool = True, unquantised: int = 2, quantised: float = _NF4_BYTES
) -> float:
    in_4_bits = shape.quantised_weights(on_gpu=on_gpu) if bits == 4 or shape.is_stored_in_4_bits else 0
    return in_4_bits * quantised + (shape.weights - in_4_bits) * unquantised


def has_standby(shape: Shape) -> bool:
    """Unsloth turns it off for a model with a vision tower, even if no prompt has an image."""
    return not shape.has_vision or os.environ.get("UNSLOTH_VLLM_STANDBY_VISION", "0") != "0"


def with_vllm(backend: Backend, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget:
    assert backend.gpu and model.lora
    capacity = backend.gpu.memory_gib * GIB
    free = max(capacity - _CUDA_CONTEXT - judges, 1)
    trained = shape.adapter_weights(model.lora.rank, model.lora.targets)
    weights, optimiser = weight_bytes(shape, model.settled_bits), _optimiser_bytes(trained, backend.optimizer(grpo))
    # The adapter, its optimiser, and vLLM's 16-bit copy, of which there are two while a new one replaces the old.
    between_steps = 4 * trained + optimiser + 2 * 2 * trained
    slots = 2 * shape.full_adapter_weights(max(8, 2 ** math.ceil(math.log2(model.lora.rank))))
    graphs = max(_CUDA_GRAPHS, 172 * 4 * shape.hidden * shape.layers)
    profiling = vllm_limits.profiling_bytes(grpo, shape)

    # Unsloth cuts the context by its own, rougher sum, so whichever of the two is larger binds.
    by_unsloth = weight_bytes(shape, model.settled_bits, quantised=_UNSLOTH_4BIT_BYTES) * 1.002
    before_cache = max(weights + profiling, by_unsloth) + slots + graphs
    group_tokens = grpo.max_prompt_tokens + grpo.group_size * grpo.max_new_tokens
    per_token = shape.cache.of_sequence(grpo.context) / grpo.context
    # That sum also takes every layer to keep every token.
    per_token_by_unsloth = max(dataclasses.replace(shape, traced_cache=None).kv_bytes_per_token, per_token)
    least_cache = max((group_tokens + 512) * per_token, (grpo.context + 512) * per_token_by_unsloth)
    for_one_group = (before_cache + least_cache / 0.95) / free
    # The engine wakes beside the trainer's state, and Unsloth sets some activations aside for it.
    set_aside = 2.5 * (2 * grpo.context * (3 * shape.hidden + 2 * shape.mlp + 2) + shape.hidden * shape.mlp)
    most = min(_MOST_SHARE, 1 - (max(between_steps, set_aside) + _CUDA_CONTEXT) / free)
    update, usual = _unsloth_update(grpo, shape, micro_batch), _usual_share(backend.gpu)
    if not has_standby(shape):  # the update must fit beside the whole engine
        beside = 10 * trained + optimiser + sum(update.values()) + _CUDA_CONTEXT + judges
        usual = min(usual, (ROOMY * capacity - beside) / free)
    wanted = min(max(usual, for_one_group + 0.01), most)
    share = model.memory_share or max(math.floor(100 * wanted), 1) / 100

    engine = min(share * free, capacity - set_aside)
    sure_tokens = 0.95 * (engine - before_cache) / per_token_by_unsloth // 256 * 256
    kv_cache = max(engine - weights - slots - profiling - graphs, 0)
    kv_tokens = int(kv_cache / per_token)
    least_engine = before_cache + grpo.context * per_token

    # Replies under way are mostly far from their limit, and vLLM holds back those that it has no room for.
    groups = min(4 * kv_tokens // group_tokens, vllm_limits.USUAL_SEQUENCES // grpo.group_size)
    steps = steps_per_sample(grpo, groups * backend.world_size // grpo.settled_prompts)
    setup = Setup(
        backend.precision,
        backend.optimizer(grpo),
        micro_batch,
        steps,
        vllm_limits.sequences(grpo, steps, kv_tokens),
        memory_share=share,
        max_batched_tokens=vllm_limits.batched_tokens(grpo, shape, kv_tokens),
        context=grpo.context,
    )
    return Budget(
        setup=setup,
        capacity=capacity,
        weights=weights,
        adapter=2 * trained,
        training_state=8 * trained,
        optimiser=optimiser,
        kv_cache=kv_cache,
        kv_tokens=kv_tokens,
        other=_CUDA_CONTEXT + graphs + judges,
        sampling_peak=max(engine, least_engine) + between_steps + _CUDA_CONTEXT + judges,
        group_tokens=group_tokens,
        holds_context=sure_tokens >= grpo.context,
        keeps_cache=not has_standby(shape),
        is_over_cap=has_standby(shape) and share > _usual_share(backend.gpu),
        **update,
    )


def with_generate(backend: Backend, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget:
    """Lookups in RAM are slower, so the embedding goes there only if the smallest micro-batch would lack room."""
    least = _generating(backend, model, grpo, shape, grpo.micro_batch or 1, judges, offload=False)
    lacks_room = least.verdict != "fits" or least.update_peak > ROOMY * least.capacity
    offload = lacks_room and backend.world_size == 1 and _can_offload(model, shape)  # Unsloth declines for several
    return _generating(backend, model, grpo, shape, micro_batch, judges, offload)


def _can_offload(model: Model, shape: Shape) -> bool:
    """Unsloth declines for a tied embedding, and one in training needs the GPU."""
    assert model.lora
    is_trained = "embed_tokens" in (model.lora.targets or ())
    return shape.offloadable_weights > 0 and not is_trained


def _generating(
    backend: Backend, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float, offload: bool
) -> Budget:
    assert backend.gpu and model.lora
    capacity = backend.gpu.memory_gib * GIB
    trained = shape.adapter_weights(model.lora.rank, model.lora.targets)
    weights = weight_bytes(shape, model.settled_bits) - (2 * shape.offloadable_weights if offload else 0)
    optimiser = _optimiser_bytes(trained, backend.optimizer(grpo))
    other = _CUDA_CONTEXT + _CUDA_GRAPHS + judges
    resident = weights + 4 * trained + optimiser + other + 2 * shape.largest_matrix

    # Every sequence has a cache of its own, and the prompt's is held twice while it is copied there.
    cache_each = shape.cache.of_sequence(grpo.context + _UNSLOTH_SPARE_TOKENS)
    cache_each += shape.cache.of_tokens(grpo.max_prompt_tokens)
    prefill_each = 2 * grpo.max_prompt_tokens * (4 * shape.hidden + 3 * shape.active_mlp)
    each = cache_each + prefill_each + 24 * shape.vocabulary
    sequences = max(min(int((_MOST_SHARE * capacity - resident) / each), _SEQUENCES_WITHOUT_VLLM), 1)
    steps = steps_per_sample(grpo, sequences * backend.world_size // grpo.completions_per_step)
    return Budget(
        setup=Setup(
            backend.precision,
            backend.optimizer(grpo),
            micro_batch,
            steps,
            sequences,
            offload_embedding=offload,
            context=grpo.context,
        ),
        capacity=capacity,
        weights=weights,
        adapter=0,
        training_state=8 * trained,
        optimiser=optimiser,
        kv_cache=sequences * cache_each,
        kv_tokens=sequences * grpo.context,
        other=other,
        sampling_peak=resident + sequences * each,
        group_tokens=min(grpo.group_size, _SEQUENCES_WITHOUT_VLLM) * grpo.context,
        holds_context=True,
        **_unsloth_update(grpo, shape, micro_batch),
    )


def in_process(backend: Backend, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget:
    gpu = backend.gpu
    trained = shape.adapter_weights(model.lora.rank, model.lora.targets) if model.lora else shape.weights
    weights = weight_bytes(shape, model.settled_bits, on_gpu=gpu is not None, unquantised=4)
    # Full tuning shards the optimiser's state by whole tensors, so some rank holds at least the largest.
    shard = max(math.ceil(trained / backend.world_size), shape.vocabulary * shape.hidden, shape.largest_matrix)
    optimiser = _optimiser_bytes(trained if model.lora else shard, backend.optimizer(grpo))
    # With an adapter: it and its gradient. Without: the gradient, and on a CPU the starting weights too.
    state = trained * (8 if model.lora or not gpu else 4)
    other = (_CUDA_CONTEXT if gpu else _PYTHON) + judges
    if grpo.learning_rate == "auto" and not (gpu or model.lora):
        state += 4 * trained  # the weights that a step starts from

    groups = math.ceil(micro_batch / grpo.group_size)
    tokens = groups * grpo.max_prompt_tokens + micro_batch * grpo.max_new_tokens
    layers, one_layer = shape.layers + shape.encoder_layers, 4 * tokens * _layer_values(shape)
    checkpointing = layers * one_layer > _MOST_ACTIVATIONS
    logit_rows = micro_batch * grpo.max_new_tokens if shape.encoder_layers else 128

    steps = steps_per_sample(grpo, _SEQUENCES_WITHOUT_VLLM // grpo.completions_per_step if gpu else 1)
    sequences = max(min(steps * grpo.completions_per_step, _SEQUENCES_WITHOUT_VLLM), grpo.group_size)
    kv_cache = 2 * sequences * shape.cache.of_sequence(grpo.context)  # in float32
    merges = model.lora and backend.precision == "float32" and shape.linear_weights <= MOST_MERGED_WEIGHTS
    merged = 4 * shape.linear_weights if merges else 0
    return Budget(
        setup=Setup(
            backend.precision, backend.optimizer(grpo), micro_batch, steps, _SEQUENCES_WITHOUT_VLLM, checkpointing
        ),
        capacity=gpu.memory_gib * GIB if gpu else psutil.virtual_memory().total,
        weights=weights,
        adapter=0,
        training_state=state,
        optimiser=optimiser,
        kv_cache=kv_cache,
        kv_tokens=sequences * grpo.context,
        activations=2 * one_layer + 4 * tokens * shape.hidden * layers if checkpointing else layers * one_layer,
        logits=3 * 4 * logit_rows * shape.vocabulary,
        other=other,
        sampling_peak=weights + state + optimiser + merged + kv_cache + other,
        group_tokens=0,
        holds_context=True,
    )


def without_checkpointing(budget: Budget, grpo: GRPO, shape: Shape) -> Budget | None:
    """An Unsloth budget with every layer's activations kept, which saves one pass in three. None if they lack room.

    The micro-batch may shrink for it, while it still keeps the GPU busy and repeats few prompts.
    """
    if shape.has_vision or not set(shape.model_types) & SHARE_PROMPTS:
        return None
    most = budget.setup.micro_batch
    least = grpo.micro_batch or min(math.ceil(max(_BUSY_TOKENS, 4 * grpo.max_prompt_tokens) / grpo.context), most)
    for size in range(most, least - 1, -1):
        update = _unsloth_update(grpo, shape, size)
        update["activations"] += 2 * size * grpo.context * _layer_values(shape) * shape.layers
        setup = dataclasses.replace(budget.setup, micro_batch=size, gradient_checkpointing=False)
        kept = dataclasses.replace(budget, setup=setup, **update)
        if kept.update_peak <= ROOMY * kept.capacity:
            return kept
    return None


def teacher_work(grpo: GRPO, shape: Shape, setup: Setup) -> float:
    """What a second model takes beside its weights: to grade a micro-batch, or to sample."""
    width = 4 if setup.precision == "float32" else 2
    grading = _unsloth_update(grpo, shape, setup.micro_batch)
    sequence = shape.cache.of_sequence(grpo.context) + shape.cache.of_tokens(grpo.max_prompt_tokens)
    prefill = 2 * grpo.max_prompt_tokens * (4 * shape.hidden + 3 * shape.active_mlp)
    return width / 2 * max(grading["activations"] / 2 + grading["logits"], TEACHER_SEQUENCES * (sequence + prefill))


def _unsloth_update(grpo: GRPO, shape: Shape, micro_batch: int) -> dict[str, Any]:
    tokens = micro_batch * grpo.context
    return {
        # One layer and its gradients at a time; Unsloth parks the other layers' inputs in RAM.
        "activations": 2 * 2 * tokens * _layer_values(shape) + 2 * shape.largest_matrix,
        # 16-bit logits for every row, and a quarter of a row in float32 with its gradient.
        "logits": shape.vocabulary * (2 * tokens + 2 * grpo.context),
    }


def _usual_share(gpu: GPU) -> float:
    """The memory share that Unsloth's standby caps this GPU at; the plan goes higher only where it must."""
    shares = [(40, 0.87), (25, 0.85), (20, 0.78), (14, 0.76), (10, 0.73), (0, 0.71)]
    return next(share for gib, share in shares if gpu.memory_gib >= gib)


def _layer_values(shape: Shape) -> int:
    """The activations that one layer keeps of each token for the backward pass."""
    return 10 * shape.hidden + 4 * shape.active_mlp


def _optimiser_bytes(trained: int, optimizer: str) -> int:
    return trained * (2 if "8bit" in optimizer else 8)


def steps_per_sample(grpo: GRPO, room: int) -> int:
    """Short replies leave no straggler to wait for, and screening fills the sampler by itself."""
    if grpo.steps_per_sample != "auto":
        return grpo.steps_per_sample
    gains = grpo.max_new_tokens >= _LONG_REPLY and grpo.select == "uniform"
    return max(min(room, _MOST_STEPS_PER_SAMPLE), 1) if gains else 1
