"""The encoder families: what each one's config means, and what its checkpoints call our parameters."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.errors import ModelError
from trainer.models.encoder.stack import EncoderShape, EncoderStack, ModernBertShape, ModernBertStack, prediction_head
from trainer.models.layers import Linear
from trainer.models.layers.rope import Rope
from trainer.models.pretrained import HfConfig

# The ends of the names of transformers' classes for each head.
SEQUENCES, TOKENS, SPANS = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    class_prefix: str
    base_prefix: str
    shape: Callable[[HfConfig], EncoderShape]
    stack: Callable[..., nn.Module] = EncoderStack
    pooler: Callable[[Any, jax.Array], jax.Array]
    """The hidden layer of a head, as a function of the shape and the encoder's output."""
    layers: Callable[[int], Mapping[str, str]]
    """For a depth, the checkpoint's names for our layers, without the base prefix."""
    in_a_layer: Mapping[str, str]
    outside_layers: Mapping[str, str]
    heads: Mapping[str, Mapping[str, str]]
    """For each task, the modules of its head and the checkpoint's names for them. The output layer is the last."""
    unused: tuple[str, ...]
    """The modules that only pretraining uses."""


def refuse(settings: Mapping[str, Any], **implemented: Any) -> None:
    for name, value in implemented.items():
        if settings.get(name) not in (None, value):
            raise ModelError(f"The model's config sets {name}={settings[name]!r}, which is not implemented.")


def _shared(config: HfConfig) -> dict[str, Any]:
    refuse(vars(config), is_causal=False)
    return {
        "vocab_size": config.vocab_size,
        "max_positions": config.max_position_embeddings,
        "padding_id": config.pad_token_id,
        "width": config.hidden_size,
        "depth": config.num_hidden_layers,
        "heads": config.num_attention_heads,
    }


def _bert(config: HfConfig) -> EncoderShape:
    refuse(vars(config), position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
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


def _distilbert(config: HfConfig) -> EncoderShape:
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


def _roberta(config: HfConfig) -> EncoderShape:
    if config.pad_token_id is None:
        raise ModelError("The model's config sets pad_token_id=None, but its positions are counted from that id.")
    shape = _bert(config)
    return dataclasses.replace(shape, positions_follow_padding=True, pooler_input_dropout=shape.pooled_dropout)


def _modernbert(config: HfConfig) -> EncoderShape:
    head_size = config.hidden_size // config.num_attention_heads
    refuse(vars(config), head_dim=head_size)

    def rope(kind: str) -> Rope:
        settings = config.rope_parameters[kind]
        refuse(settings, rope_type="default", partial_rotary_factor=1)
        if not settings["rope_theta"]:
            raise ModelError(f"The model's config gives no rope_theta for {kind}.")
        return Rope.from_settings(settings, head_size)

    return ModernBertShape(
        **_shared(config),
        token_types=0,
        mlp_width=config.intermediate_size,
        activation=config.hidden_activation,
        epsilon=config.norm_eps,
        is_local=tuple(kind == "sliding_attention" for kind in config.layer_types),
        reach=config.local_attention // 2,
        global_rope=rope("full_attention"),
        local_rope=rope("sliding_attention"),
        norm_bias=config.norm_bias,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        head_bias=config.classifier_bias,
        head_activation=config.classifier_activation,
        pools_by_mean=config.classifier_pooling == "mean",
        dropout=config.embedding_dropout,
        attention_dropout=config.attention_dropout,
        attention_output_dropout=config.attention_dropout,
        mlp_dropout=config.mlp_dropout,
        pooled_dropout=config.classifier_dropout,
        token_dropout=config.classifier_dropout,
        span_dropout=config.classifier_dropout,
    )


def _dense(activation: Callable[[jax.Array], jax.Array]) -> Callable[[EncoderShape, jax.Array], jax.Array]:
    return lambda shape, x: activation(Linear(shape.width, name="pooler")(x))


_BERT = EncoderFamily(
    class_prefix="Bert",
    base_prefix="bert.",
    shape=_bert,
    pooler=_dense(jnp.tanh),
    layers=lambda depth: {"layer": "encoder.layer"},
    in_a_layer={
        **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
        "attention_output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "output_norm": "output.LayerNorm",
    },
    outside_layers={
        **{f"{name}_embeddings": f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type")},
        "embeddings_norm": "embeddings.LayerNorm",
    },
    heads={
        SEQUENCES: {"pooler": "bert.pooler.dense", "classifier": "classifier"},
        TOKENS: {"classifier": "classifier"},
        SPANS: {"qa_outputs": "qa_outputs"},
    },
    unused=("cls",),
)
_DISTILBERT = dataclasses.replace(
    _BERT,
    class_prefix="DistilBert",
    base_prefix="distilbert.",
    shape=_distilbert,
    pooler=_dense(jax.nn.relu),
    layers=lambda depth: {"layer": "transformer.layer"},
    in_a_layer={
        **{name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
        "attention_output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "output_norm": "output_layer_norm",
    },
    heads={**_BERT.heads, SEQUENCES: {"pooler": "pre_classifier", "classifier": "classifier"}},
    unused=("vocab_transform", "vocab_layer_norm", "vocab_projector"),
)
_ROBERTA = dataclasses.replace(
    _BERT,
    class_prefix="Roberta",
    base_prefix="roberta.",
    shape=_roberta,
    heads={**_BERT.heads, SEQUENCES: {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}},
    unused=("lm_head", "pooler"),
)
_MODERNBERT = EncoderFamily(
    class_prefix="ModernBert",
    base_prefix="model.",
    shape=_modernbert,
    stack=ModernBertStack,
    pooler=prediction_head,
    layers=lambda depth: {"first_layer": "layers.0", **{f"layer.{n - 1}": f"layers.{n}" for n in range(1, depth)}},
    in_a_layer={
        "attention_norm": "attn_norm",
        "qkv": "attn.Wqkv",
        "attention_output": "attn.Wo",
        "up": "mlp.Wi",
        "down": "mlp.Wo",
    },
    outside_layers={
        "word_embeddings": "embeddings.tok_embeddings",
        "embeddings_norm": "embeddings.norm",
        "final_norm": "final_norm",
    },
    heads={
        task: {"pooler": "head.dense", "pooler_norm": "head.norm", output: "classifier"}
        for task, output in {SEQUENCES: "classifier", TOKENS: "classifier", SPANS: "qa_outputs"}.items()
    },
    unused=("decoder",),
)

ENCODER_FAMILIES = {
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _ROBERTA,
    "xlm-roberta": dataclasses.replace(_ROBERTA, class_prefix="XLMRoberta"),
    "modernbert": _MODERNBERT,
}
