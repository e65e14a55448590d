"""An encoder that gives a vector for each text. Shapes: R rows, W width, E example slots, T texts, D features."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from etils import epath

from trainer.checkpoints.init_transform import InitTransform
from trainer.core.trees import Tree
from trainer.errors import ConfigError, suggest
from trainer.export import configs
from trainer.export.sentence_modules import write_pooling
from trainer.hf import hub
from trainer.hf.sentence_modules import Pooling, SentenceModules, read_modules
from trainer.hf.weight_names import WeightNames
from trainer.losses.contrastive import normalized
from trainer.models.encoder.heads import PretrainedEncoder
from trainer.system import console, hosts
from trainer.tokens.batch import TokenBatch


class Embedder(PretrainedEncoder, kw_only=True):
    """Embeds each text of each example, and returns `{"embeddings": [rows, example slots, texts, features]}`.

    It pools as the checkpoint's `modules.json` says, and its export loads in sentence-transformers. Where an example
    has no text, the vector is 0.

    Attributes:
        pooling: `"mean"`, `"cls"` or `"max"`. By default it is the checkpoint's, and the mean for a plain encoder.
        normalize: Whether the vectors have length 1. By default they do if the checkpoint's do.

    Example:
        >>> model = trainer.models.Embedder(pretrained="sentence-transformers/all-MiniLM-L6-v2")
    """

    pooling: Pooling | None = None
    normalize: bool | None = None

    task: ClassVar[str] = "Model"
    peft_task: ClassVar[str] = "FEATURE_EXTRACTION"
    head_modules: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if self.pooling not in (None, *get_args(Pooling)):
            raise ConfigError(f"model.pooling is {self.pooling!r}. {suggest(self.pooling, get_args(Pooling))}")
        super().__post_init__()

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> dict[str, jax.Array]:
        """Returns the embeddings of the texts in a packed batch. Dropout is on if `train` is true."""
        if "text_ids" not in batch:
            raise ConfigError("an Embedder needs the batches of trainer.data.TextPairs or ScoredPairs.")
        rows, slots, texts = batch["text_ids"].shape[:3]
        modules, examples = self._modules, batch["segment_ids"]
        # A text attends only to itself, so each is a segment of its own.
        segments = jnp.where(examples > 0, (examples - 1) * texts + batch["text_numbers"] + 1, 0)
        hidden = self._encode({**batch, "segment_ids": segments}, train).astype(jnp.float32)
        if modules.pooling == "cls":
            segments *= batch["positions"] == 0
        pooled = _pool(hidden, segments, slots * texts, by_max=modules.pooling == "max").reshape(rows, slots, texts, -1)
        return {"embeddings": normalized(pooled) if modules.normalize else pooled}

    def has_independent_rows(self) -> bool:
        return True

    def weight_names(self) -> WeightNames:
        # A model without a head has no prefix in its names. transformers' class has a pooler, which nothing reads.
        names = super().weight_names()
        renames = {**names.renames, f"^{names.base_prefix}": ""}
        return dataclasses.replace(names, renames=renames, carried=("pooler",), keeps_spelling=True)

    def fingerprints(self) -> Mapping[str, str]:
        modules = self._modules
        return {**super().fingerprints(), "pooling settings": f"{modules.pooling}, normalize={modules.normalize}"}

    def initial_weights(self) -> InitTransform:
        if (similarity := self._modules.similarity) != "cosine":
            console.say(f"{self.pretrained} compares embeddings by {similarity}. This run and its export use cosine.")
        return super().initial_weights()

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes a folder that sentence-transformers and transformers load. With LoRA, `adapter/` loads too.

        Args:
            params: All parameters, including the frozen ones.
            folder: Where to write.
            dtype: The dtype of the weights. The default is the source's.
        """
        super().export(params, folder, dtype=dtype)
        hosts.on_first(lambda: self._write_modules(epath.Path(folder)))

    def keep_for_export(self, folder: epath.Path) -> None:
        super().keep_for_export(folder)
        self._write_modules(folder)

    @property
    def _head(self) -> Mapping[str, str]:
        return {}

    @property
    def _modules(self) -> SentenceModules:
        theirs = read_modules(self.pretrained)
        normalize = theirs.normalize if self.normalize is None else self.normalize
        return dataclasses.replace(theirs, pooling=self.pooling or theirs.pooling, normalize=normalize)

    @nn.nowrap
    def _write_modules(self, folder: epath.Path) -> None:
        write_pooling(self._modules, self.shape.width, folder)
        if (folder / "adapter").exists():
            configs.copy_files(folder, hub.SENTENCE_FILES, folder / "adapter")


def _pool(hidden: jax.Array, segments: jax.Array, count: int, *, by_max: bool) -> jax.Array:
    """The mean or the maximum of `hidden` [R, W, D] in each of the segments from 1 to `count`: [R, count, D]."""
    in_segment = segments[:, None] == jnp.arange(1, count + 1)[:, None]
    sizes = in_segment.sum(-1, keepdims=True)
    if by_max:
        largest = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, count + 1))(hidden, segments)[:, 1:]
        return jnp.where(sizes > 0, largest, 0)
    return in_segment.astype(hidden.dtype) @ hidden / jnp.maximum(sizes, 1)
