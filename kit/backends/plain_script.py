"""The plain script that the kit is compared with: Unsloth's loader and TRL's GRPOTrainer, with a recipe's settings."""

from collections.abc import Callable, Iterator
from typing import Any

from kit.backends.backend import Backend
from kit.backends.learning.grpo_config import config_arguments
from kit.core.budget import Setup
from kit.core.episodes import Row
from kit.recipe import Recipe
from kit.rewards.base import Batch
from kit.rewards.calling import call

_PLAIN_RATE = 5e-6  # that of Unsloth's notebooks, where the recipe gives no number


def plain_trainer(
    backend: Backend,
    recipe: Recipe,
    setup: Setup,
    chat_template: str,
    rows: Iterator[Row],
    out: str,
    on_step: Callable[[int, Any], None],
) -> Any:
    """A GRPOTrainer for a planned recipe. `on_step` gets the steps so far and the model, first with 0."""
    backend.start()

    import datasets
    import torch
    import transformers
    import trl

    grpo = recipe.grpo
    model, tokenizer = backend._load_model(recipe.model, grpo, setup, None, None)  # Unsloth's, as it comes
    tokenizer.chat_template = chat_template
    completions = grpo.completions_per_step
    micro_batch = max(size for size in range(1, setup.micro_batch + 1) if completions % size == 0)
    arguments = config_arguments(grpo, setup, out, on_gpu=bool(backend.gpu)) | {
        "learning_rate": _PLAIN_RATE if grpo.learning_rate == "auto" else grpo.learning_rate,
        "warmup_steps": grpo.warmup_steps,
        "lr_scheduler_type": grpo.lr_scheduler_type.replace("constant", "constant_with_warmup"),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": completions // micro_batch,
        "reward_weights": recipe.rewards.weights,
        "shuffle_dataset": False,
        "generation_kwargs": None if backend.sampler_name == "vllm" else {"use_cache": True},
    }
    trainer = trl.GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=trl.GRPOConfig(**arguments),
        reward_funcs=[_for_trl(name, function) for name, function, _ in recipe.rewards],
        train_dataset=datasets.Dataset.from_list([next(rows) for _ in range(grpo.steps * grpo.settled_prompts)]),
    )

    class Progressing(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if backend.gpu:  # so that the step has ended
                torch.cuda.synchronize()
            on_step(state.global_step, model)

        on_train_begin = on_step_end

    trainer.add_callback(Progressing())
    return trainer


def _for_trl(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def reward(prompts: Any, completions: Any, completion_ids: Any, **columns: Any) -> Any:
        lists = {key: value for key, value in columns.items() if isinstance(value, list)}
        return call(name, function, Batch(prompts, [chat[0]["content"] for chat in completions], completion_ids, lists))

    reward.__name__ = name
    return reward
