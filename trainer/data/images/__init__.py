"""Reads images, and turns them into tiles or codes."""

from trainer.data.images.reading import (
    MAX_PIXELS,
    ImageReference,
    image_digest,
    image_paths,
    image_references,
    read_image,
)

__all__ = ["MAX_PIXELS", "ImageReference", "image_digest", "image_paths", "image_references", "read_image"]
