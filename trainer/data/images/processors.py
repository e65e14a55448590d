"""How an image becomes square tiles, and the text that stands for them. Each kind agrees with transformers."""

import abc
import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from etils import epath
from PIL import Image

from trainer.errors import ConfigError, ModelError
from trainer.export.configs import copy_files
from trainer.hf import hub

IMAGE_TOKEN = "<image>"
"""Marks an image in a row's text, whichever model reads it."""

_BORDER_TOKEN = "<fake_token_around_image>"
_LARGEST_IMAGE_SIZE = 4096

Size = tuple[int, int]
"""Width and height."""
Json = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling(abc.ABC):
    """What one family's processor does with an image.

    Attributes:
        tile_size: The side, in pixels, of the squares that the encoder sees.
        image_size: The longer edge that an image is scaled to first.
        token_size: The side of the square that becomes one token.
        token_ids: The id that the model expects for each special token in an image's `text`.
        source: The settings of the checkpoint's own image processor.
    """

    marker: ClassVar[str]
    """What the chat template writes for an image."""
    image_token: ClassVar[str]
    """The token whose vector is replaced by one of the image's."""

    tile_size: int
    image_size: int
    token_size: int
    token_ids: Mapping[str, int]
    source: Mapping[str, Any]

    @staticmethod
    def load(name: str, *, tile_size: int | None, image_size: int | None, split: bool) -> "Tiling":
        """A checkpoint's tiling with these changes. What is None follows the checkpoint."""
        config = hub.read_json(hub.model_folder(name) / "config.json")
        if (kind := config.get("model_type", "")) not in _READERS:
            raise ModelError(
                f"{name} is of type {kind!r}, and images are implemented only for {' and '.join(_READERS)}. To train "
                "on text alone, use trainer.models.Decoder with trainer.data.SFT or Preference."
            )
        source = hub.image_processor_config(name)
        if not source.get("do_resize", True):
            raise ModelError(f"The image processor of {name} sets do_resize=False, which is not implemented.")
        return _READERS[kind](name, config, source, tile_size, image_size, split)

    @property
    def image_token_id(self) -> int:
        return self.token_ids[self.image_token]

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_size // self.token_size) ** 2

    @abc.abstractmethod
    def count(self, size: Size) -> int:
        """How many tiles an image of this size gives."""

    @abc.abstractmethod
    def text(self, size: Size) -> str:
        """What takes the place of the image's marker in a prompt."""

    @abc.abstractmethod
    def tiles(self, image: Image.Image) -> np.ndarray:
        """Bytes [count, tile_size, tile_size, 3], in the order of their tokens."""

    @abc.abstractmethod
    def describe(self) -> str: ...

    @abc.abstractmethod
    def save(self, folder: epath.Path) -> None:
        """Writes the processor's settings, so that transformers prepares images as they were in training."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gemma3(Tiling):
    """An image is squeezed into one tile, whose size the encoder's learned positions decide."""

    marker = "<start_of_image>"
    image_token = "<image_soft_token>"
    closing_token: ClassVar[str] = "<end_of_image>"

    name: str

    @classmethod
    def read(
        cls, name: str, config: Json, source: Json, tile_size: int | None, image_size: int | None, split: bool
    ) -> Self:
        # transformers' defaults, for what a checkpoint leaves out.
        source = {"size": {"height": 224, "width": 224}, "resample": 2, **source}
        side, tokens = config.get("vision_config", {}).get("image_size", 224), config.get("mm_tokens_per_image", 256)
        ids = {
            cls.marker: config.get("boi_token_index", 255_999),
            cls.closing_token: config.get("eoi_token_index", 256_000),
            cls.image_token: config.get("image_token_index", 262_144),
        }
        if source.get("do_pan_and_scan"):
            raise ModelError(f"The image processor of {name} sets do_pan_and_scan=True, which is not implemented.")
        if source["size"] not in (side, {"height": side, "width": side}):
            raise ModelError(f"The image processor of {name} sets size={source['size']}, but its encoder takes {side}.")
        if split:
            raise ConfigError(f"split_images would need pan and scan for {name}, which is not implemented.")
        for field, value in {"tile_size": tile_size, "image_size": image_size}.items():
            if value not in (None, side):
                raise ConfigError(f"{field} is {value}, but {name} takes only images of {side} pixels. Leave it unset.")
        token_size = side // math.isqrt(tokens)
        return cls(tile_size=side, image_size=side, token_size=token_size, token_ids=ids, source=source, name=name)

    def count(self, size: Size) -> int:
        return 1

    def text(self, size: Size) -> str:
        return f"\n\n{self.marker}{self.image_token * self.tokens_per_tile}{self.closing_token}\n\n"

    def tiles(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize((self.tile_size, self.tile_size), self.source["resample"]))[None]

    def describe(self) -> str:
        return f"Each image becomes one tile of {self.tile_size} pixels a side ({self.tokens_per_tile} tokens)."

    def save(self, folder: epath.Path) -> None:
        copy_files(hub.model_folder(self.name), ["*processor_config.json"], folder)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Idefics3(Tiling):
    """An image is scaled to `image_size`, then squeezed into one tile, after a grid of tiles if it is `split`."""

    marker = image_token = IMAGE_TOKEN

    split: bool

    @classmethod
    def read(
        cls, name: str, config: Json, source: Json, tile_size: int | None, image_size: int | None, split: bool
    ) -> Self:
        # transformers' defaults, for what a checkpoint leaves out.
        source = {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}, "resample": 1, **source}
        own_image, own_tile = _longest_edge(source, "size"), _longest_edge(source, "max_image_size")
        token_size = config.get("vision_config", {}).get("patch_size", 32) * config.get("scale_factor", 2)
        if tile_size is None:
            tile_size = max(own_tile // token_size, 1) * token_size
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
            token_ids={IMAGE_TOKEN: config.get("image_token_id", 128257)},
            source=source,
        )

    def count(self, size: Size) -> int:
        columns, rows = self._grid(size)
        return columns * rows + 1

    def text(self, size: Size) -> str:
        columns, rows = self._grid(size)
        tile = IMAGE_TOKEN * self.tokens_per_tile
        lines = [
            "".join(f"{_BORDER_TOKEN}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{_BORDER_TOKEN}<global-img>{tile}{_BORDER_TOKEN}"

    def tiles(self, image: Image.Image) -> np.ndarray:
        """The grid in reading order, then the whole image."""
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


_READERS: Mapping[str, Callable[..., Tiling]] = {"gemma3": _Gemma3.read, "idefics3": _Idefics3.read}
