"""A recipe as GRPOConfig's arguments. Every one on which TRL's and Unsloth's defaults differ is stated."""

from typing import Any

from kit.core.budget import Setup
from kit.recipe import GRPO

_SAME_NAME = {
    "seed", "temperature", "top_p", "beta", "epsilon", "num_iterations", "mask_truncated_completions",
    "adam_beta1", "adam_beta2", "weight_decay", "max_grad_norm",
}  # fmt: skip


def config_arguments(grpo: GRPO, setup: Setup, output_dir: str, on_gpu: bool) -> dict[str, Any]:
    passed = grpo.passed_through
    return {
        **grpo.model_dump(include=_SAME_NAME),
        "output_dir": output_dir,
        "max_steps": grpo.steps,
        "optim": setup.optimizer,
        "loss_type": "grpo" if grpo.loss_type == "gspo" else grpo.loss_type,
        "importance_sampling_level": "sequence" if grpo.loss_type == "gspo" else "token",
        "epsilon_high": grpo.cispo_cap if grpo.loss_type == "cispo" else grpo.epsilon_high or grpo.epsilon,
        "scale_rewards": grpo.reward_scaling,
        "use_bias_correction_kl": False,  # the KL term of the GRPO paper
        "vllm_importance_sampling_correction": False,  # the learner makes it, for every sampler
        "vllm_importance_sampling_mode": "token_truncate",  # a whole reply's ratio drifts with its length
        "router_aux_loss_coef": 0.0,
        "max_completion_length": grpo.max_new_tokens,
        "num_generations": max(grpo.group_size, 2),
        # The kit makes each step's batch and splits it itself. These two only have to be consistent.
        "per_device_train_batch_size": max(grpo.group_size, 2),
        "gradient_accumulation_steps": 1,
        "use_cpu": not on_gpu,
        "use_vllm": False,  # Unsloth turns it on for a model that has an engine
        "bf16": setup.precision == "bfloat16",
        "fp16": setup.precision == "float16",
        "gradient_checkpointing": setup.gradient_checkpointing,
        "save_strategy": "no",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        **passed,
        "report_to": passed.get("report_to") or "none",
    }
