"""`SFT` and `Preference` for rows that may have images."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ClassVar

import numpy as np
from etils import epath

from trainer.core.from_root import from_root
from trainer.data.chat.rows import Placeholder, Row
from trainer.data.chat.splitting import Split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.dataset import Collate, Dataset
from trainer.data.example import Example, Tally
from trainer.data.images.markers import images_in_parts, with_markers
from trainer.data.images.reading import ImageReference, image_digest, image_paths, image_references, read_image
from trainer.data.images.tiles import IMAGE_TOKEN, Size, Tiling
from trainer.data.layouts.pixels import TileCollator
from trainer.data.readers import Record
from trainer.data.tasks.completion_pipeline import CompletionPipeline
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT
from trainer.errors import ConfigError, DataError, ModelError
from trainer.hf import hub
from trainer.system import files

__all__ = ["VisionPreference", "VisionSFT", "WithImages"]

_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithImages(CompletionPipeline):
    """Puts a row's images, from a column or from content parts, into the prompt, and their pixels into the batch.

    Attributes:
        image_folder: What image paths are relative to, itself relative to the data file.
        tile_size: The side of the squares that the encoder sees. By default the checkpoint's, but at most 256.
        split_images: Shows an image as a grid of tiles as well as whole.
        image_size: The longer edge that an image is scaled to first, which decides the grid. By default as many tiles
            as in the checkpoint's own setting.
        processor: The hub name or folder with the image processor's settings; by default the model's.
    """

    grouped_by: ClassVar[str] = "image"

    image_folder: str | None = None
    tile_size: int | None = None
    split_images: bool = False
    image_size: int | None = None
    processor: str | None = from_root("model.pretrained", None)
    use_chat_template: bool = True

    @functools.cached_property
    def tiling(self) -> Tiling:
        if self.processor is None:
            raise ConfigError(f"{type(self).__name__} needs model.pretrained, or a processor of its own.")
        return Tiling.load(
            self.processor, tile_size=self.tile_size, image_size=self.image_size, split=self.split_images
        )

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        image_token_id = self.tiling.image_token_id
        name, template = self.tokenizer or self.processor, self.chat_template
        assert name is not None
        if template is None and (file := hub.tokenizer_folder(name) / _PROCESSOR_TEMPLATE).exists():
            template = hub.read_json(file).get("chat_template")
        tokenizer = Tokenizer.load(name, chat_template=template)
        if tokenizer.encode_rendered(IMAGE_TOKEN) != [image_token_id]:
            raise ModelError(f"The tokenizer of {name} doesn't give {IMAGE_TOKEN!r} the model's id, {image_token_id}.")
        return tokenizer

    def load(self) -> Dataset:
        dataset = super().load()
        return dataclasses.replace(dataset, groups=_groups_by_image(dataset), fingerprint=self._fingerprint(dataset))

    def linked_files(self, record: Record) -> Iterable[str]:
        return [*self._processor_files, *image_paths(self._with_image_column(record), self.image_folder)]

    @property
    def other_columns(self) -> Collection[str]:
        return [*super().other_columns, "image", "images"]

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        references = image_references(self._with_image_column(record), self.image_folder)
        # Later steps find them ready, so an image given as an array is turned into a file's bytes only once.
        record = dataclasses.replace(record, values={**record.values, "image": None, "images": references})
        images = []
        for reference in references:
            size, digest = self._inspect(reference)
            images.append({"reference": reference, "digest": digest, "tiles": self.tiling.count(size)})
        if images:
            tally.note(self.tiling.describe())
        else:
            tally.count("have no 'image' or 'images', and are used as text alone")
        tokens_so_far = [0, *itertools.accumulate(image["tiles"] * self.tiling.tokens_per_tile for image in images)]
        for example in super().encode(record, tally):
            tokens = int((example.tokens["input_ids"] == self.tiling.image_token_id).sum())
            if tokens not in tokens_so_far or self.tiling.image_token_id in example.tokens["labels"]:
                raise DataError(f"{IMAGE_TOKEN!r} may stand only for one of the row's images, and not in an answer.")
            # An example that ends at an earlier turn of the chat has only the first images.
            yield dataclasses.replace(example, info={**example.info, "images": images[: tokens_so_far.index(tokens)]})

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        return super().split_row(with_markers(row, len(row.record.get("images"))), tally)

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        sizes = [self._inspect(reference)[0] for reference in row.record.get("images")]
        return [Placeholder(text=IMAGE_TOKEN, expansion=self.tiling.text(size)) for size in sizes]

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        collate, tiles = super().collator(dataset, shards), TileCollator(dataset, self.tiling)
        return lambda numbers: tiles.add_to(collate(numbers))

    def export(self, folder: epath.Path) -> None:
        super().export(folder)
        self.tiling.save(folder)

    def _with_image_column(self, record: Record) -> Record:
        """A row with no images in a column gets those of its content parts there."""
        if any(record.has(name) and _is_given(record.get(name)) for name in ("image", "images")):
            return record
        return dataclasses.replace(
            record, values={**record.values, "images": images_in_parts(self.read_row(record, Tally()))}
        )

    def _fingerprint(self, dataset: Dataset) -> str:
        """It covers the pixels and not the paths, so a run goes on after its images have been moved."""
        contents = hashlib.sha256()
        for example in dataset.examples:
            for column in (*example.tokens.values(), *example.values.values()):
                contents.update(column.tobytes())
            contents.update(repr([example.size, *(image["digest"] for image in example.info["images"])]).encode())
        return files.digest(contents.hexdigest(), self.tiling.image_size, self.tiling.source["resample"])

    @functools.cached_property
    def _processor_files(self) -> list[str]:
        return [str(hub.model_folder(self.processor) / name) for name in _PROCESSOR_FILES] if self.processor else []

    @functools.cached_property
    def _inspect(self) -> Callable[[ImageReference], tuple[Size, str]]:
        """Decodes the whole image, so that a damaged one is found now. Nearby rows often share an image."""
        return functools.lru_cache(maxsize=256)(lambda image: (read_image(image).size, image_digest(image)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSFT(WithImages, SFT):
    """Supervised fine-tuning on prompts with any number of images."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionPreference(WithImages, Preference):
    """Preference pairs whose prompt has any number of images. They are encoded once for both completions."""


def _is_given(images: object) -> bool:
    return not isinstance(images, str | list | tuple) or bool(images)


def _groups_by_image(dataset: Dataset) -> np.ndarray:
    """Examples that share an image, directly or through others, form a group. Those with none keep their prompt's."""
    assert dataset.groups is not None
    parents: dict[str, str] = {}

    def root(digest: str) -> str:
        while parents.setdefault(digest, digest) != digest:
            parents[digest] = parents[parents[digest]]
            digest = parents[digest]
        return digest

    firsts: dict[int, str] = {}
    for number, example in enumerate(dataset.examples):
        for image in example.info["images"]:
            parents[root(image["digest"])] = root(firsts.setdefault(number, image["digest"]))
    groups = np.array(dataset.groups)
    for number, digest in firsts.items():
        groups[number] = int(root(digest)[:15], 16)
    return groups
