"""Vision-language models of the Idefics3 kind, such as SmolVLM: an image encoder, a connector and a decoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.core import trees
from trainer.core.trees import Tree
from trainer.errors import ConfigError, ModelError
from trainer.hf import hub, peft
from trainer.hf.weight_names import DOWN, WeightNames, is_adapter
from trainer.models.decoder.families import FAMILIES, Architecture, Family, architecture_of
from trainer.models.decoder.model import DecoderBase, DecoderOutput
from trainer.models.decoder.stack import DecoderStack
from trainer.models.layers.basic import Embed
from trainer.models.layers.scoring import project, score_labels
from trainer.models.vlm.vision_encoder import Connector, VisionArchitecture, VisionEncoder, map_tiles
from trainer.tokens.batch import TokenBatch
from trainer.tokens.spec import TokenSpec

__all__ = ["VisionLanguageModel"]

_ENCODER = "vision_model"
_RENAMES = {
    r"^vision_model\.(\w+_embedding)": r"vision_model.embeddings.\1",
    r"^vision_model\.layers": "vision_model.encoder.layers",
    r"\.(fc[12])\.": r".mlp.\1.",
    r"^connector": "connector.modality_projection",
    r"^(?!lm_head)": "model.",
}
_SHARDING_RULES = (
    ("*.fc1.weight", PartitionSpec("tp", "fsdp")),
    ("*.fc2.weight", PartitionSpec("fsdp", "tp")),
    ("*.out_proj.weight", PartitionSpec("fsdp", "tp")),
)


class VisionLanguageModel(DecoderBase, kw_only=True):
    """An Idefics3 model, such as SmolVLM. It takes the batches of `VisionSFT` and `VisionPreference`.

    Attributes:
        freeze_vision: Keeps the image encoder as it is, with no adapters, optimizer state or backward pass. The
            connector between the encoder and the decoder is trained either way.

    Example:
        >>> model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=8)
    """

    freeze_vision: bool = True

    def setup(self) -> None:
        """Creates the submodules."""
        arch = self.architecture
        self.vision_model = VisionEncoder(self.vision_architecture, remat=bool(self.remat))
        self.connector = Connector(self.config.scale_factor, arch.width)
        self.text_model = DecoderStack(arch, self.remat, self.unroll, self.attention)
        self.lm_head = None if self.config.tie_word_embeddings else Embed(arch.vocab_size, arch.width)

    def __call__(self, batch: TokenBatch, train: bool = False) -> DecoderOutput:
        """Scores the labels of a packed batch. Dropout is always off."""
        hidden = self.hidden_states(batch)
        return DecoderOutput(score_labels(hidden, self.output_table(), batch["labels"], batch["lookback"]))

    def logits(self, batch: TokenBatch) -> jax.Array:
        """Returns float32 logits `[R, W, vocabulary]` at every position of a packed batch."""
        return project(self.hidden_states(batch), self.output_table())

    def hidden_states(self, batch: TokenBatch) -> jax.Array:
        """Returns the decoder's final hidden states, `[R, W, D]`."""
        words, feature_ids = self.text_model.embed(batch["input_ids"]), jnp.asarray(batch["feature_ids"])
        features = self.connector(self._encode(jnp.asarray(batch["tiles"]), feature_ids.max(), words.dtype))
        placed = jnp.take_along_axis(features, jnp.maximum(feature_ids - 1, 0)[..., None], axis=1)
        return self.text_model(batch, jnp.where(feature_ids[..., None] > 0, placed, words)).hidden

    def output_table(self) -> jax.Array:
        """Returns the table `[vocabulary, D]` that turns hidden states into logits."""
        return (self.lm_head or self.text_model.embed_tokens).weight

    def _encode(self, tiles: jax.Array, features_used: jax.Array, dtype: jnp.dtype) -> jax.Array:
        if self.is_initializing():
            self.vision_model(tiles[:, 0])
        encoder = self.vision_model.clone(dtype=dtype, name=None)
        params = trees.flatten(self.variables["params"][_ENCODER])

        @jax.jit  # So that it is traced once, although the loop also asks for its shape.
        def encode(params: Mapping[str, jax.Array], tiles: jax.Array) -> Tree:
            return encoder.apply({"params": trees.unflatten(params)}, tiles)

        per_tile = (tiles.shape[2] // (encoder.architecture.patch_size * self.config.scale_factor)) ** 2
        params = jax.lax.stop_gradient(params) if self.freeze_vision else params
        return map_tiles(encode, params, tiles, features_used // per_tile)

    @property
    def vision_architecture(self) -> VisionArchitecture:
        """The sizes and settings of the image encoder."""
        config = self.config.vision_config
        assert self.pretrained is not None
        return VisionArchitecture.read(config, hub.image_processor_config(self.pretrained))

    @property
    def family(self) -> Family:
        return FAMILIES["llama"]

    @property
    def architecture(self) -> Architecture:
        if (kind := self.config.text_config.model_type) != "llama":
            raise ModelError(f"The decoder of {self.pretrained} is of type {kind!r}; only 'llama' is implemented.")
        return architecture_of(self.config.text_config)

    def model_types(self) -> Sequence[str]:
        return ["idefics3"]

    def weight_names(self) -> WeightNames:
        tied = {"lm_head.weight": "model.text_model.embed_tokens.weight"} if self.config.tie_word_embeddings else {}
        return WeightNames(
            renames=_RENAMES,
            base_prefix="model.",
            unused=self.family.names.unused,
            tied=tied,
            token_tables=("text_model.embed_tokens.embedding", "lm_head.embedding"),
        )

    def extend_params(self, params: Tree, key: jax.Array) -> Tree:
        params = super().extend_params(params, key)
        if not self.freeze_vision or self.lora_rank is None or peft.read_adapter(self.pretrained):
            return params
        _, kept = trees.partition(params, lambda path: is_adapter(path) and trees.matches(path, [_ENCODER]))
        if not any(path.endswith(DOWN) for path in trees.flatten(kept)):
            raise ConfigError("model.lora_targets names only layers of the image encoder. Set freeze_vision=False.")
        return kept

    def is_frozen(self, path: str) -> bool:
        return (self.freeze_vision and trees.matches(path, [_ENCODER])) or super().is_frozen(path)

    def check_tokens(self, spec: TokenSpec) -> None:
        if spec.pixels_per_token is None:
            raise ConfigError(
                f"The pipeline reads no images. With {type(self).__name__}, use trainer.data.VisionSFT or "
                "VisionPreference, which also take rows of text alone."
            )
        super().check_tokens(spec)
        if spec.pixels_per_token != (ours := self.vision_architecture.patch_size * self.config.scale_factor):
            raise ConfigError(
                f"The pipeline's processor makes a token of every {spec.pixels_per_token} pixels, "
                f"but {self.pretrained} of every {ours}."
            )

    def sharding_rules(self) -> Sequence[tuple[str, Any]]:
        return (*super().sharding_rules(), *_SHARDING_RULES)
