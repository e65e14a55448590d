"""`SFT` and `Preference` for rows that may have images."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import ClassVar, cast

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.chat.rows import Placeholder, Row
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.images.prompts import PromptImages
from trainer.data.images.tiles import Tiling
from trainer.data.readers import Record
from trainer.data.tasks.completion_pipeline import CompletionPipeline
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT
from trainer.errors import ConfigError, ModelError
from trainer.hf import hub
from trainer.tokens.spec import TokenSpec

__all__ = ["VisionPreference", "VisionSFT"]

_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The fields that `VisionSFT` and `VisionPreference` add, and the parts that are built from them.

    Attributes:
        image_folder: What image paths are relative to, itself relative to the data file.
        tile_size: The side of the squares that the encoder sees. By default the checkpoint's, which is the only
            one that Gemma 3 takes.
        split_images: Shows an image as a grid of tiles as well as whole. Gemma 3 refuses it.
        image_size: The longer edge that an image is scaled to first, which decides the grid. By default as many tiles
            as in the checkpoint's own setting.
        processor: The hub name or folder with the image processor's settings; by default the model's.
        use_chat_template: Whether plain strings go through the chat template. Here they do by default.
    """

    grouped_by: ClassVar[str] = "image"

    image_folder: Location[str | None] = None
    tile_size: int | None = None
    split_images: bool = False
    image_size: int | None = None
    processor: str | None = from_root("model.pretrained", None)
    use_chat_template: bool = True

    @functools.cached_property
    def tiling(self) -> Tiling:
        """Cuts an image into tiles, as the model's processor does."""
        if self.processor is None:
            raise ConfigError(f"{type(self).__name__} needs model.pretrained, or a processor of its own.")
        return Tiling.load(
            self.processor, tile_size=self.tile_size, image_size=self.image_size, split=self.split_images
        )

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        """The tokenizer, with the processor's chat template if it has one of its own."""
        token_ids, pipeline = self.tiling.token_ids, cast(CompletionPipeline, self)
        name, template = pipeline.tokenizer or self.processor, pipeline.chat_template
        assert name is not None
        if template is None and (file := hub.tokenizer_folder(name) / _PROCESSOR_TEMPLATE).exists():
            template = hub.read_json(file).get("chat_template")
        tokenizer = Tokenizer.load(name, chat_template=template, add_tokens=pipeline.add_tokens)
        for token, number in token_ids.items():
            if tokenizer.encode_rendered(token) != [number]:
                raise ModelError(f"The tokenizer of {name} doesn't give {token!r} the model's id, {number}.")
        return tokenizer

    @functools.cached_property
    def attachments(self) -> PromptImages:
        """The part that reads a row's images and adds their pixels to the batch."""
        return PromptImages(self.tiling, self.image_folder, cast(CompletionPipeline, self).read_row)

    def token_spec(self) -> TokenSpec:
        """Describes the batches, with the size of an image token."""
        spec = CompletionPipeline.token_spec(cast(CompletionPipeline, self))
        return dataclasses.replace(spec, pixels_per_token=self.tiling.token_size)

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """Expands each image's marker to the tokens of its tiles."""
        return self.attachments.placeholders(row)

    def linked_files(self, record: Record) -> Iterable[str]:
        """Names the row's image files and the processor's settings."""
        return [*self._processor_files, *self.attachments.paths(record)]

    @functools.cached_property
    def _processor_files(self) -> list[str]:
        return [str(hub.model_folder(self.processor) / name) for name in _PROCESSOR_FILES] if self.processor else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSFT(ImageSettings, SFT):
    """Supervised fine-tuning on prompts with any number of images."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionPreference(ImageSettings, Preference):
    """Preference pairs whose prompt has any number of images. They are encoded once for both completions."""
