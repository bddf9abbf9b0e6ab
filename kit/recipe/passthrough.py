"""Checking the GRPOConfig fields that a recipe passes straight to TRL, without importing TRL."""

import ast
import functools
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kit.support.errors import UsageError, did_you_mean

_SOURCES = [
    ("transformers", "training_args.py"),
    ("trl", "trainer/base_config.py"),
    ("trl", "trainer/grpo_config.py"),
]
_SIMPLE_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,), "int": (int,), "float": (int, float), "str": (str,), "None": (type(None),),
}  # fmt: skip
_IMPORTANCE_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")

# Settings whose work the kit does itself: passing them on would change nothing, without a word.
_INSTEAD = {
    "set grpo.steps": "max_steps",
    "set grpo.epochs": "num_train_epochs",
    "set grpo.group_size": "num_generations",
    "set grpo.prompts_per_step": "gradient_accumulation_steps generation_batch_size",
    "set grpo.micro_batch": "per_device_train_batch_size auto_find_batch_size",
    "set grpo.steps_per_sample": "steps_per_generation",
    "set grpo.max_new_tokens": "max_completion_length",
    "set grpo.max_prompt_tokens": "max_prompt_length",
    "set grpo.warmup_steps to a fraction": "warmup_ratio",
    "set grpo.seed": "data_seed",
    "set grpo.save_every or grpo.keep_checkpoints": "save_* load_best_model_at_end enable_jit_checkpoint",
    "set grpo.refresh_reference_every": "sync_ref_model ref_model_*",
    "set eval.every": "eval_* do_eval per_device_eval_batch_size num_generations_eval metric_for_best_model",
    "set model.memory_share": "vllm_gpu_memory_utilization",
    "set model.trust_remote_code": "trust_remote_code",
    "set model.device": "use_cpu",
    "set data.shuffle": "shuffle_dataset",
    "give rewards as (function, weight) pairs": "reward_weights multi_objective_aggregation",
    "use --out and --resume": "output_dir resume_from_checkpoint ignore_data_skip",
    "use kit export --push, with the token in HF_TOKEN": "push_to_hub hub_*",
    "read rollouts.jsonl or the report": "log_completions* log_unique_prompts num_completions_to_print",
    "set temperature, top_p, top_k, min_p, repetition_penalty or stop": (
        "generation_kwargs cache_implementation vllm_sampling_params"
    ),
    "leave it out, as the GPU decides it": (
        "bf16* fp16* use_vllm vllm_mode* vllm_server_* vllm_enable_sleep_mode vllm_tensor_parallel_size "
        "vllm_max_model_length vllm_structured_outputs_regex use_transformers_* gradient_checkpointing* "
        "model_init_kwargs pad_to_multiple_of dataloader_* remove_unused_columns unsloth_num_chunks"
    ),
    "leave it out, as Unsloth's trainer does not support it": "use_adaptive_entropy use_liger_kernel",
    "leave it out. Under torchrun or accelerate, full tuning shards the optimiser's state (docs/several-gpus.md)": (
        "fsdp* deepspeed parallelism_config"
    ),
}


def check(name: str, value: Any, own_fields: Iterable[str]) -> None:
    for advice, patterns in _INSTEAD.items():
        for pattern in patterns.split():
            if name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1]) and name in _known()):
                raise UsageError(f"The kit manages GRPOConfig's {name!r}: {advice}.")
    if name not in _known():
        hint = did_you_mean(name, {*own_fields, *_known()}, otherwise=f"GRPO's own: {', '.join(own_fields)}.")
        raise UsageError(f"Neither GRPO nor TRL's GRPOConfig has a field {name!r}. {hint}")
    if name == "vllm_importance_sampling_mode" and value not in _IMPORTANCE_MODES:
        raise UsageError(f"GRPO.{name} cannot be {value!r}. {did_you_mean(str(value), _IMPORTANCE_MODES)}")
    kinds = _known()[name].split(" | ")
    if set(kinds) <= _SIMPLE_TYPES.keys() and not any(type(value) in _SIMPLE_TYPES[kind] for kind in kinds):
        raise UsageError(f"GRPO.{name} should be {' or '.join(kinds)}; got {value!r}.")


@functools.cache
def _known() -> dict[str, str]:
    """GRPOConfig's fields and their annotations, from the installed source."""
    fields = {}
    for package, filename in _SOURCES:
        spec = importlib.util.find_spec(package)
        if not (spec and spec.origin):
            raise UsageError(f"{package} is not installed. Run: kit doctor")
        for node in ast.parse((Path(spec.origin).parent / filename).read_bytes()).body:
            for line in node.body if isinstance(node, ast.ClassDef) else []:
                if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                    fields[line.target.id] = ast.unparse(line.annotation)
    return fields
