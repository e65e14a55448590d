"""The part of a chat pipeline that deals with the images of a prompt."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from trainer.data.chat.rows import Placeholder, Row
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encode
from trainer.data.example import Example, Tally
from trainer.data.images.markers import images_in_parts, with_markers
from trainer.data.images.pixels import WithTiles
from trainer.data.images.reading import ImageReference, image_digest, image_paths, image_references, read_image
from trainer.data.images.tiles import Size, Tiling
from trainer.data.layouts.batcher import Pack
from trainer.data.readers import Record
from trainer.errors import ConfigError, DataError, ModelError
from trainer.hf import hub
from trainer.sampling.prompt import TokenPrompt
from trainer.system import files

_PROCESSOR_TEMPLATE = "chat_template.json"

ReadRow = Callable[[Record, Tally], Row]
"""Reads a record's messages, whose content parts may hold its images."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptImages:
    """Puts a row's images, from a column or from content parts, into the prompt, and their pixels into the batch.

    A chat pipeline takes images by returning one of these as its `images`.

    Attributes:
        processor: The hub name or folder with the image processor's settings.
        tiling: Cuts an image into tiles, and gives the text that stands for them.
        folder: What image paths are relative to.
    """

    columns: ClassVar[tuple[str, ...]] = ("image", "images")

    processor: str
    tiling: Tiling
    folder: str | None

    @classmethod
    def load(
        cls, processor: str | None, *, folder: str | None, tile_size: int | None, image_size: int | None, split: bool
    ) -> Self:
        """Follows a checkpoint's processor, apart from the sizes that are given."""
        if processor is None:
            raise ConfigError("a pipeline with images needs model.pretrained, or a processor of its own.")
        tiling = Tiling.load(processor, tile_size=tile_size, image_size=image_size, split=split)
        return cls(processor=processor, tiling=tiling, folder=folder)

    def load_tokenizer(self, name: str | None, template: str | None, add_tokens: Sequence[str]) -> Tokenizer:
        """Loads a tokenizer that has the image's tokens. By default it and its chat template are the processor's."""
        name = name or self.processor
        if template is None and (file := hub.tokenizer_folder(name) / _PROCESSOR_TEMPLATE).exists():
            template = hub.read_json(file).get("chat_template")
        tokenizer = Tokenizer.load(name, chat_template=template, add_tokens=add_tokens)
        for token, number in self.tiling.token_ids.items():
            if tokenizer.encode_rendered(token) != [number]:
                raise ModelError(f"The tokenizer of {name} doesn't give {token!r} the model's id, {number}.")
        return tokenizer

    def paths(self, record: Record, read_row: ReadRow) -> list[str]:
        """The files among a row's images."""
        return image_paths(_with_image_column(record, read_row), self.folder)

    def with_references(self, record: Record, read_row: ReadRow) -> Record:
        """The record with its images listed under `images`, which the methods below expect."""
        references = image_references(_with_image_column(record, read_row), self.folder)
        return dataclasses.replace(record, values={**record.values, "image": None, "images": references})

    def encode(self, record: Record, tally: Tally, encode_text: Encode) -> Iterable[Example]:
        """Gives the examples that `encode_text` makes of the record, each with its images under `info`."""
        images = []
        for reference in record.get("images"):
            size, digest = self._inspect(reference)
            images.append({"reference": reference, "digest": digest, "tiles": self.tiling.count(size)})
        if images:
            tally.note(self.tiling.describe())
        else:
            tally.count("have no 'image' or 'images', and are used as text alone")
        tokens_so_far = [0, *itertools.accumulate(image["tiles"] * self.tiling.tokens_per_tile for image in images)]
        for example in encode_text(record, tally):
            tokens = int((example.tokens["input_ids"] == self.tiling.image_token_id).sum())
            if tokens not in tokens_so_far or self.tiling.image_token_id in example.tokens.get("labels", ()):
                raise self._stray_token()
            # An example that ends at an earlier turn of the chat has only the first images.
            yield dataclasses.replace(example, info={**example.info, "images": images[: tokens_so_far.index(tokens)]})

    def prompt(self, record: Record, ids: list[int]) -> Sequence[int]:
        """The ids of the record's prompt with its tiles, for a model to continue."""
        tiles = [tile for image in record.get("images") for tile in self.tiling.tiles(read_image(image))]
        is_image = np.equal(ids, self.tiling.image_token_id)
        if is_image.sum() != len(tiles) * self.tiling.tokens_per_tile:
            raise self._stray_token()
        return TokenPrompt(ids, np.stack(tiles), is_image) if tiles else ids

    def mark(self, row: Row) -> Row:
        """Puts a marker for each image into the prompt."""
        return with_markers(row, len(row.record.get("images")), self.tiling.marker)

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """The expansion of each image's marker."""
        sizes = [self._inspect(reference)[0] for reference in row.record.get("images")]
        return [Placeholder(text=self.tiling.marker, expansion=self.tiling.text(size)) for size in sizes]

    def identify(self, dataset: Dataset) -> Dataset:
        """Makes the fingerprint and the held-out groups take account of the images."""
        return dataclasses.replace(dataset, groups=_groups_by_image(dataset), fingerprint=self._fingerprint(dataset))

    def add_to(self, pack: Pack, examples: Iterable[Example] | None) -> Pack:
        """Wraps `pack` so that it adds the tiles. `examples` is None if they aren't known in advance."""
        counts = [(example.size, sum(image["tiles"] for image in example.info["images"])) for example in examples or ()]
        return WithTiles(pack=pack, tiling=self.tiling, sizes_and_tiles=np.array(counts) if counts else None)

    @functools.cached_property
    def _inspect(self) -> Callable[[ImageReference], tuple[Size, str]]:
        """Decodes the whole image, so that a damaged one is found now. Nearby rows often share an image."""
        return functools.lru_cache(maxsize=256)(lambda image: (read_image(image).size, image_digest(image)))

    def _stray_token(self) -> DataError:
        token = self.tiling.image_token
        return DataError(f"{token!r} may stand only for one of the row's images, and not in an answer.")

    def _fingerprint(self, dataset: Dataset) -> str:
        """Hashes the pixels and not the paths, so a run can resume after its images have been moved."""
        contents = hashlib.sha256()
        for example in dataset.examples:
            for column in (*example.tokens.values(), *example.values.values()):
                contents.update(column.tobytes())
            contents.update(repr([example.size, *(image["digest"] for image in example.info["images"])]).encode())
        return files.digest(contents.hexdigest(), self.tiling.image_size, self.tiling.source["resample"])


def _with_image_column(record: Record, read_row: ReadRow) -> Record:
    """If the row has no image column, makes one from the images in its content parts."""
    if any(record.has(name) and _is_given(record.get(name)) for name in PromptImages.columns):
        return record
    return dataclasses.replace(record, values={**record.values, "images": images_in_parts(read_row(record, Tally()))})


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
