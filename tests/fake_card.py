"""Unsloth's real GPU trainer class in a process that has no GPU.

Call `install()` before anything imports Unsloth. Only what needs a driver is replaced: the loader returns a
plain transformers model, and the vLLM engine is a stand-in that takes vLLM's real SamplingParams.
"""

import contextlib
import dataclasses
import importlib.machinery
import os
import random
import sys
import types
from types import SimpleNamespace

from kit.support.gpu import GPUS

CARD = GPUS["4090"]


class Engine:
    """Stands for vllm.LLM. It samples from the model, with the adapter only if a request names it."""

    shared_weights = True
    script = None
    """Where set, a function from a request's index to its completion."""

    def __init__(self, model, context):
        self.model, self.calls, self.is_asleep = model, [], False
        config = SimpleNamespace(enable_sleep_mode=True, max_model_len=context)
        self.llm_engine = SimpleNamespace(vllm_config=SimpleNamespace(model_config=config), model_config=config)

    def sleep(self, level=1):
        self.is_asleep = True

    def wake_up(self, tags=None):
        self.is_asleep = False

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm=False, lora_request=None):
        from kit.engine.sampling import Decoding, InProcessSampler, Sample

        assert not self.is_asleep, "vLLM was asked to sample with no KV cache"
        self.calls.append((sampling_params, lora_request))
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        if Engine.script:
            samples = [Sample(ids, [-1.0] * len(ids)) for ids in map(Engine.script, range(len(prompts)))]
        else:
            decoding = Decoding(sampling_params.max_tokens, sampling_params.temperature)
            with contextlib.nullcontext() if lora_request else self.model.disable_adapter():
                sampler = InProcessSampler(self.model, "float32")
                # Only a random model writes the pad token, which Unsloth's loss cannot see: draw again.
                for _ in range(100 if decoding.temperature else 1):
                    samples = sampler(prompts, 1, decoding, sampling_params.stop_token_ids, random.getrandbits(32))
                    if all(sample.ids[-1] != self.model.config.pad_token_id for sample in samples):
                        break
        return [_output(prompt, *sample) for prompt, sample in zip(prompts, samples, strict=True)]


def _output(prompt, ids, log_probs):
    entries = [{i: SimpleNamespace(logprob=value, rank=1)} for i, value in zip(ids, log_probs, strict=True)]
    return SimpleNamespace(prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=entries)])


def import_gpu_unsloth():
    from kit.engine import stack
    from kit.engine.setup import Setup

    os.environ.update(stack.environment(Setup(CARD, uses_unsloth=True, micro_batch=1)))
    os.environ.update(
        UNSLOTH_ALLOW_CPU="1",  # the CUDA code path, not the CPU back end
        UNSLOTH_MIXED_PRECISION="bfloat16",  # with a float32 model, no autocast
        UNSLOTH_COMPILE_DISABLE="1",
        UNSLOTH_DISABLE_STATISTICS="1",
        TORCHDYNAMO_DISABLE="1",
        VLLM_NO_USAGE_STATS="1",
    )
    os.environ.pop("UNSLOTH_FORCE_CPU", None)
    extension = "vllm._C_stable_libtorch"  # it needs the driver, and without it Unsloth blocks all of vLLM
    sys.modules[extension] = types.ModuleType(extension)
    sys.modules[extension].__spec__ = importlib.machinery.ModuleSpec(extension, None)

    from unsloth.models import rl

    rl._patch_trl_rl_trainers_impl("grpo_trainer")
    rl.patch_trl_vllm_generation()

    from transformers import Trainer
    from unsloth.models._utils import patch_gradient_accumulation_fix

    patch_gradient_accumulation_fix(Trainer)  # as the real loader does


def from_pretrained(model_name, max_seq_length, **_):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model.planned_context = max_seq_length
    return model, transformers.AutoTokenizer.from_pretrained(model_name)


def get_peft_model(model, r, lora_alpha, target_modules, random_state, **_):
    import peft
    import torch

    torch.manual_seed(random_state)
    config = peft.LoraConfig(r=r, lora_alpha=lora_alpha, target_modules=target_modules, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    # Unsloth's loader adds these four.
    model.for_training = lambda **_: model.train()
    model.for_inference = lambda **_: model.eval()
    model.vllm_engine = Engine(model, model.planned_context)
    model.load_lora = lambda directory, load_tensors=False: "the live adapter" if load_tensors else None
    return model


def install():
    """From here on, the kit believes that it has a GPU. Returns Unsloth's own two loaders."""
    import_gpu_unsloth()
    from unsloth import FastLanguageModel

    from kit.checks import plan
    from kit.engine import settings, stack, stage
    from kit.workflow import inspecting, reloading

    real = FastLanguageModel.from_pretrained, FastLanguageModel.get_peft_model
    FastLanguageModel.from_pretrained, FastLanguageModel.get_peft_model = from_pretrained, get_peft_model
    for module in (plan, inspecting, reloading):
        module.find_gpu = lambda: CARD
    stack._require_cuda = lambda setup: None

    def on_cpu(grpo, setup, output_dir):
        arguments = settings.config_arguments(grpo, dataclasses.replace(setup, recomputes=False), output_dir)
        return arguments | {"use_cpu": True, "bf16": False, "optim": grpo.optim or "adamw_torch"}

    stage.config_arguments = on_cpu
    return real
