"""BERT and DistilBERT with a head for sequences, for tokens or for spans. Shapes: R rows, W width, E example slots."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.checkpoints.init_transform import InitTransform
from trainer.core.marks import MayChange
from trainer.errors import ConfigError
from trainer.hf import hub
from trainer.hf.weight_names import WeightNames
from trainer.models.encoder.families import ENCODER_FAMILIES, EncoderFamily
from trainer.models.encoder.stack import EncoderShape, EncoderStack
from trainer.models.layers.basic import Linear
from trainer.models.pretrained import Pretrained
from trainer.system import console, files
from trainer.tokens.batch import TokenBatch, slot_mask
from trainer.tokens.spec import TokenSpec

__all__ = ["SequenceClassifier", "SpanPredictor", "TokenClassifier"]

_PADDING_LOGIT = -1e4
_SHARDING_RULES = (
    *((f"*.{name}.weight", PartitionSpec("tp", "fsdp")) for name in ("query", "key", "value", "up")),
    *((f"*.{name}.weight", PartitionSpec("fsdp", "tp")) for name in ("attention_output", "down")),
)


class _Encoder(Pretrained, kw_only=True):
    """A BERT or DistilBERT encoder, without a head.

    Attributes:
        dropout: One rate for every dropout layer. By default each has the checkpoint's rate.
        remat: Whether to recompute each layer in the backward pass, to save memory.
    """

    dropout: float | None = None
    remat: MayChange[bool] = False

    task: ClassVar[str]
    """The end of the name of transformers' class for this head."""
    peft_task: ClassVar[str]
    """The `task_type` of an exported adapter."""
    head_modules: ClassVar[tuple[str, ...]]
    """The modules that make up the head."""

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
        rates: dict[str, Any] = {name: self.dropout for name in vars(shape) if name.endswith("dropout")}
        return shape if self.dropout is None else dataclasses.replace(shape, **rates)

    @property
    def keeps_head(self) -> bool:
        """Whether the checkpoint has a head for this task, which is then loaded."""
        return hub.head_labels(self.source_config(), self.task) is not None

    def model_types(self) -> Sequence[str]:
        return list(ENCODER_FAMILIES)

    def weight_names(self) -> WeightNames:
        family, prefix = self.family, f"{self.config.model_type}."
        heads = {"pooler": family.pooler, "classifier": "classifier", "qa_outputs": "qa_outputs"}
        kept = {name for name in self.head_modules if self.keeps_head or name == "pooler"}
        return WeightNames(
            stacked=("layer",),
            renames={
                **{rf"(?<=\d\.){ours}\.": f"{theirs}." for ours, theirs in family.in_a_layer.items()},
                r"^base\.layer": f"{prefix}{family.layers}",
                r"^base\.embeddings_norm": f"{prefix}embeddings.LayerNorm",
                r"^base": f"{prefix}embeddings",
                r"^pooler": family.pooler,
            },
            base_prefix=prefix,
            old_names={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
            heads=self.head_modules,
            unused=(*family.pretraining_heads, "embeddings.*_ids", *(heads[name] for name in heads.keys() - kept)),
            token_tables=("base.word_embeddings.embedding",),
            peft_task=self.peft_task,
        )

    def export_config(self) -> dict[str, Any]:
        stale = ("num_labels", "_num_labels", "id2label", "label2id", "problem_type")
        config = {key: value for key, value in self.source_config().items() if key not in stale}
        return config | {"architectures": [self.family.class_prefix + self.task]}

    def check_tokens(self, spec: TokenSpec) -> None:
        spec.check_positions(self.shape.max_positions, self.pretrained)
        super().check_tokens(spec)

    def sharding_rules(self) -> Sequence[tuple[str, Any]]:
        return _SHARDING_RULES


class _Classifier(_Encoder, kw_only=True):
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


class SequenceClassifier(_Classifier, kw_only=True):
    """Classifies each example from its first token, and returns `{"logits": [rows, example slots, labels]}`.

    Attributes:
        problem_type: Written into the exported config, so that transformers applies the right function to the logits.

    Example:
        >>> model = trainer.models.SequenceClassifier(pretrained="distilbert-base-uncased", labels=["bad", "good"])
        >>> model.label_names
        ('bad', 'good')
    """

    problem_type: str | None = None

    task: ClassVar[str] = "ForSequenceClassification"
    peft_task: ClassVar[str] = "SEQ_CLS"
    head_modules: ClassVar[tuple[str, ...]] = ("pooler", "classifier")

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each example in a packed batch. Dropout is on if `train` is true."""
        hidden = EncoderStack(self.shape, self.remat, name="base")(batch, train)
        first = jnp.take_along_axis(hidden, slot_mask(batch).argmax(-1)[..., None], axis=1)
        pooled = self.family.pooler_activation(Linear(self.shape.width, name="pooler")(first))
        pooled = nn.Dropout(self.shape.pooled_dropout, deterministic=not train)(pooled)
        return {"logits": Linear(len(self.label_names), name="classifier")(pooled.astype(jnp.float32))}

    def export_config(self) -> dict[str, Any]:
        return super().export_config() | {"problem_type": self.problem_type}


class TokenClassifier(_Classifier, kw_only=True):
    """Tags each token, and returns `{"logits": [rows, width, labels]}`.

    Example:
        >>> model = trainer.models.TokenClassifier(pretrained="bert-base-cased", labels=["O", "B-PER", "I-PER"])
    """

    task: ClassVar[str] = "ForTokenClassification"
    peft_task: ClassVar[str] = "TOKEN_CLS"
    head_modules: ClassVar[tuple[str, ...]] = ("classifier",)

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each token in a packed batch. Dropout is on if `train` is true."""
        hidden = EncoderStack(self.shape, self.remat, name="base")(batch, train)
        hidden = nn.Dropout(self.shape.token_dropout, deterministic=not train)(hidden)
        return {"logits": Linear(len(self.label_names), name="classifier")(hidden.astype(jnp.float32))}


class SpanPredictor(_Encoder, kw_only=True):
    """Finds the answer to a question in its context, and returns `start_logits` and `end_logits`.

    Both are `[rows, example slots, width]`. An example's logits start at its own first token, and are -10,000 after
    its last.

    Example:
        >>> model = trainer.models.SpanPredictor(pretrained="distilbert-base-uncased")
    """

    task: ClassVar[str] = "ForQuestionAnswering"
    peft_task: ClassVar[str] = "QUESTION_ANS"
    head_modules: ClassVar[tuple[str, ...]] = ("qa_outputs",)

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each start and end in a packed batch. Dropout is on if `train` is true."""
        hidden = EncoderStack(self.shape, self.remat, name="base")(batch, train)
        hidden = nn.Dropout(self.shape.span_dropout, deterministic=not train)(hidden)
        logits = Linear(2, name="qa_outputs")(hidden.astype(jnp.float32))
        in_slot, steps = slot_mask(batch), jnp.arange(hidden.shape[1])
        places = jnp.minimum(in_slot.argmax(-1)[..., None] + steps, len(steps) - 1)
        own = jax.vmap(lambda row, row_places: row[row_places])(logits, places)
        own = jnp.where((steps < in_slot.sum(-1, keepdims=True))[..., None], own, _PADDING_LOGIT)
        return {"start_logits": own[..., 0], "end_logits": own[..., 1]}
