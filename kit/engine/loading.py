"""From a recipe's model to a policy that can sample and be trained."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.data.chat import ChatFormat
from kit.engine import stack
from kit.engine.setup import Setup
from kit.recipe import GRPO, Lora, Model
from kit.recipe.parts import PROJECTIONS
from kit.support import hub
from kit.support.errors import KitError, UsageError

if TYPE_CHECKING:
    from kit.engine.policy import Policy

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM cannot hand its memory back, so a process keeps its one engine and lends it to each run in turn.
_resident: dict[str, "Policy"] = {}


def load(model: Model, grpo: GRPO, setup: Setup, chat: ChatFormat) -> "Policy":
    """The policy at its starting weights."""
    key = repr((model.name, model.bits, model.lora, grpo.context, grpo.seed))
    if _resident and setup.uses_vllm:
        if key not in _resident:
            raise KitError(
                "This process already holds a vLLM engine for another model, LoRA, context or seed. " + stack.RESTART
            )
        return _resident[key].renewed(setup, chat)
    stack.start(setup)

    from kit.engine import memory, ranks
    from kit.engine.policy import Policy

    ranks.join(on_cpu=setup.card is None)
    try:
        with memory.guarded("loading the model"):
            network, tokenizer = (_with_unsloth if setup.uses_unsloth else _plain)(model, grpo, setup, chat)
    except KitError:
        raise
    except Exception as error:
        raise hub.explain(error, "model", model.name) from error
    policy = Policy(network, tokenizer, chat, setup)
    if setup.uses_vllm:
        _resident[key] = policy
    return policy


def loader_arguments(model: Model, grpo: GRPO, setup: Setup) -> dict[str, Any]:
    import torch

    assert model.lora
    arguments = {
        "model_name": _located(model.name),
        "max_seq_length": grpo.context,
        "dtype": getattr(torch, setup.precision),
        "load_in_4bit": model.bits == 4,
        "revision": model.revision,
        "trust_remote_code": model.trust_remote_code,
        "fast_inference": setup.uses_vllm,
        "use_gradient_checkpointing": "unsloth" if setup.recomputes else False,
    }
    if setup.uses_vllm:
        arguments["max_lora_rank"] = next((rank for rank in _VLLM_RANKS if rank >= model.lora.rank), model.lora.rank)
        arguments["gpu_memory_utilization"] = setup.memory_share
        arguments["random_state"] = grpo.seed
    return arguments


def adapter_arguments(lora: Lora, grpo: GRPO, setup: Setup) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": 0.0,  # dropout would make the ratio to the sampling policy noise
        "use_gradient_checkpointing": "unsloth" if setup.recomputes else False,
        "random_state": grpo.seed,
    }
    if lora.targets or setup.uses_vllm:  # on a CPU the default is the same, and also knows GPT-2's names
        arguments["target_modules"] = list(lora.targets or PROJECTIONS)
    return arguments


def _with_unsloth(model: Model, grpo: GRPO, setup: Setup, chat: ChatFormat) -> tuple[Any, Any]:
    from unsloth import FastLanguageModel

    assert model.lora
    network, tokenizer = FastLanguageModel.from_pretrained(**loader_arguments(model, grpo, setup))
    network = FastLanguageModel.get_peft_model(network, **adapter_arguments(model.lora, grpo, setup))
    # Unsloth only prints a line when it goes without any of the following.
    if model.bits == 4 and not any(type(layer).__name__ == "Linear4bit" for layer in network.modules()):
        raise KitError(f"Unsloth did not load {model.name} in 4 bits. Run `kit doctor`, or set model.bits=16.")
    if setup.uses_vllm:
        if not hasattr(network, "vllm_engine"):
            raise KitError(f"Unsloth loaded {model.name} without vLLM. Run: kit doctor")
        context = network.vllm_engine.llm_engine.model_config.max_model_len
        if context < grpo.context:
            raise KitError(
                f"vLLM's context was cut to {context} tokens, and the recipe needs {grpo.context}. Close other "
                "programs on the card, raise model.memory_share, or take a change from `kit plan`."
            )
    return network, getattr(tokenizer, "tokenizer", tokenizer)


def _plain(model: Model, grpo: GRPO, setup: Setup, chat: ChatFormat) -> tuple[Any, Any]:
    import peft
    import torch
    import transformers

    from kit.engine import ranks

    source = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    kind = transformers.AutoModelForSeq2SeqLM if chat.is_encoder_decoder else transformers.AutoModelForCausalLM
    # Updates at GRPO's learning rates vanish in 16-bit weights, so a card computes in bfloat16 by autocast.
    network = kind.from_pretrained(_located(model.name), dtype=torch.float32, **source).to(ranks.device())
    if model.lora:
        torch.manual_seed(grpo.seed)
        config = peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM",
            r=model.lora.rank,
            lora_alpha=model.lora.alpha or model.lora.rank,
            target_modules=list(model.lora.targets or ()) or "all-linear",
        )
        try:
            network = peft.get_peft_model(network, config)
        except ValueError as error:
            raise UsageError(f"model.lora.targets does not fit {model.name}: {error}") from None
    return network, transformers.AutoTokenizer.from_pretrained(_located(model.name), **source)


def _located(name: str) -> str:
    """The adapter records this name, so a folder's must not depend on where the command ran."""
    return str(Path(name).resolve()) if Path(name).exists() else name
