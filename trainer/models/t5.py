"""The T5 family of encoder-decoders: the original, version 1.1 and Flan-T5.

To sample, the encoder runs once for each prompt, and the sampler's cache of prompts holds the keys and values that each
layer of the decoder makes of its output.

Shapes: R rows, W width, H heads, D hidden size, L layers, S places in a cache.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from trainer.core.marks import MayChange
from trainer.core.trees import Tree
from trainer.errors import ConfigError, ModelError
from trainer.hf import base_model
from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.cache import Cache, CacheView, attend_to_cache, attend_to_prompt, precision_of
from trainer.models.decoder.model import DecoderOutput
from trainer.models.generating import TextGenerator
from trainer.models.kernels import Heads
from trainer.models.layers import Linear, RMSNorm, activation, dense_attention, stacked
from trainer.models.layers.basic import Embed, Hidden, ShardingRule, linear_rules
from trainer.models.layers.vocabulary import LazyLogits, score_labels
from trainer.models.layers.weights import Weight
from trainer.sampling.prompt import TokenPrompt
from trainer.system import console
from trainer.tokens.batch import TokenBatch, same_example
from trainer.tokens.mask import NO_WINDOW
from trainer.tokens.spec import is_seq2seq

_DECODER = "decoder"  # The one kind of layer that has a cache.
_WHAT_IT_TRAINS_WITH = "It trains with the configs seq2seq and dpo_seq2seq. The other methods need a Decoder."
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
    width: int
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
    """The projections of attention. T5 doesn't scale its scores."""

    shape: T5Shape

    def setup(self) -> None:
        self.q, self.k, self.v = (Linear(self.shape.heads * self.shape.head_size, use_bias=False) for _ in range(3))
        self.o = Linear(self.shape.width, use_bias=False)

    def queries(self, x: Hidden) -> Heads:
        return self.q(x).reshape(*x.shape[:2], self.shape.heads, -1)

    def keys_and_values(self, x: Hidden) -> tuple[Heads, Heads]:
        shape = (*x.shape[:2], self.shape.heads, -1)
        return self.k(x).reshape(shape), self.v(x).reshape(shape)

    def to_cache(self, x: Hidden) -> Cache:
        keys, values = self.keys_and_values(x)
        return Cache(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def output(self, attended: Heads) -> Hidden:
        return self.o(jax.lax.collapse(attended, 2))

    def attend(self, x: Hidden, source: Hidden, allowed: jax.Array, bias: jax.Array | None = None) -> Hidden:
        attended = dense_attention(self.queries(x), *self.keys_and_values(source), allowed, bias=bias)
        # A token that may see nothing would otherwise get the mean of all the row's examples.
        return self.output(jnp.where(allowed.any(-1)[..., None, None], attended, 0))


class SelfAttention(Attention):
    def __call__(self, x: Hidden, seen: jax.Array | CacheView[Cache], bias: jax.Array) -> tuple[Hidden, Cache | None]:
        """`seen` is a mask over the row, or a cache. A cache is to get the keys and values that are returned."""
        if not isinstance(seen, CacheView):
            return self.attend(x, x, seen, bias), None
        new = self.to_cache(x)
        return self.output(attend_to_cache(seen, NO_WINDOW, self.queries(x), new, bias=bias)), new


class CrossAttention(Attention):
    def __call__(self, x: Hidden, encoded: Visible | CacheView[Cache]) -> Hidden:
        if isinstance(encoded, CacheView):
            return self.output(attend_to_prompt(encoded, self.queries(x)))
        return self.attend(x, encoded.states, encoded.allowed)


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
        self,
        x: Hidden,
        seen: jax.Array | CacheView[Cache],
        bias: jax.Array,
        encoded: Visible | CacheView[Cache] | None,
    ) -> tuple[Hidden, Cache | None]:
        def norm(x: Hidden, name: str) -> Hidden:
            return RMSNorm(self.shape.epsilon, name=name)(x).astype(self.dtype)

        attended, new = SelfAttention(self.shape, name="self_attention")(norm(x, "self_norm"), seen, bias)
        x += attended
        if encoded is not None:
            x += CrossAttention(self.shape, name="cross_attention")(norm(x, "cross_norm"), encoded)
        return x + Mlp(self.shape, name="mlp")(norm(x, "mlp_norm")), new


class T5Stack(nn.Module):
    """Turns embeddings into hidden states. Given `encoded` it is a decoder."""

    shape: T5Shape
    remat: bool = False

    def setup(self) -> None:
        self.position_bias = Embed(self.shape.buckets, self.shape.heads)
        self.final_layer_norm = RMSNorm(self.shape.epsilon)

    @nn.compact
    def __call__(self, x: Hidden, allowed: jax.Array, encoded: Visible | None = None) -> Hidden:
        """`allowed` [R, W, W] may join only tokens of one sequence, and a sequence must be contiguous."""
        # The policy keeps the layers' projections but no attention weights, which are quadratic in the width.
        policy = None if self.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        blocks = stacked(Block, self.shape.depth, remat=True, policy=policy)
        bias = self._row_bias(x.shape[1], two_sided=encoded is None)
        # The residual stream outgrows float16 in trained models, so it stays in float32.
        hidden, _ = blocks(self.shape, x.dtype, name="block")(x.astype(jnp.float32), allowed, bias, encoded)
        return self.final_layer_norm(hidden).astype(x.dtype)

    def prompt_cache(self, encoded: Hidden) -> Cache:
        """The keys and values [L, R, H, W, head size] that the decoder's layers make of the encoder's output."""

        def of_layer(params: Tree) -> Tree:
            return Attention(self.shape, parent=None).apply({"params": params}, encoded, method="to_cache")

        return jax.lax.map(of_layer, self.variables["params"]["block"]["cross_attention"])

    def step(self, x: Hidden, cached: CacheView[Cache]) -> tuple[Hidden, Cache]:
        """Runs the decoder on one more token of each row, and returns the cache with that token too."""
        own = dataclasses.replace(cached, cache=cached.cache._replace(prompts=None), positions=cached.places)
        bias = self._cache_bias(cached.places, cached.cache.keys.shape[3])
        block = Block(self.shape, x.dtype, parent=None)

        def run(hidden: Hidden, layer: tuple[jax.Array, Tree]) -> tuple[Hidden, Tree]:
            number, params = layer
            return block.apply({"params": params}, hidden, own.of_layer(number), bias, cached.of_layer(number))

        layers = jnp.arange(self.shape.depth), self.variables["params"]["block"]
        hidden, new = jax.lax.scan(run, x.astype(jnp.float32), layers)
        return self.final_layer_norm(hidden).astype(x.dtype), cached.written(new)

    def _row_bias(self, width: int, *, two_sided: bool) -> jax.Array:
        """Returns one bias [H, W, W] for all rows. That is enough because each sequence is contiguous in its row."""
        by_offset = self._bias_at(np.arange(1 - width, width + 1), two_sided=two_sided)
        # Cutting copies of this line into rows that are one shorter shifts each row by one more.
        skewed = jnp.tile(by_offset, width)[:, :-width].reshape(self.shape.heads, width, -1)
        return skewed[..., width - 1 :]

    def _cache_bias(self, places: jax.Array, count: int) -> jax.Array:
        """Returns the bias [R, H, S] from tokens at `places` [R, 1] to the earlier places of their rows."""
        by_distance = self._bias_at(-np.arange(count), two_sided=False)
        # A token's score for itself gets no bias there. Lowering all of its scores alike doesn't change their softmax.
        by_distance -= by_distance[:, :1]
        return by_distance[:, jnp.maximum(places - np.arange(count), 0)].swapaxes(0, 1)

    def _bias_at(self, offsets: np.ndarray, *, two_sided: bool) -> jax.Array:
        """Returns each head's bias for these offsets from query to key."""
        shape, table = self.shape, self.position_bias.weight.astype(jnp.float32)
        buckets = bucket_of(offsets, shape.buckets, shape.max_distance, two_sided=two_sided)
        # No gathers here: their gradient is a scatter-add, which is not repeatable on accelerators.
        return jnp.where(buckets == np.arange(shape.buckets)[:, None, None], table[..., None], 0).sum(0)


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


class T5(TextGenerator, kw_only=True):
    """An encoder-decoder that scores and samples completions. It encodes each prompt once for all its completions.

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
        """Scores the labels of a batch from `Seq2Seq` or `Seq2SeqPreference`. Only adapters have dropout."""
        if "encoder_input_ids" not in batch:
            raise ConfigError(f"T5 needs a batch with `encoder_input_ids`. {_WHAT_IT_TRAINS_WITH}")
        prompts, segments = batch["encoder_segment_ids"], batch["segment_ids"]
        encoded = self.encoder(self.shared(batch["encoder_input_ids"]), same_example(prompts, prompts))

        labels, branches = batch["labels"], batch["branch_ids"]
        continues = (segments != 0) & (segments == _previous(segments)) & (branches == _previous(branches))
        inputs = jnp.where(continues, _previous(labels), self._start_id())
        earlier = jnp.tril(same_example(segments, segments) & (branches[:, :, None] == branches[:, None]))
        hidden = self.decoder(self.shared(inputs), earlier, Visible(encoded, same_example(segments, prompts)))
        logits = self._logits(hidden)
        return DecoderOutput(score_labels(logits.hidden, logits.table, labels, lookback=0, padding=logits.padding))

    def cached_logits(
        self, batch: TokenBatch, cache: Mapping[str, Cache], slot: jax.Array | None
    ) -> tuple[jax.Array | None, dict[str, Cache]]:
        """One step of sampling: encodes prompts, or runs the decoder on one token of each row.

        Args:
            batch: Packed prompts, or the latest token of each of the R rows. Padding leaves the cache as it is.
            cache: The keys and values so far, from `empty_cache`. It sets the precision.
            slot: Where in the cache each row's token goes. With None, the batch holds prompts, and the one with segment
                id `i` goes to row `i - 1`.

        Returns:
            Float32 logits `[R, vocabulary]`, or None for prompts, and the cache with the new tokens.
        """
        x = self.shared(batch["input_ids"]).astype(precision_of(cache))
        cached = CacheView.of(cache[_DECODER], batch, slot)
        if slot is None:
            encoded = self.encoder(x, same_example(batch["segment_ids"], batch["segment_ids"]))
            return None, {_DECODER: cached.written(self.decoder.prompt_cache(encoded))}
        if x.shape[1] > 1:
            raise ConfigError("T5 answers a prompt once. It can't read a reply and go on, as an agent must.")
        hidden, written = self.decoder.step(x, cached)
        return self._logits(hidden[:, 0]).compute(), {_DECODER: written}

    def empty_cache(self, rows: int, places: int, dtype: str) -> dict[str, Cache]:
        """Returns the cache that `cached_logits` takes, for `rows` prompts or answers of up to `places` tokens."""
        config = self.config
        shape = (config.num_decoder_layers, rows, config.num_heads, places, config.d_kv)
        return {_DECODER: Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))}

    def with_answer_start(self, prompt: TokenPrompt) -> TokenPrompt:
        return TokenPrompt([*prompt, self._start_id()])

    def for_pipeline(self, pipeline: object) -> Self:
        if is_seq2seq(pipeline) is False:
            name = type(pipeline).__name__
            raise ConfigError(
                f"T5 is an encoder-decoder, and {name} makes batches for a decoder. {_WHAT_IT_TRAINS_WITH}"
            )
        return super().for_pipeline(pipeline)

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

    def _logits(self, hidden: jax.Array) -> LazyLogits:
        if self.config.scale_decoder_outputs:
            hidden *= self.config.d_model**-0.5
        return LazyLogits(hidden, (self.lm_head or self.shared).weight, padding=self.padding_rows)

    def _shape(self, depth: int) -> T5Shape:
        config = self.config
        return T5Shape(
            depth=depth,
            width=config.d_model,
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
