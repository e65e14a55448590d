"""The settings of the one decoder that all families share."""

import dataclasses

from trainer.models.layers.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything that decides what a decoder computes. The defaults are Llama's."""

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[int, ...]
    """For each layer, the number of positions that a token sees, its own included."""
    ropes: tuple[Rope, ...] = ()
    """One for each layer, or none if positions are learned."""
    max_positions: int | None = None
    """The size of the table of learned positions."""
    activation: str
    epsilon: float
    tied_embeddings: bool
    padding_id: int | None = None
    embedding_scale: float = 1.0
    query_scale: float
    layer_norm: bool = False
    norm_offset: float = 0.0
    norm_outputs: bool = False
    """Whether attention and the MLP have a norm after them as well as before."""
    norm_heads: bool = False
    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = True
    experts: int = 0
    top_k: int = 0

    @property
    def depth(self) -> int:
        return len(self.windows)
