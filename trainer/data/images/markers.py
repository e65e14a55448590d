"""Gives a prompt one marker for each of its row's images."""

import base64
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.data.chat.rows import Row
from trainer.data.chat.tokenizer import Message
from trainer.data.images.tiles import IMAGE_TOKEN
from trainer.errors import DataError

__all__ = ["images_in_parts", "with_markers"]

_IMAGE_PART = {"type": "image"}
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "bytes")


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
