"""How an image becomes square tiles, and the text that stands for them. It agrees with transformers' Idefics3."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from etils import epath
from PIL import Image

from trainer.errors import ConfigError, ModelError
from trainer.hf import hub

__all__ = ["IMAGE_TOKEN", "Tiling"]

IMAGE_TOKEN = "<image>"

_BORDER_TOKEN = "<fake_token_around_image>"
_LARGEST_DEFAULT_TILE = 256
_LARGEST_IMAGE_SIZE = 4096

Size = tuple[int, int]
"""Width and height."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """An image is scaled to `image_size`, then squeezed into one tile, after a grid of tiles if it is `split`.

    Attributes:
        token_size: The side, in pixels, of the square that becomes one token.
        source: The settings of the checkpoint's own image processor.
    """

    tile_size: int
    image_size: int
    split: bool
    token_size: int
    image_token_id: int
    source: Mapping[str, Any]

    @classmethod
    def load(cls, name: str, *, tile_size: int | None, image_size: int | None, split: bool) -> Self:
        """A checkpoint's tiling with these changes. What is None follows the checkpoint."""
        config = hub.read_json(hub.model_folder(name) / "config.json")
        if config.get("model_type") != "idefics3":
            raise ModelError(f"{name} is of type {config.get('model_type')!r}. Images need a model of type 'idefics3'.")
        # transformers' defaults, for what a checkpoint leaves out.
        source = {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}, "resample": 1}
        source |= hub.image_processor_config(name)
        own_image, own_tile = _longest_edge(source, "size"), _longest_edge(source, "max_image_size")
        if not source.get("do_resize", True):
            raise ModelError(f"The image processor of {name} sets do_resize=False, which is not implemented.")
        token_size = config.get("vision_config", {}).get("patch_size", 32) * config.get("scale_factor", 2)
        if tile_size is None:
            tile_size = max(min(own_tile, _LARGEST_DEFAULT_TILE) // token_size, 1) * token_size
        if tile_size < 1 or tile_size % token_size:
            raise ConfigError(f"tile_size must be a positive multiple of {token_size} for {name}, not {tile_size}.")
        if image_size is None:
            image_size = min(tile_size * own_image // own_tile, _LARGEST_IMAGE_SIZE)
        if not 1 <= image_size <= _LARGEST_IMAGE_SIZE:
            raise ConfigError(f"image_size must lie between 1 and {_LARGEST_IMAGE_SIZE}, not {image_size}.")
        return cls(
            tile_size=tile_size,
            image_size=image_size,
            split=split,
            token_size=token_size,
            image_token_id=config.get("image_token_id", 128257),
            source=source,
        )

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_size // self.token_size) ** 2

    def count(self, size: Size) -> int:
        """How many tiles an image of this size gives."""
        columns, rows = self._grid(size)
        return columns * rows + 1

    def text(self, size: Size) -> str:
        """What takes the place of the image's marker in a prompt."""
        columns, rows = self._grid(size)
        tile = IMAGE_TOKEN * self.tokens_per_tile
        lines = [
            "".join(f"{_BORDER_TOKEN}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{_BORDER_TOKEN}<global-img>{tile}{_BORDER_TOKEN}"

    def tiles(self, image: Image.Image) -> np.ndarray:
        """Bytes [count, tile_size, tile_size, 3]: the grid in reading order, then the whole image."""
        side, resample = self.tile_size, self.source["resample"]
        columns, rows = self._grid(image.size)
        image = image.resize(self._scaled(image.size), resample)
        if rows:
            image = image.resize((columns * side, rows * side), resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        parts = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return np.stack([np.asarray(part) for part in (*parts, image.resize((side, side), resample))])

    def describe(self) -> str:
        tile = f"{self.tile_size} pixels a side ({self.tokens_per_tile} tokens)"
        ours = f"is scaled to {self.image_size} pixels and split into tiles" if self.split else "becomes one tile"
        own_split = "on" if self.source.get("do_image_splitting", True) else "off"
        own_tile = _longest_edge(self.source, "max_image_size")
        return (
            f"Each image {ours} of {tile}; see tile_size and split_images. "
            f"The checkpoint's own tiles have {own_tile}, with splitting {own_split}."
        )

    def save(self, folder: epath.Path) -> None:
        """Writes the processor's settings, so that transformers prepares images as they were in training."""
        processor = {"processor_class": "Idefics3Processor"}
        changes = {
            "size": {"longest_edge": self.image_size},
            "max_image_size": {"longest_edge": self.tile_size},
            "do_image_splitting": self.split,
        }
        contents = {
            "preprocessor_config.json": {**self.source, **changes, **processor},
            "processor_config.json": {"image_seq_len": self.tokens_per_tile, **processor},
        }
        for name, content in contents.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _scaled(self, size: Size) -> Size:
        """The longer edge becomes `image_size`, and the other is rounded up to an even number."""
        width, height = _with_longer_edge(size, self.image_size)
        if size[0] >= size[1]:
            return width, max(height + height % 2, 1)
        return max(width + width % 2, 1), height

    def _grid(self, size: Size) -> tuple[int, int]:
        """The columns and rows of tiles besides the whole image: none, unless there would be several."""
        side, scaled = self.tile_size, self._scaled(size)
        stretched = _with_longer_edge(scaled, -(-max(scaled) // side) * side)
        columns, rows = (max(-(-edge // side), 1) for edge in stretched)
        return (columns, rows) if self.split and columns * rows > 1 else (0, 0)


def _with_longer_edge(size: Size, edge: int) -> Size:
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if ratio >= 1 else (int(edge * ratio), edge)


def _longest_edge(settings: Mapping[str, Any], name: str) -> int:
    if not isinstance(settings[name], Mapping) or not settings[name].get("longest_edge"):
        raise ModelError(f"The image processor sets {name}={settings[name]}. Only a longest_edge is implemented.")
    return settings[name]["longest_edge"]
