"""A recipe as GRPOConfig's arguments. Every one on which TRL's and Unsloth's defaults differ is stated."""

from typing import Any

from kit.engine.setup import Setup
from kit.recipe import GRPO

_SAME_NAME = {
    "seed", "temperature", "top_p", "beta", "epsilon", "num_iterations", "mask_truncated_completions",
    "learning_rate", "warmup_steps", "adam_beta1", "adam_beta2", "weight_decay", "max_grad_norm",
}  # fmt: skip


def optimizer_of(grpo: GRPO, setup: Setup) -> str:
    if setup.card:
        return grpo.optim or "adamw_8bit"
    needs_card = any(word in (grpo.optim or "8bit") for word in ("8bit", "paged", "bnb"))
    return "adamw_torch_fused" if needs_card or not grpo.optim else grpo.optim


def config_arguments(grpo: GRPO, setup: Setup, output_dir: str) -> dict[str, Any]:
    passed = grpo.passed_through
    return {
        **grpo.model_dump(include=_SAME_NAME),
        "output_dir": output_dir,
        "max_steps": grpo.steps,
        "lr_scheduler_type": grpo.lr_scheduler_type.replace("constant", "constant_with_warmup"),
        "optim": optimizer_of(grpo, setup),
        "loss_type": "grpo" if grpo.loss_type == "gspo" else grpo.loss_type,
        "importance_sampling_level": "sequence" if grpo.loss_type == "gspo" else "token",
        "epsilon_high": grpo.epsilon_high or grpo.epsilon,
        "scale_rewards": grpo.reward_scaling,
        "use_bias_correction_kl": False,  # the KL term of the GRPO paper
        "vllm_importance_sampling_correction": False,
        "router_aux_loss_coef": 0.0,
        "max_completion_length": grpo.max_new_tokens,
        "num_generations": grpo.group_size,
        # The kit makes each step's batch and splits it itself. These two only have to be consistent.
        "per_device_train_batch_size": grpo.group_size,
        "gradient_accumulation_steps": 1,
        "use_cpu": setup.card is None,
        "use_vllm": setup.uses_vllm,
        "bf16": setup.precision == "bfloat16",
        "fp16": setup.precision == "float16",
        "gradient_checkpointing": setup.recomputes,
        "save_strategy": "no",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        **passed,
        "report_to": passed.get("report_to") or "none",
    }
