"""A model's dimensions."""

from dataclasses import dataclass

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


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
    """The share of the projections' weights that a 4-bit repository leaves unquantised."""
    is_prequantised: bool = False
    model_types: tuple[str, ...] = ()
    """transformers' name for the architecture, then for its language model if that has its own."""
    has_vision: bool = False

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
        return sum(a * b * self.copies(name) for name, (a, b) in self.projections.items())

    @property
    def embedding_weights(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def weights(self) -> int:
        return self.linear_weights + self.embedding_weights

    def adapter_weights(self, rank: int, targets: tuple[str, ...] | None = None) -> int:
        chosen = {name: size for name, size in self.projections.items() if name in (targets or ())}
        return sum(rank * (a + b) * self.copies(name) for name, (a, b) in (chosen or self.projections).items())

    @property
    def kv_bytes_per_token(self) -> int:
        """In 16 bits."""
        return 2 * self.layers * self.kv_heads * self.head_dim * 2
