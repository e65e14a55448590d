"""The encoder families: what each one's config means, and what its checkpoints call our parameters."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trainer.errors import ModelError
from trainer.models.encoder.stack import EncoderShape

__all__ = ["ENCODER_FAMILIES", "EncoderFamily"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    class_prefix: str
    shape: Callable[[Any], EncoderShape]
    pooler_activation: Callable[[jax.Array], jax.Array]
    pooler: str
    """The tensors of the layer between the first token and a sequence's head."""
    layers: str
    in_a_layer: Mapping[str, str]
    pretraining_heads: tuple[str, ...]


def _shared(config: Any) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "max_positions": config.max_position_embeddings,
        "padding_id": config.pad_token_id,
        "width": config.hidden_size,
        "depth": config.num_hidden_layers,
        "heads": config.num_attention_heads,
    }


def _bert(config: Any) -> EncoderShape:
    for name, plain in {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }.items():
        if getattr(config, name, plain) != plain:
            raise ModelError(f"The model's config sets {name}={getattr(config, name)!r}, which is not implemented.")
    head_dropout = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
    return EncoderShape(
        **_shared(config),
        token_types=config.type_vocab_size,
        mlp_width=config.intermediate_size,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
        dropout=config.hidden_dropout_prob,
        attention_dropout=config.attention_probs_dropout_prob,
        attention_output_dropout=config.hidden_dropout_prob,
        pooled_dropout=head_dropout,
        token_dropout=head_dropout,
        span_dropout=0.0,
    )


def _distilbert(config: Any) -> EncoderShape:
    # `sinusoidal_pos_embds` says only how the table of positions was first filled. The checkpoint holds it either way.
    return EncoderShape(
        **_shared(config),
        token_types=0,
        mlp_width=config.hidden_dim,
        activation=config.activation,
        epsilon=1e-12,
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        attention_output_dropout=0.0,
        pooled_dropout=config.seq_classif_dropout,
        token_dropout=config.dropout,
        span_dropout=config.qa_dropout,
    )


ENCODER_FAMILIES = {
    "bert": EncoderFamily(
        class_prefix="Bert",
        shape=_bert,
        pooler_activation=jnp.tanh,
        pooler="bert.pooler.dense",
        layers="encoder.layer",
        in_a_layer={
            **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
            "attention_output": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "up": "intermediate.dense",
            "down": "output.dense",
            "output_norm": "output.LayerNorm",
        },
        pretraining_heads=("cls",),
    ),
    "distilbert": EncoderFamily(
        class_prefix="DistilBert",
        shape=_distilbert,
        pooler_activation=jax.nn.relu,
        pooler="pre_classifier",
        layers="transformer.layer",
        in_a_layer={
            **{name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
            "attention_output": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "up": "ffn.lin1",
            "down": "ffn.lin2",
            "output_norm": "output_layer_norm",
        },
        pretraining_heads=("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    ),
}
