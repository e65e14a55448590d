"""The images of a prompt: where a row gives them, and their markers in its text."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from trainer.data.chat.rows import Placeholder, Row
from trainer.data.chat.tokenizer import Message, Tokenizer
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encode
from trainer.data.example import Example, Tally
from trainer.data.images.packing import ImageInfo, token_images
from trainer.data.images.processors import IMAGE_TOKEN, ImageProcessor
from trainer.data.images.reading import ImageReference, image_digest, image_paths, image_references, read_image
from trainer.data.readers import Record
from trainer.errors import DataError, ModelError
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
    """Puts a row's images, from a column or from content parts, into its prompt.

    Attributes:
        processor: Scales an image, and gives the text that stands for it.
        folder: What image paths are relative to.
    """

    columns: ClassVar[tuple[str, ...]] = ("image", "images")

    processor: ImageProcessor
    folder: str | None = None

    def load_tokenizer(self, name: str | None, template: str | None, add_tokens: Sequence[str]) -> Tokenizer:
        """Loads a tokenizer that has the image's tokens. By default it and its chat template are the processor's."""
        name = name or self.processor.name
        if template is None and (file := hub.tokenizer_folder(name) / hub.PROCESSOR_TEMPLATE).exists():
            template = hub.read_json(file).get("chat_template")
        tokenizer = Tokenizer.load(name, chat_template=template, add_tokens=add_tokens)
        for token, number in self.processor.token_ids.items():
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

    def inspect(self, references: Iterable[ImageReference]) -> list[ImageInfo]:
        return [self._inspect(reference) for reference in references]

    def encode(self, record: Record, tally: Tally, encode_text: Encode) -> Iterable[Example]:
        """Gives the examples that `encode_text` makes of the record, each with its images under `info`."""
        if images := self.inspect(record.get("images")):
            tally.note(self.processor.describe())
        else:
            tally.count("have no 'image' or 'images', and are used as text alone")
        for example in encode_text(record, tally):
            if self.processor.image_token_id in example.tokens.get("labels", ()):
                raise self._stray_token()
            shown = self.shown_in(example.tokens["input_ids"], images)
            yield dataclasses.replace(example, info={**example.info, "images": shown})

    def shown_in(self, ids: Sequence[int] | np.ndarray, images: Sequence[ImageInfo]) -> list[ImageInfo]:
        """The images that these tokens hold. An example that ends at an earlier turn of a chat has only the first."""
        sizes = list(itertools.accumulate((image.size for image in token_images(self.processor, images)), initial=0))
        if (tokens := np.equal(ids, self.processor.image_token_id).sum()) not in sizes:
            raise self._stray_token()
        return list(images[: sizes.index(tokens)])

    def prompt(self, ids: Sequence[int], images: Sequence[ImageInfo]) -> TokenPrompt:
        """Tokens with all of their images, for a model to continue."""
        if len(self.shown_in(ids, images)) < len(images):
            raise DataError("the chat template leaves out an image.")
        return TokenPrompt(ids, token_images(self.processor, images), self.processor.image_token_id)

    def mark(self, row: Row) -> Row:
        """Puts a marker for each image into the prompt."""
        return with_markers(row, len(row.record.get("images")), self.processor.marker)

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """The expansion of each image's marker."""
        return list(map(self.placeholder, self.inspect(row.record.get("images"))))

    def placeholder(self, image: ImageInfo) -> Placeholder:
        width, height = image["size"]
        return Placeholder(text=self.processor.marker, expansion=self.processor.text((width, height)))

    def identify(self, dataset: Dataset) -> Dataset:
        """Makes the fingerprint and the held-out groups take account of the images."""
        return dataclasses.replace(dataset, groups=_groups_by_image(dataset), fingerprint=self._fingerprint(dataset))

    @functools.cached_property
    def _inspect(self) -> Callable[[ImageReference], ImageInfo]:
        """Decodes the whole image, so that a damaged one is found now. Nearby rows often share an image."""

        def inspect(image: ImageReference) -> ImageInfo:
            return ImageInfo(reference=image, digest=image_digest(image), size=list(read_image(image).size))

        return functools.lru_cache(maxsize=256)(inspect)

    def _stray_token(self) -> DataError:
        token = self.processor.image_token
        return DataError(f"{token!r} may stand only for one of the row's images, and not in an answer.")

    def _fingerprint(self, dataset: Dataset) -> str:
        """Hashes the pixels and not the paths, so a run can resume after its images have been moved."""
        contents = hashlib.sha256()
        for example in dataset.examples:
            for column in (*example.tokens.values(), *example.values.values()):
                contents.update(column.tobytes())
            contents.update(repr([example.size, *(image["digest"] for image in example.info["images"])]).encode())
            contents.update(example.info.get("row", "").encode())
        return files.digest(contents.hexdigest(), *self.processor.fingerprint)


def _with_image_column(record: Record, read_row: ReadRow) -> Record:
    """If the row has no image column, makes one from the images in its content parts."""
    if any(record.has(name) and _is_given(record.get(name)) for name in PromptImages.columns):
        return record
    return dataclasses.replace(
        record, values={**record.values, "images": images_in_parts(read_row(record, Tally()).messages)}
    )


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


def images_in_parts(messages: Iterable[Message]) -> list[Any]:
    """The images that the messages' content parts hold or name, in order. A bare marker gives none."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    images = [_image_in(part) for parts in contents for part in parts if is_image_part(part)]
    return [image for image in images if image is not None]


def without_images(message: Message) -> Message:
    """The message with a bare marker in the place of each part that holds an image."""
    if not isinstance(message.get("content"), list):
        return message
    return {**message, "content": [dict(_IMAGE_PART) if is_image_part(part) else part for part in message["content"]]}


def has_image(message: Message) -> bool:
    return isinstance(message.get("content"), list) and any(map(is_image_part, message["content"]))


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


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
    return (image.removeprefix("file://") or None) if isinstance(image, str) else image


def _is_part(item: object) -> bool:
    return is_image_part(item) or (isinstance(item, Mapping) and item.get("type") == "text" and "text" in item)


def _missing(markers: int, images: int) -> int:
    if markers not in (0, images):
        raise DataError(f"the prompt marks {markers} image(s), but column 'image' or 'images' gives {images}.")
    return images - markers


def _parts(message: Message, marker: str) -> Iterator[Mapping[str, Any]]:
    """A message's text and images in order, however they were written."""
    content = message.get("content")
    if not isinstance(content, list):
        content = [{"type": "text", "text": content}] if isinstance(content, str) else []
    elif message.get("role") == "tool" and not any(map(_is_part, content)):
        return  # A result can be any list.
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
