"""Finds the images that a record names or holds, and reads them as RGB."""

import base64
import hashlib
import io
import os
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from trainer.data.chat.messages import parse_json
from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.system import files

ImageReference = str | bytes
"""An image file's absolute path, or its contents, which may be a `data:` URL."""

MAX_PIXELS = 80_000_000
"""The largest image that is read. A file of a few kilobytes can claim a size that would fill the memory."""

_DATA_URL = "data:"
_THUMBNAIL_SIZE = 192
_MOST_EXACT_PIXELS = 64 * 64


def image_references(record: Record, folder: epath.PathLike | None = None) -> list[ImageReference]:
    """The images in the column `image` or `images`, in order. A record with neither has none.

    Args:
        record: Its images may be paths, bytes, `{"bytes": ..., "path": ...}` as in the hub's Parquet files, PIL images
            or uint8 arrays.
        folder: What paths are relative to, itself relative to the data file's folder.
    """
    given = {column: _listed(record.get(column), column) for column in ("image", "images") if record.has(column)}
    given = {column: values for column, values in given.items() if values}
    if len(given) > 1:
        raise DataError("columns 'image' and 'images' are both given. Keep one of them.")
    folder = os.path.expanduser(folder or ".")
    base = epath.Path(folder) if files.is_remote(folder) else (record.folder or epath.Path()) / folder
    return [_reference(value, column, base) for column, values in given.items() for value in values]


def image_paths(record: Record, folder: epath.PathLike | None = None) -> list[str]:
    """The files among a record's images."""
    return [reference for reference in image_references(record, folder) if isinstance(reference, str)]


def only_image(record: Record, folder: epath.PathLike | None) -> ImageReference:
    """The image of a record that must have exactly one."""
    references = image_references(record, folder)
    if not references:
        record.get("image")  # Its error lists the row's columns.
    if len(references) != 1:
        raise DataError(f"a row should have one image, not {len(references)}.")
    return references[0]


def read_image(reference: ImageReference) -> Image.Image:
    """Decodes an image, turns it upright and converts it to RGB. Transparent parts become white."""
    name, contents = _name(reference), _contents(reference)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(contents))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        return _upright_rgb(image)
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise DataError(f"{name} is not in an image format that can be read.") from None
    except Exception as error:  # Each of Pillow's decoders has its own errors.
        raise DataError(f"{name} can't be decoded: {error}") from None


def image_digest(reference: ImageReference) -> str:
    """Hashes an image file's contents, so every copy of it gets the same result."""
    return hashlib.sha256(_contents(reference)).hexdigest()[:24]


def as_text(reference: ImageReference) -> str:
    """The same reference as JSON data."""
    return reference if isinstance(reference, str) else as_data_url(reference)


def as_data_url(reference: ImageReference) -> str:
    """The image's file itself, for a host that may not have its path."""
    return _data_url("application/octet-stream", _contents(reference))


def thumbnail(reference: ImageReference) -> str:
    """A small copy of the image for a report, as a `data:` URL."""
    return small_copy(read_image(reference), _THUMBNAIL_SIZE)


def small_copy(image: Image.Image, side: int) -> str:
    """An RGB image as a `data:` URL, with no edge longer than `side`. A tiny one keeps its exact pixels."""
    if max(image.size) > side:
        image = image.copy()
        image.thumbnail((side, side))
    kind, contents = "png" if image.width * image.height <= _MOST_EXACT_PIXELS else "jpeg", io.BytesIO()
    image.save(contents, kind)
    return _data_url(f"image/{kind}", contents.getvalue())


def _data_url(kind: str, contents: bytes) -> str:
    return f"{_DATA_URL}{kind};base64,{base64.b64encode(contents).decode()}"


def _listed(value: Any, column: str) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "[]")):  # A list in a cell of a table.
        value = parse_json(value, f"column {column!r}")
    if isinstance(value, list | tuple):
        return list(value)
    return [] if isinstance(value, str) and not value.strip() else [value]  # An empty cell of a table.


def _reference(value: Any, column: str, folder: epath.Path) -> ImageReference:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str) and value.startswith(_DATA_URL):
        return _contents(value)
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        if path.startswith(("http://", "https://")):
            raise DataError(f"column {column!r} has the URL {path[:80]!r}. Save the image and give its path.")
        return str(files.absolute(path if files.is_remote(path) else folder / path))
    if isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.dtype == np.uint8):
        contents = io.BytesIO()
        try:
            image = Image.fromarray(value) if isinstance(value, np.ndarray) else value
            _upright_rgb(image).save(contents, "PNG", compress_level=1)
        except Exception as error:  # An image that was opened lazily is decoded only now.
            raise DataError(f"an image in column {column!r} can't be decoded: {error}") from None
        return contents.getvalue()
    raise DataError(f"column {column!r} should hold paths, bytes or images, but holds {reprlib.repr(value)}.")


def _name(reference: ImageReference) -> str:
    if isinstance(reference, bytes) or reference.startswith(_DATA_URL):
        return f"an image of {len(_contents(reference))} bytes"
    return f"the image {files.shown(reference)}"


def _contents(reference: ImageReference) -> bytes:
    if isinstance(reference, bytes):
        return reference
    if reference.startswith(_DATA_URL):
        try:
            return base64.b64decode(reference.partition(";base64,")[2])
        except ValueError as error:
            raise DataError(f"an image's data URL is not valid base64 ({error}).") from None
    try:
        return epath.Path(reference).read_bytes()
    except FileNotFoundError:
        raise DataError(
            f"{_name(reference)} doesn't exist. Paths are relative to image_folder, or else to the data file."
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(f"{_name(reference)} can't be read: {error}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535.0
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, and should lie in 0 to {white:g}.")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
