"""The T5 family of encoder-decoders: the original, version 1.1 and Flan-T5."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.core.marks import MayChange
from trainer.errors import ConfigError, ModelError
from trainer.hf import base_model
from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.model import DecoderOutput
from trainer.models.layers.basic import Embed, ShardingRule, linear_rules
from trainer.models.layers.vocabulary import score_labels
from trainer.models.layers.weights import Weight
from trainer.models.pretrained import Pretrained
from trainer.models.t5.stack import T5Shape, T5Stack, Visible
from trainer.system import console
from trainer.tokens.batch import TokenBatch, same_example

__all__ = ["T5"]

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
