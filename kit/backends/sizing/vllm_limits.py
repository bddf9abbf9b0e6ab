"""How much vLLM takes on at once. Left to Unsloth, a T4 with Phi-4 decodes 8 sequences."""

from kit.core.shape import Shape
from kit.recipe import GRPO, Lora
from kit.recipe.model import EMBEDDINGS

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes that its slots for adapters come in."""
_UNSET = 256  # Unsloth takes this many sequences to mean that no limit was given
USUAL_SEQUENCES = _UNSET - 1
_MOST_SEQUENCES = 512
_LEAST_TOKENS, _MOST_TOKENS = 2048, 8192


def unfit_adapter(lora: Lora, shape: Shape, in_4_bits: bool) -> str | None:
    """Why vLLM cannot sample with this adapter, as a clause that has no subject; None if it can."""
    if lora.rank > LORA_RANKS[-1]:
        return f"takes LoRA ranks up to {LORA_RANKS[-1]}"
    if set(lora.targets or ()) & set(EMBEDDINGS):
        return "cannot follow an embedding that is trained"
    if shape.experts > 1 and in_4_bits:
        return "does not serve LoRA on a mixture of experts in 4 bits"
    return None


def most_sequences(grpo: GRPO) -> int:
    """The sequences that memory is set aside for, before the KV cache is known."""
    steps = 1 if grpo.steps_per_sample == "auto" else grpo.steps_per_sample
    wanted = _in_a_call(grpo, steps)
    return USUAL_SEQUENCES if wanted <= USUAL_SEQUENCES else min(wanted + 1, _MOST_SEQUENCES)


def profiling_bytes(grpo: GRPO, shape: Shape) -> int:
    """vLLM's trial run: the logits of a full batch, and their sorting."""
    return (most_sequences(grpo) + 1) * shape.vocabulary * 24


def sequences(grpo: GRPO, steps_per_sample: int, kv_tokens: int) -> int:
    """A whole round, and as many short sequences as the cache holds. vLLM holds back those that it has no room for."""
    wanted = max(_in_a_call(grpo, steps_per_sample), 4 * kv_tokens // grpo.context)
    return min(wanted + 1 if wanted == _UNSET else wanted, most_sequences(grpo))


def batched_tokens(grpo: GRPO, shape: Shape, kv_tokens: int) -> int | None:
    """Prompt tokens in one iteration, whose activations stay within the trial run's memory. None: Unsloth's choice,
    since an image has to fit whole."""
    if shape.has_vision:
        return None
    affordable = profiling_bytes(grpo, shape) // (2 * 3 * (shape.hidden + shape.active_mlp))
    return min(max(min(kv_tokens // 4, affordable) // 256 * 256, _LEAST_TOKENS), _MOST_TOKENS)


def _in_a_call(grpo: GRPO, steps_per_sample: int) -> int:
    """Screening can double a round."""
    return steps_per_sample * grpo.completions_per_step * (2 if grpo.select == "learnable" else 1)
