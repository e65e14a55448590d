"""Vision-language models: an image encoder, a connector and a decoder."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from trainer.core import trees
from trainer.core.trees import Tree
from trainer.errors import ConfigError, DataError, ModelError
from trainer.hf import hub, peft
from trainer.hf.weight_names import DOWN, WeightNames, is_adapter
from trainer.models.decoder.cache import Caches, precision_of
from trainer.models.decoder.families import FAMILIES, Architecture, Family
from trainer.models.decoder.model import DecoderOutput, LanguageModel
from trainer.models.decoder.stack import DecoderStack
from trainer.models.layers.basic import Embed, Hidden, ShardingRule, linear_rules
from trainer.models.vlm.families import VISION_FAMILIES, VisionFamily
from trainer.models.vlm.siglip import VisionArchitecture, VisionEncoder, map_tiles
from trainer.sampling.prompt import TokenPrompt
from trainer.tokens.batch import TokenBatch
from trainer.tokens.spec import TokenSpec

_ENCODER = "vision_model"
_EMBEDDING = "text_model.embed_tokens.embedding"
_SHARDING_RULES = linear_rules(split_outputs=["fc1"], split_inputs=["fc2"])


class VisionLanguageModel(LanguageModel, kw_only=True):
    """Gemma 3, or an Idefics3 model such as SmolVLM. It takes the batches of `VisionSFT` and `VisionPreference`.

    Attributes:
        freeze_vision: Keeps the image encoder as it is, with no adapters, optimizer state or backward pass. The
            connector between the encoder and the decoder is trained either way, except that LoRA can't adapt Gemma 3's.

    Example:
        >>> model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=8)
    """

    takes_trees = True

    freeze_vision: bool = True

    def setup(self) -> None:
        """Creates the submodules."""
        arch = self.architecture
        self.vision_model = VisionEncoder(self.vision_architecture, remat=self.remat)
        self.connector = self._vision_family.connector(self.config)
        self.text_model = DecoderStack(arch, self.remat, self.unroll, self.attention)
        self.lm_head = None if arch.tied_embeddings else Embed(arch.vocab_size, arch.width)

    def __call__(self, batch: TokenBatch, train: bool = False) -> DecoderOutput:
        """Scores the labels of a packed batch. Dropout is always off."""
        return DecoderOutput(self._logits(self.hidden_states(batch)).score(batch))

    def logits(self, batch: TokenBatch) -> jax.Array:
        """Returns float32 logits `[R, W, vocabulary]` at every position of a packed batch."""
        return self._logits(self.hidden_states(batch)).compute()

    def cached_logits(self, batch: TokenBatch, cache: Caches, slot: jax.Array | int | None) -> tuple[jax.Array, Caches]:
        """One step of sampling, as in `Decoder`. A batch of prompts may have `tiles` and `feature_ids`."""
        words = self.text_model.embed(batch["input_ids"]).astype(precision_of(cache))
        return self._next_logits(self.text_model(batch, self._with_images(batch, words), cache, slot))

    def hidden_states(self, batch: TokenBatch) -> jax.Array:
        """Returns the decoder's final hidden states, `[R, W, D]`."""
        return self.text_model(batch, self._with_images(batch, self.text_model.embed(batch["input_ids"]))).hidden

    def output_table(self) -> jax.Array:
        return (self.lm_head or self.text_model.embed_tokens).weight

    def _with_images(self, batch: TokenBatch, words: Hidden) -> Hidden:
        """Puts the features of the batch's images in place of their tokens' vectors."""
        if self.is_initializing():
            side = self.config.vision_config.image_size
            tile = batch["tiles"][:, 0] if "tiles" in batch else jnp.zeros((1, side, side, 3), jnp.uint8)
            self.connector(self.vision_model(tile)[None])
        if "tiles" not in batch:
            return words
        feature_ids = jnp.asarray(batch["feature_ids"])
        features = self.connector(self._encode(jnp.asarray(batch["tiles"]), feature_ids.max(), words.dtype))
        placed = jnp.take_along_axis(features, jnp.maximum(feature_ids - 1, 0)[..., None], axis=1)
        return jnp.where(feature_ids[..., None] > 0, placed, words)

    def _encode(self, tiles: jax.Array, features_used: jax.Array, dtype: jnp.dtype) -> jax.Array:
        encoder = self.vision_model.clone(dtype=dtype, name=None)
        nested = self.variables["params"][_ENCODER]
        params, structure = trees.named_leaves(nested), jax.tree.structure(nested)  # A quantized weight has two leaves.
        paths = list(params)

        @jax.jit  # So that it is traced once, although the loop also asks for its shape.
        def encode(params: dict[str, jax.Array], tiles: jax.Array) -> Tree:
            return encoder.apply({"params": jax.tree.unflatten(structure, map(params.get, paths))}, tiles)

        per_tile = (tiles.shape[2] // self._pixels_per_token) ** 2
        params = jax.lax.stop_gradient(params) if self.freeze_vision else params
        return map_tiles(encode, params, tiles, features_used // per_tile)

    @property
    def vision_architecture(self) -> VisionArchitecture:
        """The sizes and settings of the image encoder."""
        config, scales_positions = self.config.vision_config, self._vision_family.scales_positions
        processor = hub.image_processor_config(str(self.pretrained))
        return VisionArchitecture.read(config, processor, scales_positions=scales_positions)

    @property
    def family(self) -> Family:
        return FAMILIES[self._vision_family.text_type]

    @property
    def architecture(self) -> Architecture:
        config, family = self.config, self._vision_family
        if (kind := config.text_config.model_type) != family.text_type:
            raise ModelError(
                f"The decoder of {self.pretrained} is of type {kind!r}; only {family.text_type!r} is implemented."
            )
        two_way_id = config.image_token_id if family.two_way_images else None
        return dataclasses.replace(super().architecture, two_way_id=two_way_id)

    @property
    def _vision_family(self) -> VisionFamily:
        return VISION_FAMILIES[self.config.model_type]

    @property
    def _pixels_per_token(self) -> int:
        return self.config.vision_config.patch_size * self._vision_family.connector(self.config).scale_factor

    def _is_tied(self) -> bool:
        return bool(self.config.tie_word_embeddings)

    def _placeholders(self) -> list[int]:
        return []

    def model_types(self) -> Sequence[str]:
        return list(VISION_FAMILIES)

    def weight_names(self) -> WeightNames:
        names = self._vision_family.names
        return dataclasses.replace(
            names,
            base_prefix="model.",
            unused=self.family.names.unused,
            tied={"lm_head.weight": names.first_name(_EMBEDDING)} if self._is_tied() else {},
            token_tables=(_EMBEDDING, "lm_head.embedding"),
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
        if spec.pixels_per_token != (ours := self._pixels_per_token):
            raise ConfigError(
                f"The pipeline's processor makes a token of every {spec.pixels_per_token} pixels, "
                f"but {self.pretrained} of every {ours}."
            )

    def check_prompt(self, prompt: TokenPrompt) -> None:
        if self.config.image_token_id in prompt.ids and prompt.tiles is None:
            raise DataError("A prompt holds the tokens of an image, but no pixels. Answer such rows with `predict`.")

    def sharding_rules(self) -> Sequence[ShardingRule]:
        return (*super().sharding_rules(), *_SHARDING_RULES)
