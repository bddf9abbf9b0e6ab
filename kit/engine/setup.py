"""What the hardware decides about a run. It imports no torch, so `kit plan` can make one."""

from dataclasses import dataclass

from kit.support.card import Card


@dataclass(frozen=True)
class Setup:
    card: Card | None
    uses_unsloth: bool
    """False for what its fast path cannot train: full tuning, and encoder-decoder models."""
    micro_batch: int
    steps_per_sample: int = 1
    memory_share: float | None = None
    recomputes: bool = True
    """Gradient checkpointing."""

    @property
    def uses_vllm(self) -> bool:
        return self.uses_unsloth and self.card is not None

    @property
    def precision(self) -> str:
        if self.card is None:
            return "float32"
        if self.card.has_bfloat16:
            return "bfloat16"
        return "float16" if self.uses_unsloth else "float32"  # T5 overflows in float16
