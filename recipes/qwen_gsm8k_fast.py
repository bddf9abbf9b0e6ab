"""GSM8K in few steps: a full sampler, a LoRA's own learning rate, no KL, and only prompts that teach."""

from kit import GRPO, Data, Eval, Lora, Model, Recipe, rewards

recipe = Recipe(
    model=Model("Qwen/Qwen2.5-1.5B-Instruct", bits=16, lora=Lora(rank=32, alpha=32)),
    data=Data(
        "openai/gsm8k",
        config="main",
        held_out_split="test",
        held_out=1319,  # all of it, as published scores have
        system="Work step by step, then give the final answer in \\boxed{}.",
    ),
    # With no reward for the format, a prompt that is always solved ties, and is left out.
    rewards=[rewards.correctness()],
    grpo=GRPO(
        # verl's LoRA baseline, which reaches 77.9%: rank 32, this rate, and 116 steps of 320 completions.
        steps=116,
        group_size=16,
        prompts_per_step=20,
        learning_rate=3e-5,
        lr_scheduler_type="constant",
        warmup_steps=5,
        max_prompt_tokens=320,
        max_new_tokens=512,
        select="learnable",
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        save_every=10,
    ),
    eval=Eval(every=10),
)
