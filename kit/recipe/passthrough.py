"""The GRPOConfig fields that a recipe may pass to TRL: those that take effect in the kit's own loop."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from kit.recipe.kinds import NonNegative, Positive
from kit.support.arguments import reading_a_run
from kit.support.errors import UsageError, did_you_mean
from kit.support.text import quoted

_Share = Annotated[float, Field(ge=0, le=1)]
_Options = dict[str, Any] | str | None

ALLOWED: dict[str, Any] = {
    # Sampling
    "min_p": _Share | None,
    "repetition_penalty": Positive,
    "chat_template_kwargs": _Options,
    # The loss
    "importance_sampling_level": Literal["token", "sequence"],
    "delta": Positive | None,
    "entropy_coef": float,
    "top_entropy_quantile": _Share,
    "off_policy_mask_threshold": NonNegative | None,
    "use_bias_correction_kl": bool,
    "vllm_importance_sampling_correction": bool,
    "vllm_importance_sampling_mode": Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
    "vllm_importance_sampling_clip_min": NonNegative | None,
    "vllm_importance_sampling_clip_max": Positive | None,
    "vllm_importance_sampling_cap": Positive | None,
    # The optimiser and the arithmetic
    "adam_epsilon": NonNegative,
    "optim_args": str | None,
    "optim_target_modules": str | list[str] | None,
    "lr_scheduler_kwargs": _Options,
    "neftune_noise_alpha": NonNegative | None,
    "cast_lm_head_to_fp32": bool,
    "tf32": bool | None,
    "full_determinism": bool,
    # Logging
    "report_to": str | list[str] | None,
    "run_name": str | None,
    "project": str,
    "trackio_space_id": str | None,
    "trackio_bucket_id": str | None,
    "trackio_static_space_id": str | Literal[False] | None,
    "log_level": Literal["debug", "info", "warning", "error", "critical", "passive"],
}
_A_TIME_LIMIT = re.compile(
    r"(^|_)(time|runtime|walltime|wallclock|hours?|minutes|seconds|duration|deadline|budget)($|_)"
)
_WITHOUT_OPTIM_ARGS = (None, "adamw_torch", "adamw_torch_fused", "adafactor", "adamw_8bit", "adamw_bnb_8bit")

# Advice for settings whose work the kit does itself.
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
    "set grpo.max_turns, one higher": "max_tool_calling_iterations",
    "set grpo.seed": "data_seed",
    "set grpo.save_every or grpo.keep_checkpoints": "save_* load_best_model_at_end enable_jit_checkpoint",
    "set grpo.refresh_reference_every": "sync_ref_model ref_model_*",
    "set eval.every": "eval_* do_eval per_device_eval_batch_size num_generations_eval metric_for_best_model",
    "set model.memory_share": "vllm_gpu_memory_utilization",
    "set model.trust_remote_code": "trust_remote_code",
    "set model.device": "use_cpu",
    "set data.shuffle": "shuffle_dataset",
    "give rewards as (function, weight) pairs": "reward_weights",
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
    "leave it out, as every step is logged": "logging_* disable_tqdm",
    "leave it out, as dropout is always off": "disable_dropout",
    "leave it out, as Unsloth's trainer does not support it": (
        "use_adaptive_entropy entropy_coef_* entropy_target use_liger_kernel router_aux_loss_coef"
    ),
    "leave it out. Under torchrun or accelerate, full tuning shards the optimiser's state (docs/several-gpus.md)": (
        "fsdp* deepspeed parallelism_config"
    ),
}


def check(name: str, value: Any, own_fields: Collection[str]) -> None:
    if not reading_a_run.get() and (problem := _problem(name, value, own_fields)):
        raise UsageError(problem)


def require_effect(settings: Mapping[str, Any]) -> None:
    """Refuse a passed-through field that does nothing under these other settings of GRPO."""
    for name in settings:
        if not reading_a_run.get() and (need := _unmet_need(name, settings)):
            raise UsageError(f"grpo.{name} does nothing without {need}. Set that, or leave {name} out.")


def in_effect(settings: Mapping[str, Any], own_fields: Collection[str]) -> dict[str, Any]:
    """A run's GRPO settings, less those that an earlier release took though they changed nothing."""
    return {
        name: value
        for name, value in settings.items()
        if name in own_fields or not (_problem(name, value, own_fields) or _unmet_need(name, settings))
    }


def _problem(name: str, value: Any, own_fields: Collection[str]) -> str | None:
    if name in ALLOWED:
        try:
            TypeAdapter(ALLOWED[name], config={"strict": True}).validate_python(value)
        except ValidationError as error:
            wanted = " or ".join(each["msg"].removeprefix("Input should be ") for each in error.errors())
            return f"GRPO.{name} should be {wanted}; got {quoted(value, 80)}."
        return None
    for advice, patterns in _INSTEAD.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"The kit manages GRPOConfig's {name!r}: {advice}."
    if _A_TIME_LIMIT.search(name) and not name.startswith(("tool", "reward")):
        return f"GRPO has no field {name!r}. Did you mean 'hours'? It limits the time of the whole command."
    hint = did_you_mean(name, {*own_fields, *ALLOWED}, otherwise=f"It passes these to TRL: {', '.join(ALLOWED)}.")
    return f"GRPO has no field {name!r}. {hint} Any other of GRPOConfig's would change nothing, so leave it out."


def _unmet_need(name: str, settings: Mapping[str, Any]) -> str | None:
    """What a field that is set needs of the other settings, where they lack it."""
    get = settings.get
    if name not in ALLOWED or get(name) is None or get(name) is False:
        return None
    optim, reports = (
        str(get("optim")),
        str(get("report_to", "")).lower(),
    )  # with "none", it is only switched off for now
    trackio = (reports in ("none", "all") or "trackio" in reports, 'grpo.report_to="trackio"')
    needs = {
        "use_bias_correction_kl": (get("beta"), "grpo.beta above 0"),
        "delta": (
            get("loss_type") != "cispo" and get("num_iterations") != 1,
            "a loss other than cispo, and grpo.num_iterations above 1",
        ),
        "vllm_importance_sampling_*": (
            get("vllm_importance_sampling_correction") is not False,
            "grpo.vllm_importance_sampling_correction=True",
        ),
        "lr_scheduler_kwargs": (get("lr_scheduler_type") == "cosine", 'grpo.lr_scheduler_type="cosine"'),
        "optim_args": (get("optim") not in _WITHOUT_OPTIM_ARGS, "a grpo.optim that takes arguments, such as rmsprop"),
        "optim_target_modules": (optim.startswith(("galore", "apollo")), "a GaLore or APOLLO grpo.optim"),
        "run_name": (reports, "grpo.report_to"),
        "project": trackio,
        "trackio_*": trackio,
    }
    unmet = (need for pattern, (is_met, need) in needs.items() if not is_met and fnmatch.fnmatchcase(name, pattern))
    return next(unmet, None)
