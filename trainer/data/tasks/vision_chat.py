"""`SFT` and `Preference` for rows that may have images."""

import dataclasses
import functools
from typing import ClassVar

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.images.prompts import PromptImages
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSFT(SFT):
    """Supervised fine-tuning on prompts with any number of images.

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
    def images(self) -> PromptImages:
        return _images_of(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionPreference(Preference):
    """Preference pairs whose prompt has any number of images. They are encoded once for both completions.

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
    def images(self) -> PromptImages:
        return _images_of(self)


def _images_of(pipeline: VisionSFT | VisionPreference) -> PromptImages:
    return PromptImages.load(
        pipeline.processor,
        folder=pipeline.image_folder,
        tile_size=pipeline.tile_size,
        image_size=pipeline.image_size,
        split=pipeline.split_images,
    )
