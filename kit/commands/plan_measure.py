"""`kit plan --measure`: one worst-case step on this machine, through the real loaders, with random weights."""

import contextlib
import dataclasses
import math
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from kit.backends.backend import Backend
from kit.backends.sizing.estimates import weight_bytes
from kit.core.budget import GIB, Setup
from kit.core.episodes import Episode, Group, episodes_of
from kit.core.protocols import SamplingParams
from kit.execution.worker import Worker
from kit.planning import toy_model
from kit.planning.choice import choose_backend
from kit.planning.descriptions import lent_worker
from kit.planning.measurement import Measurement
from kit.planning.planner import Plan, gpu_for, make_plan, require_small_on_a_cpu
from kit.planning.shapes import source_of
from kit.recipe import GRPO, Model, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rollouts.collector import sample_all
from kit.support.env_vars import cache_folder
from kit.support.errors import KitError, OutOfMemory, UsageError
from kit.support.gpu import GPU
from kit.support.hub import PROCESSOR_FILES, model_file
from kit.support.text import printable
from kit.training.objective import Objective
from kit.training.progress import Progress
from kit.training.update import Updater

_ADVANTAGE = 1e-3  # small, or float16's scaler would skip the first step and the optimiser would take no memory


def measure(recipe: Recipe, wanted: GPU | None) -> Measurement:
    """Measure one worst-case step. `wanted` is the GPU that was planned for, if that is not this machine's."""
    gpu = gpu_for(recipe)
    if gpu and wanted:
        memory, capability = min(gpu.memory_gib, wanted.memory_gib), min(gpu.capability, wanted.capability)
        gpu = dataclasses.replace(gpu, memory_gib=memory, capability=capability)
    if gpu is None:
        if recipe.model.sampler == "vllm":
            recipe = recipe.replace({"model.sampler": "auto"})
        require_small_on_a_cpu(recipe)
    plan = make_plan(recipe, gpu)
    recipe, budget, grpo = plan.recipe, plan.budget, plan.recipe.grpo_with_hints
    limit = min(budget.capacity, wanted.memory_gib * GIB) if wanted else budget.capacity
    if plan.shape.counts is None:
        raise UsageError(f"{recipe.model.name} cannot be measured: {plan.shape.why_rough}.")
    if budget.weights > limit:
        raise KitError(
            f"There is nothing to measure: on {gpu.name if gpu else 'this CPU'} the weights alone take "
            f"{budget.weights / GIB:.1f} of {limit / GIB:.1f} GiB. Without --measure, the plan says what would fit."
        )

    # vLLM takes its memory beforehand. The others take most with as many sequences as evaluation gives them.
    groups = budget.setup.steps_per_sample * grpo.settled_prompts
    if not budget.setup.memory_share:
        groups = max(groups, math.ceil(budget.kv_tokens / grpo.context / grpo.group_size))
    backend = plan.backend
    if recipe.model.has_server:  # which does not hold the random weights, so the update alone is measured
        backend, groups = choose_backend(recipe.model.replace(sampler="transformers"), plan.shape, gpu).backend, 0
    planned = Measurement(
        device=gpu.name if gpu else "this CPU",
        on_gpu=gpu is not None,
        limit_gib=round(limit / GIB, 4),
        estimated_peak_gib=round(budget.peak / GIB, 4),
        planned_micro_batch=budget.setup.micro_batch,
        sequences=groups * grpo.group_size,
    )
    cache_folder().mkdir(parents=True, exist_ok=True)  # and not /tmp, which may be in RAM
    with tempfile.TemporaryDirectory(prefix="measure-", dir=cache_folder()) as scratch:
        folder = _stand_in(plan, Path(scratch))
        model = recipe.model.replace({"name": str(folder), "revision": None, "adapter": None})
        print(f"Measuring one step{', without the teacher' * bool(plan.teacher)}...", file=sys.stderr)
        with contextlib.closing(Worker("The measuring process")) as worker:
            try:
                found = worker.call(one_step, backend, model, grpo, budget.setup, groups, limit)
            except OutOfMemory as error:
                found = {"ran_out": str(error)}
    if plan.teacher and "peak_gib" in found:  # so that it compares with the estimate
        found["peak_gib"] += round(plan.teacher.resident / GIB, 4)
    return dataclasses.replace(planned, **found)


def _stand_in(plan: Plan, scratch: Path) -> Path:
    """A folder that loads as the recipe's model does."""
    model, shape = plan.recipe.model, plan.shape
    source = source_of(
        model.name, model.settled_bits, on_gpu=bool(plan.backend.gpu and model.lora), revision=model.revision
    )
    if shape.is_prequantised and not shape.is_stored_in_4_bits:
        raise UsageError(
            f"{source.name} is stored as {source.config['quantization_config'].get('quant_method')}, which --measure "
            "cannot write. Name an unquantised repository, or one in bitsandbytes' 4 bits."
        )
    size = weight_bytes(shape, 16)
    if size > (free := shutil.disk_usage(scratch).free):
        raise KitError(
            f"The random weights need {size / GIB:.1f} GiB in {scratch.parent}, which has {free / GIB:.1f}. "
            "Free some, or point XDG_CACHE_HOME at a larger disk."
        )

    # Unsloth tells some families by their names, and takes one with this ending to be stored in 4 bits.
    name = Path(source.loaded).resolve().name
    folder = scratch / (name if shape.is_stored_in_4_bits else re.sub(r"(?i)(-unsloth)?-bnb-4bit$", "", name))
    folder.mkdir()
    if shape.has_vision:  # its loader wants its processor, and that wants its own tokenizer
        for filename in PROCESSOR_FILES:
            if file := model_file(source.loaded, filename, model.revision):
                shutil.copyfile(file, folder / filename)
    else:
        toy_model.write_tokenizer(folder, shape.vocabulary)

    print(printable(f"Writing {size / GIB:.1f} GiB of random weights to {scratch}..."), file=sys.stderr)
    with lent_worker() as worker:
        worker.call(_write_weights, folder, source.config, source.code(model.revision, model.trust_remote_code))
    return folder


def _write_weights(folder: Path, config: dict[str, Any], code: dict[str, Any] | None) -> None:
    from kit.backends.sizing import random_checkpoint

    random_checkpoint.write(folder, config, code)


def one_step(backend: Backend, model: Model, grpo: GRPO, setup: Setup, groups: int, limit: float) -> dict[str, Any]:
    """Run a step, and return a Measurement's fields. In a worker: neither the limit nor vLLM's memory is given back."""
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, whose leak from a killed worker is warned of
    backend.start()

    from kit.backends import memory
    from kit.backends.sizing import memory_limit

    grpo = grpo.replace({"stop": (), "mask_truncated_completions": False, "report_to": "none"})
    chat = ChatFormat.load(model.name, template="{{ messages[-1].content }}")
    held = memory_limit.GpuLimit(limit) if backend.gpu else memory_limit.CpuLimit(limit)
    with memory.guarded("setting the step up"):
        started = time.perf_counter()
        policy = backend.load(model, grpo, setup, chat)
        sampler = backend.sampler(policy, setup)
        learner = backend.learner(policy, grpo, setup, policy.initial, Path(model.name).parent / "trainer")
        loading_seconds = time.perf_counter() - started
        held.after_loading()

        updater = Updater(learner, policy.ranks, Objective(grpo), setup.micro_batch, warn=print)
        longest = _longest_groups(grpo, policy.chat, groups or grpo.settled_prompts)

        def update(batch: list[Group]) -> float:
            (batch,) = updater.with_reference([batch])
            return updater.update(episodes_of(batch), Progress(grpo.steps // 2), grpo.steps)[0].memory_gib

        # A first, short update compiles the kernels and makes the optimiser's state, which every later step holds.
        first_peak = update([Group({}, longest[0].episodes[:1])])

        started = time.perf_counter()
        prompts = [episode.prompt_ids for episode in episodes_of(longest)] if groups else []
        samples = sample_all(sampler, prompts, SamplingParams.of(grpo), grpo.seed)
        sampling_seconds = time.perf_counter() - started

        started = time.perf_counter()
        peak = update(longest[: grpo.settled_prompts])
        update_seconds = time.perf_counter() - started
    return {
        "peak_gib": round(held.peak_gib(max(first_peak, peak, policy.memory.take_gib())), 4),
        "micro_batch": updater.micro_batch,
        "sampled_tokens": sum(len(sample.ids) for sample in samples),
        "loading_seconds": round(loading_seconds, 3),
        "sampling_seconds": round(sampling_seconds, 3),
        "update_seconds": round(update_seconds, 3),
    }


def _longest_groups(grpo: GRPO, chat: ChatFormat, count: int) -> list[Group]:
    """Groups of the longest lengths, of ordinary tokens: a special one may stand for an image, or be the pad."""
    assert chat.backend
    special = chat.backend.get_added_tokens_decoder()
    tokens = [token for token in range(chat.backend.get_vocab_size()) if token not in special]
    pick, length = random.Random(grpo.seed), grpo.max_new_tokens

    def episode(prompt: list[int], sign: int) -> Episode:
        turn = {"role": "assistant", "content": ""}
        whole = Episode(prompt).with_model_turn(pick.choices(tokens, k=length), [-math.log(len(tokens))] * length, turn)
        return whole.with_advantage(sign * _ADVANTAGE)

    prompts = [pick.choices(tokens, k=grpo.max_prompt_tokens) for _ in range(count)]
    return [Group({}, [episode(prompt, (-1) ** i) for i in range(grpo.group_size)]) for prompt in prompts]
