"""An encoder with a head for sequences, for tokens or for spans. Shapes: R rows, W width, E example slots."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.checkpoints.init_transform import InitTransform
from trainer.core.marks import MayChange
from trainer.errors import ConfigError
from trainer.hf import hub
from trainer.hf.weight_names import WeightNames
from trainer.models.encoder.families import ENCODER_FAMILIES, SEQUENCES, SPANS, TOKENS, EncoderFamily
from trainer.models.encoder.stack import EncoderShape
from trainer.models.layers.basic import Hidden, Linear, ShardingRule, linear_rules
from trainer.models.pretrained import Pretrained
from trainer.system import console, files
from trainer.tokens.batch import TokenBatch, slot_mask
from trainer.tokens.spec import TokenSpec

_PADDING_LOGIT = -1e4
_SHARDING_RULES = linear_rules(
    split_outputs=("query", "key", "value", "qkv", "up"), split_inputs=("attention_output", "down")
)


class PretrainedEncoder(Pretrained, kw_only=True):
    """A BERT, DistilBERT, RoBERTa, XLM-R or ModernBERT encoder, without a head.

    Attributes:
        dropout: One rate for every dropout layer. By default each has the checkpoint's rate.
        remat: Whether to recompute each layer in the backward pass, to save memory.
    """

    dropout: float | None = None
    remat: MayChange[bool] = False

    task: ClassVar[str]
    """The end of the name of transformers' class for this head."""
    peft_task: ClassVar[str | None]
    """The `task_type` of an exported adapter."""
    head_modules: ClassVar[tuple[str, ...]]
    """The modules that make up the head in every family."""

    def __post_init__(self) -> None:
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise ConfigError(f"model.dropout must be at least 0 and below 1, not {self.dropout}.")
        super().__post_init__()

    @property
    def family(self) -> EncoderFamily:
        """How this kind of encoder reads its config and names its tensors."""
        return ENCODER_FAMILIES[self.config.model_type]

    @property
    def shape(self) -> EncoderShape:
        """The encoder's sizes and dropout rates."""
        shape = self.family.shape(self.config)
        layers = (name for name, rate in vars(shape).items() if name.endswith("dropout") and rate is not None)
        rates: dict[str, Any] = dict.fromkeys(layers, self.dropout)
        return shape if self.dropout is None else dataclasses.replace(shape, **rates)

    @property
    def keeps_head(self) -> bool:
        """Whether the checkpoint has a head for this task, which is then loaded."""
        return hub.head_labels(self.source_config(), self.task) is not None

    def model_types(self) -> Sequence[str]:
        return list(ENCODER_FAMILIES)

    def weight_names(self) -> WeightNames:
        family, head = self.family, self._head
        in_base = {**family.layers(self.config.num_hidden_layers), **family.outside_layers}
        # A head's hidden layer suits any labels, but its output layer is read only if the whole head is kept.
        kept = list(head.values())[: None if self.keeps_head else -1]
        dropped = {name for modules in family.heads.values() for name in modules.values()}.difference(kept)
        return WeightNames(
            stacked=("layer",),
            renames={
                **{rf"^base\.{re.escape(ours)}\.": f"{family.base_prefix}{name}." for ours, name in in_base.items()},
                **{rf"(?<=\d\.){ours}\.": f"{name}." for ours, name in family.in_a_layer.items()},
                **{rf"^{ours}(?=\.\w+$)": name for ours, name in head.items()},
            },
            base_prefix=family.base_prefix,
            old_names={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
            heads=tuple(dict.fromkeys([*self.head_modules, *head])),
            unused=(
                *family.unused,
                "embeddings.*_ids",
                *(f"{x}.{leaf}" for x in dropped for leaf in ("weight", "bias")),
            ),
            token_tables=("base.word_embeddings.embedding",),
            peft_task=self.peft_task,
        )

    def export_config(self) -> dict[str, Any]:
        stale = ("num_labels", "_num_labels", "id2label", "label2id", "problem_type")
        config = {key: value for key, value in self.source_config().items() if key not in stale}
        return config | {"architectures": [self.family.class_prefix + self.task]}

    def check_tokens(self, spec: TokenSpec) -> None:
        spec.check_positions(self.shape.max_length, self.pretrained)
        super().check_tokens(spec)

    def sharding_rules(self) -> Sequence[ShardingRule]:
        return _SHARDING_RULES

    @property
    def _head(self) -> Mapping[str, str]:
        return self.family.heads[self.task]

    @nn.nowrap
    def _encode(self, batch: TokenBatch, train: bool) -> Hidden:
        return self.family.stack(self.shape, self.remat, name="base")(batch, train)

    @nn.nowrap
    def _features(self, hidden: jax.Array, dropout: float, train: bool) -> jax.Array:
        """What the output layer reads, in float32."""
        if "pooler" in self._head:
            hidden = self.family.pooler(self.shape, hidden)
        return nn.Dropout(dropout, deterministic=not train)(hidden).astype(jnp.float32)


class Classifier(PretrainedEncoder, kw_only=True):
    """An encoder whose head has a logit for each label.

    Attributes:
        labels: The name of each logit. The default is the labels of the checkpoint's head. That head is loaded only if
            its labels are the same.
    """

    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.labels = None if self.labels is None else tuple(self.labels)  # A module must be hashable.
        super().__post_init__()

    @property
    def label_names(self) -> tuple[str, ...]:
        """The name of each logit, from `labels` or else from the checkpoint."""
        if not (names := self.labels or hub.head_labels(self.source_config(), self.task)):
            raise ConfigError(f"{self.pretrained} has no head for this task, so model.labels must name the labels.")
        return tuple(names)

    @property
    def keeps_head(self) -> bool:
        return hub.head_labels(self.source_config(), self.task) == self.label_names

    def fingerprints(self) -> Mapping[str, str]:
        # The key is not "labels", because release 0.1.0 recorded numbers under it even where a file names its classes.
        return {**super().fingerprints(), "label names": files.digest(self.label_names)}

    def initial_weights(self) -> InitTransform:
        if not self.keeps_head and (theirs := hub.head_labels(self.source_config(), self.task)):
            console.say(f"The head of {self.pretrained} is for other labels ({', '.join(theirs[:5])}): it is replaced.")
        return super().initial_weights()

    def export_config(self) -> dict[str, Any]:
        ids = {name: number for number, name in enumerate(self.label_names)}
        return super().export_config() | {"id2label": {str(n): name for name, n in ids.items()}, "label2id": ids}

    def check_tokens(self, spec: TokenSpec) -> None:
        super().check_tokens(spec)
        if spec.label_names not in (None, self.label_names):
            raise ConfigError(
                "the model's labels are not the data's. Set model.labels to cfg.ref.train_ds.label_names."
            )


class SequenceClassifier(Classifier, kw_only=True):
    """Classifies each example, and returns `{"logits": [rows, example slots, labels]}`.

    The head reads an example's first token, or the mean of its tokens if a ModernBERT's `classifier_pooling` says so.

    Attributes:
        problem_type: Written into the exported config, so that transformers applies the right function to the logits.
            With several labels to an example, a new head starts with odds of 1 to the number of labels for each.

    Example:
        >>> model = trainer.models.SequenceClassifier(pretrained="distilbert-base-uncased", labels=["bad", "good"])
        >>> model.label_names
        ('bad', 'good')
    """

    problem_type: str | None = None

    task: ClassVar[str] = SEQUENCES
    peft_task: ClassVar[str] = "SEQ_CLS"
    head_modules: ClassVar[tuple[str, ...]] = ("pooler", "classifier")

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each example in a packed batch. Dropout is on if `train` is true."""
        shape, hidden, in_slot = self.shape, self._encode(batch, train), slot_mask(batch)
        if shape.pools_by_mean:
            sums = jnp.einsum("rew,rwd->red", in_slot.astype(hidden.dtype), hidden, preferred_element_type=jnp.float32)
            pooled = (sums / jnp.maximum(in_slot.sum(-1, keepdims=True), 1)).astype(hidden.dtype)
        else:
            pooled = jnp.take_along_axis(hidden, in_slot.argmax(-1)[..., None], axis=1)
        if shape.pooler_input_dropout is not None:
            pooled = nn.Dropout(shape.pooler_input_dropout, deterministic=not train)(pooled)
        features, count = self._features(pooled, shape.pooled_dropout, train), len(self.label_names)
        # Most labels are absent from most examples. From even odds, a short run would learn little more than that.
        bias = -math.log(count) if self.problem_type == "multi_label_classification" else 0.0
        return {"logits": Linear(count, initial_bias=bias, name="classifier")(features)}

    def export_config(self) -> dict[str, Any]:
        return super().export_config() | {"problem_type": self.problem_type}


class TokenClassifier(Classifier, kw_only=True):
    """Tags each token, and returns `{"logits": [rows, width, labels]}`.

    Example:
        >>> model = trainer.models.TokenClassifier(pretrained="bert-base-cased", labels=["O", "B-PER", "I-PER"])
    """

    task: ClassVar[str] = TOKENS
    peft_task: ClassVar[str] = "TOKEN_CLS"
    head_modules: ClassVar[tuple[str, ...]] = ("classifier",)

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each token in a packed batch. Dropout is on if `train` is true."""
        features = self._features(self._encode(batch, train), self.shape.token_dropout, train)
        return {"logits": Linear(len(self.label_names), name="classifier")(features)}


class SpanPredictor(PretrainedEncoder, kw_only=True):
    """Finds the answer to a question in its context, and returns `start_logits` and `end_logits`.

    Both are `[rows, example slots, width]`. An example's logits start at its own first token, and are -10,000 after
    its last.

    Example:
        >>> model = trainer.models.SpanPredictor(pretrained="distilbert-base-uncased")
    """

    task: ClassVar[str] = SPANS
    peft_task: ClassVar[str] = "QUESTION_ANS"
    head_modules: ClassVar[tuple[str, ...]] = ("qa_outputs",)

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each start and end in a packed batch. Dropout is on if `train` is true."""
        features = self._features(self._encode(batch, train), self.shape.span_dropout, train)
        logits = Linear(2, name="qa_outputs")(features)
        in_slot, steps = slot_mask(batch), jnp.arange(logits.shape[1])
        places = jnp.minimum(in_slot.argmax(-1)[..., None] + steps, len(steps) - 1)
        by_slot = jax.vmap(lambda row, row_places: row[row_places])(logits, places)
        by_slot = jnp.where((steps < in_slot.sum(-1, keepdims=True))[..., None], by_slot, _PADDING_LOGIT)
        return {"start_logits": by_slot[..., 0], "end_logits": by_slot[..., 1]}
