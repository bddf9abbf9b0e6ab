"""A model's dimensions, and what was counted on its own class. Where nothing was, Llama's formulas stand in."""

from dataclasses import dataclass

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Counts:
    """Numbers of weights, from the model as transformers builds it."""

    parameters: int
    vision: int
    """In the vision tower and its projector."""
    offloadable: int
    """In an input embedding that is not tied to the head."""
    linear: int
    """In the language model's matrices, which are all that LoRA could adapt."""
    adapted: int
    """In those that the recipe's LoRA adapts."""
    adapter_per_rank: int
    full_adapter_per_rank: int
    """If every matrix were adapted."""
    trained_whole: int
    """In the embeddings that the recipe names as LoRA targets."""
    quantised_layers: int
    """In the linear layers that a 4-bit load quantises."""
    quantised_experts: int
    """In the stacked experts that it quantises too, on a GPU."""
    largest_matrix: int


@dataclass(frozen=True)
class Cache:
    """The bytes that one sequence keeps while it is sampled, in 16 bits."""

    full: int = 0
    """For each token, in the layers that keep every token."""
    sliding: int = 0
    """For each token, in those that keep the last `window`."""
    window: int = 0
    state: int = 0
    """In linear-attention, convolution and state-space layers, whatever the length."""

    def of_tokens(self, tokens: int) -> int:
        return self.full * tokens + self.sliding * min(tokens, self.window)

    def of_sequence(self, tokens: int) -> int:
        return self.of_tokens(tokens) + self.state


@dataclass(frozen=True)
class Shape:
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    gated: bool = True
    experts: int = 1
    encoder_layers: int = 0
    positions: int | None = None
    kept_16_bit: float = 0.0
    """The share of the projections' weights that a 4-bit repository leaves unquantised, beyond what was counted."""
    is_prequantised: bool = False
    model_types: tuple[str, ...] = ()
    """transformers' name for the architecture, then for its language model if that has its own."""
    has_vision: bool = False
    experts_per_token: int = 1
    is_stored_in_4_bits: bool = False
    """By bitsandbytes, so that it loads in 4 bits whatever `model.bits` says."""
    counts: Counts | None = None
    traced_cache: Cache | None = None
    why_rough: str | None = None
    """Why some of the figures are guesses, as a clause."""

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """One layer's matrices."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = [queries, keys, keys, queries, self.mlp * self.gated, self.mlp, self.mlp]
        return {name: (self.hidden, size) for name, size in zip(ATTENTION + MLP, sizes, strict=True) if size}

    def copies(self, projection: str) -> int:
        layers = self.layers + self.encoder_layers
        if projection in MLP:
            return layers * self.experts
        return layers + (self.layers if self.encoder_layers else 0)  # cross-attention

    @property
    def linear_weights(self) -> int:
        if self.counts:
            return self.counts.linear
        return sum(a * b * self.copies(name) for name, (a, b) in self.projections.items())

    @property
    def embedding_weights(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def weights(self) -> int:
        return self.counts.parameters if self.counts else self.linear_weights + self.embedding_weights

    @property
    def vision_weights(self) -> int:
        return self.counts.vision if self.counts else 0

    @property
    def offloadable_weights(self) -> int:
        return self.counts.offloadable if self.counts else 0

    @property
    def largest_matrix(self) -> int:
        """A 4-bit matrix is unpacked whole to be used."""
        return self.counts.largest_matrix if self.counts else self.hidden * self.mlp

    @property
    def active_mlp(self) -> int:
        """The width that one token passes through."""
        return self.mlp * self.experts_per_token

    @property
    def lora_coverage(self) -> float | None:
        """The share of the language model's linear weights that LoRA adapts; None if they were not counted."""
        return self.counts.adapted / self.counts.linear if self.counts and self.counts.linear else None

    def full_adapter_weights(self, rank: int) -> int:
        return rank * self.counts.full_adapter_per_rank if self.counts else self.adapter_weights(rank)

    def quantised_weights(self, *, on_gpu: bool) -> float:
        """The weights that a 4-bit load quantises."""
        if not self.counts:
            return self.linear_weights * (1 - self.kept_16_bit)
        return self.counts.quantised_layers * (1 - self.kept_16_bit) + (self.counts.quantised_experts if on_gpu else 0)

    def adapter_weights(self, rank: int, targets: tuple[str, ...] | None = None) -> int:
        """Counts are made for one recipe's targets, so only the formula reads `targets`."""
        if self.counts:
            return rank * self.counts.adapter_per_rank + self.counts.trained_whole
        chosen = {name: size for name, size in self.projections.items() if name in (targets or ())}
        return sum(rank * (a + b) * self.copies(name) for name, (a, b) in (chosen or self.projections).items())

    @property
    def cache(self) -> Cache:
        return self.traced_cache or Cache(full=2 * self.layers * self.kv_heads * self.head_dim * 2)

    @property
    def kv_bytes_per_token(self) -> int:
        """The KV cache's bytes for a token, in 16 bits, until a sliding window is full."""
        return self.cache.full + self.cache.sliding
