"""The T5 family of encoder-decoders: the original, version 1.1 and Flan-T5.

Shapes: R rows, W width, H heads, D hidden size.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from trainer.core.marks import MayChange
from trainer.errors import ConfigError, ModelError
from trainer.hf import base_model
from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.model import DecoderOutput
from trainer.models.layers import Linear, RMSNorm, activation, dense_attention, stacked
from trainer.models.layers.basic import Embed, ShardingRule, linear_rules
from trainer.models.layers.vocabulary import score_labels
from trainer.models.layers.weights import Weight
from trainer.models.pretrained import Pretrained
from trainer.system import console
from trainer.tokens.batch import TokenBatch, same_example

_RENAMES = {
    r"\.position_bias\.": ".block.0.layer.0.SelfAttention.relative_attention_bias.",
    r"\.self_attention\.": ".layer.0.SelfAttention.",
    r"\.self_norm\.": ".layer.0.layer_norm.",
    r"\.cross_attention\.": ".layer.1.EncDecAttention.",
    r"\.cross_norm\.": ".layer.1.layer_norm.",
    r"^(encoder\.block\.\d+)\.mlp": r"\1.layer.1.mlp",
    r"^(decoder\.block\.\d+)\.mlp": r"\1.layer.2.mlp",
    r"\.mlp\.": ".DenseReluDense.",
    r"\.mlp_norm\.": ".layer_norm.",
}
_SHARDING_RULES = (
    *linear_rules(split_outputs=("q", "k", "v", "wi", "wi_0", "wi_1"), split_inputs=("o", "wo")),
    *((f"{name}.embedding", PartitionSpec("tp", "fsdp")) for name in ("shared", "lm_head")),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Shape:
    """The sizes and settings that decide what one stack of a T5 computes."""

    depth: int
    heads: int
    head_size: int
    mlp_width: int
    gated: bool
    activation: str
    epsilon: float
    buckets: int
    max_distance: int


class Visible(NamedTuple):
    """The encoder's output [R, W, D], and a mask [R, W, W] of the places in it that each decoder token may see."""

    states: jax.Array
    allowed: jax.Array


class Attention(nn.Module):
    shape: T5Shape

    @nn.compact
    def __call__(self, x: jax.Array, source: jax.Array, allowed: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        heads, size = self.shape.heads, self.shape.head_size
        query, key, value = (
            Linear(heads * size, use_bias=False, name=name)(y).reshape(*y.shape[:2], heads, size)
            for name, y in (("q", x), ("k", source), ("v", source))
        )
        output = dense_attention(query, key, value, allowed, bias=bias).reshape(*x.shape[:2], -1)  # T5 has no scale.
        # A token that may see nothing would otherwise get the mean of all the row's examples.
        return Linear(x.shape[-1], use_bias=False, name="o")(jnp.where(allowed.any(-1, keepdims=True), output, 0))


class Mlp(nn.Module):
    shape: T5Shape

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def expand(name: str) -> jax.Array:
            inner = Linear(self.shape.mlp_width, use_bias=False, name=name)(x)
            return inner.astype(jnp.float32) if x.dtype == jnp.float16 else inner  # What follows overflows float16.

        activate = activation(self.shape.activation)
        inner = activate(expand("wi_0")) * expand("wi_1") if self.shape.gated else activate(expand("wi"))
        return Linear(x.shape[-1], use_bias=False, name="wo")(inner)


class Block(nn.Module):
    shape: T5Shape
    dtype: jnp.dtype

    @nn.compact
    def __call__(
        self, x: jax.Array, allowed: jax.Array, bias: jax.Array, encoded: Visible | None
    ) -> tuple[jax.Array, None]:
        def norm(x: jax.Array, name: str) -> jax.Array:
            return RMSNorm(self.shape.epsilon, name=name)(x).astype(self.dtype)

        y = norm(x, "self_norm")
        x += Attention(self.shape, name="self_attention")(y, y, allowed, bias)
        if encoded is not None:
            x += Attention(self.shape, name="cross_attention")(norm(x, "cross_norm"), *encoded)
        return x + Mlp(self.shape, name="mlp")(norm(x, "mlp_norm")), None


class T5Stack(nn.Module):
    """Turns embeddings into hidden states. Given `encoded` it is a decoder."""

    shape: T5Shape
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, allowed: jax.Array, encoded: Visible | None = None) -> jax.Array:
        """`allowed` [R, W, W] may join only tokens of one sequence, and a sequence must be contiguous."""
        # The policy keeps the layers' projections but no attention weights, which are quadratic in the width.
        policy = None if self.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        blocks = stacked(Block, self.shape.depth, remat=True, policy=policy)
        bias = self._position_bias(x.shape[1], two_sided=encoded is None)
        # The residual stream outgrows float16 in trained models, so it stays in float32.
        hidden, _ = blocks(self.shape, x.dtype, name="block")(x.astype(jnp.float32), allowed, bias, encoded)
        return RMSNorm(self.shape.epsilon, name="final_layer_norm")(hidden).astype(x.dtype)

    def _position_bias(self, width: int, *, two_sided: bool) -> jax.Array:
        """Returns one bias [H, W, W] for all rows. That is enough because each sequence is contiguous in its row."""
        shape = self.shape
        table = Embed(shape.buckets, shape.heads, name="position_bias").weight.astype(jnp.float32)
        buckets = bucket_of(np.arange(1 - width, width + 1), shape.buckets, shape.max_distance, two_sided=two_sided)
        # No gathers here: their gradient is a scatter-add, which is not repeatable on accelerators.
        by_offset = jnp.where(buckets == np.arange(shape.buckets)[:, None, None], table[..., None], 0).sum(0)
        # Cutting copies of this line into rows that are one shorter shifts each row by one more.
        skewed = jnp.tile(by_offset, width)[:, :-width].reshape(shape.heads, width, -1)
        return skewed[..., width - 1 :]


def bucket_of(offsets: np.ndarray, buckets: int, max_distance: int, *, two_sided: bool) -> np.ndarray:
    """Maps offsets from query to key to buckets: one for each short distance, then logarithmically wider ones."""
    per_side = buckets // 2 if two_sided else buckets
    exact = per_side // 2
    distances = np.abs(offsets) if two_sided else np.maximum(-offsets, 0)
    # In float32, as the checkpoints were trained: rounding decides the distances on a border.
    growth = np.log(np.maximum(distances / exact, 1)).astype(np.float32) / np.float32(math.log(max_distance / exact))
    far = np.minimum(exact + (growth * np.float32(per_side - exact)).astype(int), per_side - 1)
    on_a_side = np.where(distances < exact, distances, far)
    return np.where(offsets > 0, on_a_side + per_side, on_a_side) if two_sided else on_a_side


class T5(Pretrained, kw_only=True):
    """An encoder-decoder that scores completions of a prompt. It encodes each prompt once for all its completions.

    Attributes:
        remat: Whether to recompute each layer in the backward pass, to save memory.

    Example:
        >>> model = trainer.models.T5(pretrained="google/flan-t5-small", lora_rank=8)
    """

    remat: MayChange[bool] = False

    def setup(self) -> None:
        """Creates the submodules."""
        config = self.config
        self.shared = Embed(config.vocab_size, config.d_model)
        self.encoder = T5Stack(self._shape(config.num_layers), self.remat)
        self.decoder = T5Stack(self._shape(config.num_decoder_layers), self.remat)
        self.lm_head = Embed(config.vocab_size, config.d_model) if self._has_own_head() else None

    def __call__(self, batch: TokenBatch, train: bool = False) -> DecoderOutput:
        """Scores the labels of a batch from `trainer.data.Seq2SeqPreference`. Dropout is always off."""
        if "encoder_input_ids" not in batch:
            raise ConfigError("T5 needs a batch with `encoder_input_ids`. Is `train_ds` a Seq2SeqPreference?")
        config, prompts, segments = self.config, batch["encoder_segment_ids"], batch["segment_ids"]
        encoded = self.encoder(self.shared(batch["encoder_input_ids"]), same_example(prompts, prompts))

        labels, branches = batch["labels"], batch["branch_ids"]
        continues = (segments != 0) & (segments == _previous(segments)) & (branches == _previous(branches))
        inputs = jnp.where(continues, _previous(labels), self._start_id())
        earlier = jnp.tril(same_example(segments, segments) & (branches[:, :, None] == branches[:, None]))
        hidden = self.decoder(self.shared(inputs), earlier, Visible(encoded, same_example(segments, prompts)))
        if config.scale_decoder_outputs:
            hidden *= config.d_model**-0.5
        table = (self.lm_head or self.shared).weight
        return DecoderOutput(score_labels(hidden, table, labels, lookback=0, padding=self.padding_rows))

    def model_types(self) -> Sequence[str]:
        return ("t5",)

    def weight_names(self) -> WeightNames:
        copies = ["encoder.embed_tokens", "decoder.embed_tokens", *([] if self._has_own_head() else ["lm_head"])]
        return WeightNames(
            stacked=("block",),
            renames=_RENAMES,
            unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",),
            tied={f"{name}.weight": "shared.weight" for name in copies},
            token_tables=("shared.embedding", "lm_head.embedding"),
            peft_task="SEQ_2_SEQ_LM",
        )

    def export_config(self) -> dict[str, Any]:
        return self.source_config() | {"architectures": ["T5ForConditionalGeneration"]}

    def sharding_rules(self) -> Sequence[ShardingRule]:
        return _SHARDING_RULES

    def _adapter_in(self, params: Mapping[str, jax.Array]) -> dict[str, Weight]:
        adapter = super()._adapter_in(params)
        if adapter and self.added_tokens().ids and self._has_own_head():
            # transformers 5 calls every T5 tied, so peft would give the head the input's vectors for the new tokens.
            console.say("peft can't load new tokens for a T5 with its own head, so only the merged model is exported.")
            return {}
        return adapter

    def _shape(self, depth: int) -> T5Shape:
        config = self.config
        return T5Shape(
            depth=depth,
            heads=config.num_heads,
            head_size=config.d_kv,
            mlp_width=config.d_ff,
            gated=config.is_gated_act,
            activation=config.dense_act_fn,
            epsilon=config.layer_norm_epsilon,
            buckets=config.relative_attention_num_buckets,
            max_distance=config.relative_attention_max_distance,
        )

    def _start_id(self) -> int:
        if (start := getattr(self.config, "decoder_start_token_id", None)) is None:
            raise ModelError(f"The config of {self.pretrained} has no decoder_start_token_id. For T5 it is usually 0.")
        return start

    def _has_own_head(self) -> bool:
        if self.source_config().get("tie_word_embeddings") is False:
            return True
        # transformers 5 saves every T5 as tied, so for version 1.1 only the weights can tell.
        if self.config.scale_decoder_outputs:
            return False
        return "lm_head.weight" in base_model.tensor_names(str(self.pretrained))


def _previous(column: jax.Array) -> jax.Array:
    return jnp.pad(column[:, :-1], [(0, 0), (1, 0)])
