"""What a run is expected to take of its device, and the settings that follow from that."""

from dataclasses import dataclass
from typing import Literal

GIB = 2**30
Precision = Literal["float32", "bfloat16", "float16"]
Verdict = Literal["fits", "tight", "does not fit"]

_TIGHT = 0.93
ROOMY = 0.85  # the formulas are estimates, so the settings leave more room than the verdict asks for


@dataclass(frozen=True)
class Setup:
    """The settings that the hardware decides."""

    precision: Precision
    optimizer: str
    micro_batch: int
    """In completions of the longest length. A learner that counts tokens takes more of shorter ones."""
    steps_per_sample: int
    max_sequences: int
    """How many sequences the sampler decodes at once."""
    gradient_checkpointing: bool = True
    memory_share: float | None = None
    """For a sampler that takes its memory beforehand, as vLLM does."""
    offload_embedding: bool = False
    """Whether the input embedding stays in RAM."""
    max_batched_tokens: int | None = None
    """For vLLM: the most prompt tokens in one iteration. None: Unsloth's choice."""
    context: int = 1
    """The tokens of the longest prompt and completion."""


@dataclass(frozen=True)
class Budget:
    """Sizes are in bytes, at the longest prompt and completion."""

    setup: Setup
    capacity: float
    weights: float
    adapter: float
    """The copy that sampling uses."""
    training_state: float
    """float32 trainable weights and their gradients."""
    optimiser: float
    kv_cache: float
    kv_tokens: int
    activations: float
    logits: float
    other: float
    """The runtime itself, and any judge or teacher that stays on the device."""
    sampling_peak: float
    group_tokens: int
    holds_context: bool
    keeps_cache: bool = False
    """Whether the KV cache stays during the update, as vLLM's does without standby."""
    is_over_cap: bool = False
    """Whether vLLM's share is above Unsloth's own cap, which leaves room for the engine to wake."""
    teacher_visit: float = 0
    """What a teacher takes only while it works, when nothing else does."""

    @property
    def update_peak(self) -> float:
        resident = self.weights + self.adapter + self.training_state + self.optimiser + self.other
        return (
            resident
            + max(self.activations + self.logits, self.teacher_visit)
            + (self.kv_cache if self.keeps_cache else 0)
        )

    @property
    def peak(self) -> float:
        return max(self.sampling_peak, self.update_peak)

    @property
    def verdict(self) -> Verdict:
        if not self.holds_context or self.peak > self.capacity:
            return "does not fit"
        is_cramped = self.update_peak > _TIGHT * self.capacity or self.kv_tokens < self.group_tokens
        return "tight" if is_cramped or self.is_over_cap else "fits"
