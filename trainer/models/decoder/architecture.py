"""The settings of the one decoder that all families share."""

import dataclasses
from typing import Any, Self

import flax.linen as nn

from trainer.models.layers.basic import LayerNorm, RMSNorm
from trainer.models.layers.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortConv:
    """A convolution between two multiplicative gates."""

    channels: int
    taps: int
    bias: bool
    memory = None

    @property
    def projected(self) -> int:
        return 3 * self.channels

    @property
    def output(self) -> int:
        return self.channels

    @property
    def multiplications(self) -> int:
        return self.channels * self.taps


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A convolution, and then the gated delta rule. Each key head serves several consecutive heads."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    fused: bool = False
    """Whether there are two input projections, whose outputs are ordered by key head, and not four."""

    @property
    def projected(self) -> int:
        return self.channels + self.output + 2 * self.heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.output

    @property
    def output(self) -> int:
        return self.heads * self.value_size

    @property
    def memory(self) -> tuple[int, int, int]:
        return self.heads, self.key_size, self.value_size

    @property
    def multiplications(self) -> int:
        """The memory is read at the key, written, and read at the query."""
        return self.channels * self.taps + 3 * self.key_size * self.output


Mixer = ShortConv | DeltaNet
"""The sizes of what a layer may have in place of attention. `recurrent.py` has what they compute.

Each says how many features its input projections give (`projected`), how many of them it convolves (`channels`) and how
many its output projection takes (`output`), and the shape of the `memory` that it keeps of a sequence, if any.
`multiplications` counts those that a token needs between the projections.
"""


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of layer: its name in parameter paths, and the settings in which it differs from its `Architecture`."""

    name: str
    changes: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, /, **changes: Any) -> Self:
        return cls(name, tuple(sorted(changes.items())))

    def changed(self, name: str | None = None, /, **changes: Any) -> Self:
        return self.of(name or self.name, **dict(self.changes), **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mixture:
    """A layer's experts. If the layer has an `mlp_width` too, every token also passes through an MLP of that size."""

    count: int
    top_k: int
    width: int
    name: str = "mlp"
    """The name of the module that holds the router and the experts."""
    balancing: float | None = None
    """The weight of the load-balancing loss, if the family has one."""
    shares_sum_to_one: bool = True
    """Whether the router's softmax is over the chosen experts. Otherwise it is over all of them."""
    biased: bool = False
    clamped_swiglu: tuple[float, float] | None = None
    """The gain and the limit of gpt-oss's gate, which takes the place of the activation."""
    beside_mlp: bool = False
    """Whether the experts and the MLP have norms of their own, as in Gemma 4. If not, the MLP is a shared expert."""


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
    kinds: tuple[Kind, ...] = ()
    """One for each layer, or none if all layers have the same shape. Each kind has a stack of parameters."""
    max_positions: int | None = None
    """The size of the table of learned positions."""
    activation: str
    epsilon: float
    tied_embeddings: bool
    padding_id: int | None = None
    two_way_images: bool = False
    """Whether the tokens of an image attend to one another in both directions."""
    adds_features: bool = False
    """Whether features of the images are added to a layer's output. Only the first layers can have them."""
    embedding_scale: float = 1.0
    query_scale: float
    query_growth: tuple[float, int] | None = None
    """With (β, n), a query is also scaled by 1 + β log(1 + position // n)."""
    residual_scale: float = 1.0
    """Scales what attention and the MLP add to the hidden states."""
    attention_cap: float | None = None
    """A soft cap for the attention scores, like `logit_cap`."""
    attention_sinks: bool = False
    """Whether each head has a learned score that takes a share of every softmax."""
    layer_norm: bool = False
    norm_offset: float = 0.0
    norm_inputs: bool = True
    """Whether attention and the MLP have a norm before them."""
    norm_outputs: bool = False
    """Whether they have one after them."""
    norm_across_heads: bool = False
    """Whether the queries and the keys each have one norm over all heads. With `norm_heads`, it is over each head."""
    norm_heads: bool = False
    norm_values: bool = False
    """Whether each head of the values has a norm, without a weight."""
    values_from_keys: bool = False
    """Whether the values are the keys before their norm and rotation, and so have no projection."""
    keys_from: str = ""
    """If set, a layer has no keys and values of its own. It uses those of the last layer of this earlier kind."""
    layer_input_width: int = 0
    """The size of the embedding that each layer has of its own, if any."""
    layer_scalar: bool = False
    """Whether each layer multiplies its output by a stored number, which is not trained."""
    mixer: Mixer | None = None
    """What a layer has in place of attention, if anything."""
    gated_attention: bool = False
    """Whether `q_proj` gives a gate after each head's query. The gate's sigmoid scales the head's output."""
    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = True
    fused_gate: bool = False
    """Whether the MLP has one matrix for its gate and its input, in that order."""
    experts: Mixture | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """With this soft cap c, a logit z becomes c * tanh(z / c)."""

    @property
    def depth(self) -> int:
        return len(self.windows)

    @property
    def projected_heads(self) -> dict[str, int]:
        """The projections from a layer's input into attention's heads, and the number of heads of each."""
        heads = {"q_proj": 2 * self.heads if self.gated_attention else self.heads}
        if not self.keys_from:
            heads["k_proj"] = self.key_heads
            if not self.values_from_keys:
                heads["v_proj"] = self.key_heads
        return heads

    @property
    def projected_width(self) -> int:
        """The features that a layer projects its input to, for attention or for its `mixer`."""
        return self.mixer.projected if self.mixer else sum(self.projected_heads.values()) * self.head_size

    @property
    def mixed_width(self) -> int:
        """The features that attention or the `mixer` gives, before they are projected back."""
        return self.mixer.output if self.mixer else self.heads * self.head_size

    @property
    def order(self) -> tuple[str, ...]:
        """The name of each layer's kind. A model's only kind has the empty name."""
        return tuple(kind.name for kind in self.kinds) if len(set(self.kinds)) > 1 else ("",) * self.depth

    @property
    def layer_numbers(self) -> dict[str, tuple[int, ...]]:
        """The layers of each kind."""
        order = self.order
        return {name: tuple(n for n, kind in enumerate(order) if kind == name) for name in dict.fromkeys(order)}

    @property
    def mixture(self) -> Mixture | None:
        """The experts of those layers that have any."""
        return next((arch.experts for arch in self.by_kind().values() if arch.experts), None)

    @property
    def active_mlp_width(self) -> int:
        """The inner sizes of the MLP and of the experts that a token passes through in one layer, summed."""
        return self.mlp_width + (self.experts.top_k * self.experts.width if self.experts else 0)

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def length_switches(self) -> tuple[int, ...]:
        """The lengths beyond which all tokens of a sequence get other rotary frequencies."""
        return tuple(sorted({rope.switch for rope in self.ropes if rope.switch}))

    def by_kind(self) -> dict[str, "Architecture"]:
        """For each kind, the architecture of a decoder that has only those layers. This is what a layer reads."""
        if not self.kinds:
            return {"": self}
        return {
            name: dataclasses.replace(
                self,
                windows=tuple(self.windows[n] for n in numbers),
                ropes=self.ropes and tuple(self.ropes[n] for n in numbers),
                kinds=(),
                **dict(self.kinds[numbers[0]].changes),
            )
            for name, numbers in self.layer_numbers.items()
        }

    def norm(self, name: str) -> nn.Module:
        """Adds a norm of this architecture's type to the calling module."""
        if self.layer_norm:
            return LayerNorm(self.epsilon, name=name)
        return RMSNorm(self.epsilon, self.norm_offset, name=name)
