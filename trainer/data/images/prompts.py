"""The images of a prompt: their markers in its text, and their pixels in the batch.

| Array | Meaning |
|---|---|
| `tiles` | uint8 [R, T, S, S, 3]: the tiles of a row's distinct images, then empty slots |
| `feature_ids` | int32 [R, W]: 0 for text, or k + 1 for the kth of the tokens that the row's tiles become |
"""

import base64
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from trainer.data.chat.rows import Placeholder, Row
from trainer.data.chat.tokenizer import Message, Tokenizer
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encode
from trainer.data.example import Example, Tally
from trainer.data.images.processors import IMAGE_TOKEN, Size, Tiling
from trainer.data.images.reading import ImageReference, image_digest, image_paths, image_references, read_image
from trainer.data.layouts.batcher import Batcher, Pack
from trainer.data.layouts.rows import Arrays, Rows
from trainer.data.readers import Record
from trainer.errors import ConfigError, DataError, ModelError
from trainer.hf import hub
from trainer.sampling.prompt import TokenPrompt
from trainer.system import files

ReadRow = Callable[[Record, Tally], Row]
"""Reads a record's messages, whose content parts may hold its images."""
_IMAGE_PART = {"type": "image"}
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "bytes")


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
        if template is None and (file := hub.tokenizer_folder(name) / hub.PROCESSOR_TEMPLATE).exists():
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

    def add_to(self, batcher: Batcher, examples: Iterable[Example] | None) -> Batcher:
        """Makes the batcher add the tiles and tell images apart. `examples` is None if they aren't known in advance."""
        pieces = (piece for example in examples or () for piece in example.pieces())
        counts = [(piece.size, sum(image["tiles"] for image in piece.info["images"])) for piece in pieces]
        pack = WithTiles(pack=batcher.pack, tiling=self.tiling, sizes_and_tiles=np.array(counts) if counts else None)
        return dataclasses.replace(batcher, pack=pack, identify=functools.partial(_identities, self.tiling))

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


def _identities(tiling: Tiling, example: Example) -> np.ndarray:
    """The example's ids, with a negative number from its image's hash in the place of each token of an image."""
    ids, images = example.tokens["input_ids"].astype(np.int64), example.info["images"]
    counts = [image["tiles"] * tiling.tokens_per_tile for image in images]
    ids[ids == tiling.image_token_id] = np.repeat([-1 - int(image["digest"][:15], 16) for image in images], counts)
    return ids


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


def images_in_parts(row: Row) -> list[Any]:
    """The images that the prompt's content parts hold or name, in order. A bare marker gives none."""
    contents = [message["content"] for message in row.messages if isinstance(message.get("content"), list)]
    parts = [part for parts in contents for part in parts if isinstance(part, Mapping)]
    images = [_image_in(part) for part in parts if part.get("type") in _IMAGE_TYPES]
    return [image for image in images if image is not None]


def with_markers(row: Row, images: int, marker: str = IMAGE_TOKEN) -> Row:
    """A row marks an image by "<image>" or the model's own `marker` in text, or by a part of type "image".

    A prompt that marks none gets all its images before its text.
    """
    for completion in row.completions:
        answers = [{"content": completion}] if isinstance(completion, str) else completion
        if any(_IMAGE_PART in _parts(answer, marker) for answer in answers):
            raise DataError(f"a completion holds an image or {IMAGE_TOKEN!r}. Images belong in the prompt.")
    if isinstance(row.prompt, str):
        prompt = row.prompt.replace(IMAGE_TOKEN, marker)
        return dataclasses.replace(row, prompt=marker * _missing(prompt.count(marker), images) + prompt)
    contents = [list(_parts(message, marker)) for message in row.prompt]
    if missing := _missing(sum(parts.count(_IMAGE_PART) for parts in contents), images):
        roles = [message["role"] for message in row.prompt]
        if "user" not in roles:
            raise DataError("the row has an image, but no message by the user to put it in.")
        contents[roles.index("user")][:0] = [_IMAGE_PART] * missing
    messages = [
        {**message, "content": parts} if _IMAGE_PART in parts else message
        for message, parts in zip(row.prompt, contents, strict=True)
    ]
    return dataclasses.replace(row, prompt=tuple(messages))


def _image_in(part: Mapping[str, Any]) -> Any:
    image = next((part[field] for field in _IMAGE_FIELDS if part.get(field) is not None), None)
    if isinstance(image, Mapping) and image.get("url"):
        image = image["url"]
    if not isinstance(image, str):
        return image
    if not image.startswith("data:"):
        return image.removeprefix("file://") or None
    try:
        return base64.b64decode(image.partition(";base64,")[2])
    except ValueError as error:
        raise DataError(f"an image's data URL is not valid base64 ({error}).") from None


def _missing(markers: int, images: int) -> int:
    if markers not in (0, images):
        raise DataError(f"the prompt marks {markers} image(s), but column 'image' or 'images' gives {images}.")
    return images - markers


def _parts(message: Message, marker: str) -> Iterator[Mapping[str, Any]]:
    """A message's text and images in order, however they were written."""
    content = message.get("content")
    if not isinstance(content, list):
        content = [{"type": "text", "text": content}] if isinstance(content, str) else []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _IMAGE_TYPES:
            yield _IMAGE_PART
        elif kind == "text" and isinstance(part.get("text"), str):
            for number, text in enumerate(part["text"].replace(IMAGE_TOKEN, marker).split(marker)):
                if number:
                    yield _IMAGE_PART
                if text:
                    yield {"type": "text", "text": text}
        else:
            raise DataError(f"a message has a part of type {kind!r}; it should be an 'image', or a 'text' with text.")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WithTiles:
    """Wraps a layout's `pack`. An example's `info["images"]` has the `reference` and `digest` of each of its images.

    Attributes:
        pack: Lays out the tokens.
        tiling: Cuts an image into tiles.
        sizes_and_tiles: `[N, 2]`, the tokens and the tiles of every example, if they are known in advance.
    """

    pack: Pack
    tiling: Tiling
    sizes_and_tiles: np.ndarray | None

    def __call__(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        arrays = self.pack(rows, width, slots, like)
        side, per_tile = self.tiling.tile_size, self.tiling.tokens_per_tile
        tiles = np.zeros(
            (len(rows), self._most_tiles(width, slots, is_tree="reach" in arrays), side, side, 3), np.uint8
        )
        feature_ids = np.zeros((len(rows), width), np.int32)
        for row, examples in enumerate(rows):
            known: dict[str, range] = {}
            used = 0
            for slot, example in enumerate(examples, 1):
                features: list[int] = []
                for image in example.info["images"]:
                    if image["digest"] not in known:
                        pixels = self._read(image["reference"], image["digest"])
                        tiles[row, used : used + len(pixels)] = pixels
                        known[image["digest"]] = range(used * per_tile + 1, (used + len(pixels)) * per_tile + 1)
                        used += len(pixels)
                    features += known[image["digest"]]
                is_image = (arrays["input_ids"][row] == self.tiling.image_token_id) & (
                    arrays["segment_ids"][row] == slot
                )
                # In a tree, the first ones may lie in an earlier example.
                feature_ids[row, is_image] = features[len(features) - is_image.sum() :]
        return {**arrays, "tiles": tiles, "feature_ids": feature_ids}

    def _read(self, reference: ImageReference, digest: str) -> np.ndarray:
        if isinstance(reference, str) and image_digest(reference) != digest:
            raise DataError(f"the image {reference} has changed since the run started.")
        return self.tiling.tiles(read_image(reference))

    def _most_tiles(self, width: int, slots: int, *, is_tree: bool) -> int:
        """The most tiles that a row can need. Both its number of examples and its width set a limit."""
        if self.sizes_and_tiles is None:
            return max(1, width // self.tiling.tokens_per_tile)
        sizes, counts = self.sizes_and_tiles[self.sizes_and_tiles[:, 0] <= width].T
        fitting = width // self.tiling.tokens_per_tile if is_tree else (width * counts // sizes).max(initial=0)
        return max(1, min(slots * counts.max(initial=0), fitting))
