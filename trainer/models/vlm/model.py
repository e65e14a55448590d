"""Vision-language models: an image encoder, a connector and a decoder."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from trainer.core import trees
from trainer.core.trees import Tree
from trainer.errors import ConfigError, DataError, ModelError
from trainer.hf import hub, peft
from trainer.hf.weight_names import DOWN, WeightNames, is_adapter
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Caches, precision_of
from trainer.models.decoder.families import placeholder_ids
from trainer.models.decoder.model import DecoderBase, DecoderOutput, LanguageModel
from trainer.models.decoder.reward import RewardModel
from trainer.models.decoder.stack import StackOutput
from trainer.models.layers.basic import Embed, ShardingRule, linear_rules
from trainer.models.layers.weights import with_masks_of_device, with_other_masks
from trainer.models.vlm.families import VISION_FAMILIES, VisionFamily
from trainer.models.vlm.gemma4 import BUFFERS
from trainer.models.vlm.patches import Grid, Images, Leaves, encode_buffers, normalized, take_in_rows
from trainer.sampling.prompt import TokenPrompt
from trainer.tokens.batch import TokenBatch
from trainer.tokens.spec import TokenSpec

_ENCODER = "vision_model"
_SHARDING_RULES = linear_rules(split_outputs=["fc1"], split_inputs=["fc2"])


class DecoderWithImages(DecoderBase, kw_only=True):
    """A decoder behind an image encoder and a connector, without a head.

    Attributes:
        freeze_vision: Keeps the image encoder as it is, with no adapters, optimizer state or backward pass. The
            connector between the encoder and the decoder is trained either way, except that LoRA can't adapt Gemma 3's.
    """

    reads_images = True

    freeze_vision: bool = True

    def setup(self) -> None:
        """Creates the submodules."""
        family = self._vision_family
        self.vision_model = family.encoder(self.config.vision_config, self.remat, self.attention)
        self.connector = family.connector(self.config)
        self.text_model = self._stack()

    def encode_images(self, batch: TokenBatch, dtype: DTypeLike) -> jax.Array:
        """Returns the encoder's output `[R, T, features]` for the batch's `pixels`, computed in `dtype`."""
        encoder, nested = self.vision_model.clone(name=None), self.variables["params"][_ENCODER]
        params, structure = trees.named_leaves(nested), jax.tree.structure(nested)  # A quantized weight has two leaves.
        paths = list(params)

        @jax.jit  # So that it is traced once, although the loop also asks for its shape.
        def encode(params: Leaves, pixels: jax.Array, grid: jax.Array, buffer: jax.Array | int) -> Tree:
            weights = with_other_masks(jax.tree.unflatten(structure, map(params.get, paths)), buffer)
            variables = {"params": with_masks_of_device(weights, jax.sharding.get_abstract_mesh().manual_axes)}
            return encoder.apply(variables, self.normalize(pixels).astype(dtype), Grid(*jnp.unstack(grid, axis=-1)))

        images = Images(*map(jnp.asarray, (batch["pixels"], batch["image_grid"], batch["image_buffers"])))
        return encode_buffers(encode, jax.lax.stop_gradient(params) if self.freeze_vision else params, images)

    def normalize(self, pixels: jax.Array) -> jax.Array:
        """Converts bytes `[..., 3]` to the float32 values that the checkpoint's image processor would give."""
        settings = hub.image_processor_config(str(self.pretrained))
        given = {name: value for name, value in settings.items() if value is not None}
        return normalized(pixels, {**self._vision_family.pixel_defaults, **given})

    def _run(
        self, batch: TokenBatch, cache: Caches | None = None, slot: jax.Array | int | None = 0
    ) -> tuple[StackOutput, jax.Array | None]:
        """Runs the decoder with the features of the images in the place of their tokens. Also gives their encodings."""
        words = self.text_model.embed(batch["input_ids"])
        words = words if cache is None else words.astype(precision_of(cache))
        if self.is_initializing():
            self.connector(self.vision_model(*self._one_token()))
        if self.is_initializing() or "feature_ids" not in batch:
            return self.text_model(batch, words, cache, slot), None

        encoded = batch["encoded_images"] if "encoded_images" in batch else self.encode_images(batch, words.dtype)
        feature_ids = jnp.asarray(batch["feature_ids"])
        inputs, *additions = (take_in_rows(each, feature_ids) for each in self.connector(encoded.astype(words.dtype)))
        if self.architecture.layer_input_width:  # The embeddings of Gemma 4's layers have no vector for an image.
            ids = jnp.where(feature_ids > 0, self.config.text_config.pad_token_id, batch["input_ids"])
            batch = {**batch, "input_ids": ids}
        return self.text_model(
            batch, jnp.where(feature_ids[..., None] > 0, inputs, words), cache, slot, additions
        ), encoded

    def _one_token(self) -> tuple[jax.Array, Grid]:
        """The encoder's input for the smallest image."""
        one = jnp.ones((1, 1), int)
        return jnp.zeros((1, 1, self._token_size, self._token_size, 3)), Grid(0 * one, 0 * one, one, one)

    @property
    def encoded_features(self) -> int:
        """The size of the vector that the encoder gives for each of an image's tokens."""
        encoder = self._vision_family.encoder(self.config.vision_config, parent=None)
        return jax.eval_shape(lambda: encoder.init_with_output(jax.random.key(0), *self._one_token())[0]).shape[-1]

    @property
    def image_processor(self) -> str | None:
        """Where a pipeline finds the settings for images."""
        return self.pretrained

    @property
    def architecture(self) -> Architecture:
        return self._vision_family.decoder(self.config, super().architecture)

    @property
    def _vision_family(self) -> VisionFamily:
        vision = self.config.vision_config
        if vision is None:
            raise ModelError(f"{self.pretrained} has no image encoder. Use trainer.models.Decoder.")
        for setting in ("num_channels", "in_channels"):
            if (channels := getattr(vision, setting, 3)) != 3:
                raise ModelError(f"The model's config sets {setting}={channels}; only RGB is implemented.")
        return VISION_FAMILIES[self.config.model_type]

    @property
    def _token_size(self) -> int:
        return self._vision_family.token_size(self.config)

    def _placeholders(self) -> list[int]:
        return placeholder_ids(self.config, ("video_token_id", "audio_token_id"))

    def model_types(self) -> Sequence[str]:
        return list(VISION_FAMILIES)

    def weight_names(self) -> WeightNames:
        names, family = super().weight_names(), self._vision_family
        return dataclasses.replace(
            names,
            renames={r"^text_model\.": "model.", **names.renames, **family.renames},
            carried=[module for module in names.carried if module not in family.modules],
            token_tables=[path.replace("model.", "text_model.") for path in names.token_tables],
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
        in_encoder = trees.matches(path, [_ENCODER])
        return (in_encoder and (self.freeze_vision or path.endswith(BUFFERS))) or super().is_frozen(path)

    def check_tokens(self, spec: TokenSpec) -> None:
        if spec.pixels_per_token is None:
            raise ConfigError(
                f"The pipeline reads no images. With {type(self).__name__}, use one whose rows have prompts, such as "
                "trainer.data.VisionSFT or VisionPreference, and give it the model's `processor`."
            )
        super().check_tokens(spec)
        if spec.pixels_per_token != (ours := self._token_size):
            raise ConfigError(
                f"The pipeline's processor makes a token of every {spec.pixels_per_token} pixels, "
                f"but {self.pretrained} of every {ours}."
            )

    def sharding_rules(self) -> Sequence[ShardingRule]:
        return (*super().sharding_rules(), *_SHARDING_RULES)


class VisionLanguageModel(DecoderWithImages, LanguageModel, kw_only=True):
    """A language model that reads images: Qwen3.5, Qwen3-VL, Qwen2.5-VL, Gemma 4, Gemma 3 or SmolVLM.

    Example:
        >>> model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=8)
    """

    takes_trees = True

    def setup(self) -> None:
        """Creates the submodules."""
        super().setup()
        arch = self.architecture
        self.lm_head = None if arch.tied_embeddings else Embed(arch.vocab_size, arch.width)

    def __call__(self, batch: TokenBatch, train: bool = False) -> DecoderOutput:
        """Scores the labels of a packed batch. Only adapters have dropout."""
        output, encoded = self._run(batch)
        logits = self._logits(output.hidden)
        return DecoderOutput(logits.score(batch), output.router_logits, logits, encoded if self.freeze_vision else None)

    def logits(self, batch: TokenBatch) -> jax.Array:
        """Returns float32 logits `[R, W, vocabulary]` at every position of a packed batch."""
        return self._logits(self.hidden_states(batch)).compute()

    def cached_logits(self, batch: TokenBatch, cache: Caches, slot: jax.Array | int | None) -> tuple[jax.Array, Caches]:
        """One step of sampling, as in `Decoder`. The batch may have the columns of images."""
        return self._next_logits(self._run(batch, cache, slot)[0])

    def hidden_states(self, batch: TokenBatch) -> jax.Array:
        """Returns the decoder's final hidden states, `[R, W, D]`."""
        return self._run(batch)[0].hidden

    def output_table(self) -> jax.Array:
        return (self.lm_head or self.text_model.embed_tokens).weight

    @property
    def has_two_way_images(self) -> bool:
        """Whether the tokens of an image see one another, in any layer."""
        return any(kind.two_way_images for kind in self.architecture.by_kind().values())

    def check_prompt(self, prompt: TokenPrompt) -> None:
        super().check_prompt(prompt)
        if self.config.image_token_id in prompt.ids and prompt.image_id is None:
            raise DataError("A prompt holds the tokens of an image, but no pixels. Answer such rows with `predict`.")


class VisionRewardModel(DecoderWithImages, RewardModel, kw_only=True):
    """A `RewardModel` that reads images, for the families of `VisionLanguageModel`.

    Example:
        >>> model = trainer.models.VisionRewardModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=8)
    """

    takes_trees = True

    def _body(self, batch: TokenBatch) -> StackOutput:
        return self._run(batch)[0]
