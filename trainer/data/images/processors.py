"""How each family scales an image, and the text that stands for it. Each agrees with transformers' PIL processor."""

import abc
import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from etils import epath
from PIL import Image

from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ConfigError, DataError, ModelError
from trainer.export.configs import copy_files
from trainer.hf import hub
from trainer.tokens.images import Grid

IMAGE_TOKEN = "<image>"
"""Marks an image in a row's text, whichever model reads it."""

Size = tuple[int, int]
"""Width and height."""
Json = Mapping[str, Any]

_OWN_FILE, _WHOLE_FILE = "preprocessor_config.json", "processor_config.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """A pipeline's fields of these names. What is None follows the checkpoint."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    tile_size: int | None = None
    image_size: int | None = None
    split_images: bool | None = None

    def __post_init__(self) -> None:
        for field in ("min_pixels", "max_pixels"):
            if (value := getattr(self, field)) is not None and value < 1:
                raise ConfigError(f"{field} must be at least 1, not {value}.")
        if self.max_pixels and self.max_pixels < (self.min_pixels or 0):
            raise ConfigError(f"min_pixels={self.min_pixels} is more than max_pixels={self.max_pixels}.")

    def allow(self, pixels: int) -> bool:
        return (self.min_pixels or 0) <= pixels <= (self.max_pixels or pixels)

    def refuse_tiles(self, name: str) -> None:
        for field in ("tile_size", "image_size", "split_images"):
            if getattr(self, field):
                raise ConfigError(f"{name} sees an image whole, so it takes no {field}. Use min_pixels and max_pixels.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageProcessor(abc.ABC):
    """What one checkpoint's processor does with an image.

    Attributes:
        name: The checkpoint.
        marker: What the chat template writes for an image.
        image_token: The token whose vector is replaced by one of the image's.
        token_ids: The id that the model expects for each special token in an image's `text`.
        token_size: The side of the square that becomes one token.
        source: The settings of the checkpoint's own image processor.
    """

    name: str
    marker: str
    image_token: str
    token_ids: Mapping[str, int]
    token_size: int
    source: Json

    @staticmethod
    def load(name: str, limits: Limits) -> "ImageProcessor":
        config = hub.read_json(hub.model_folder(name) / "config.json")
        if (kind := config.get("model_type", "")) not in _READERS:
            raise ModelError(
                f"{name} is of type {kind!r}, and images are implemented only for {', '.join(_READERS)}. To train "
                "on text alone, use trainer.models.Decoder with trainer.data.SFT or Preference."
            )
        source = hub.image_processor_config(name)
        if not source.get("do_resize", True):
            raise ModelError(f"The image processor of {name} sets do_resize=False, which is not implemented.")
        return _READERS[kind](name, config, source, limits)

    @property
    def image_token_id(self) -> int:
        return self.token_ids[self.image_token]

    @property
    @abc.abstractmethod
    def largest_part(self) -> int:
        """The most tokens that the encoder sees at once."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> tuple[object, ...]:
        """What decides an image's pixels, apart from the number of its tokens."""

    @abc.abstractmethod
    def grids(self, size: Size) -> list[Grid]:
        """The parts of an image of this size."""

    @abc.abstractmethod
    def text(self, size: Size) -> str:
        """What takes the place of the image's marker in a prompt."""

    @abc.abstractmethod
    def describe(self) -> str: ...

    def squares(self, image: Image.Image) -> np.ndarray:
        """Bytes `[tokens, token_size, token_size, 3]`, in the order of the tokens."""
        side, squares = self.token_size, []
        for part in self._parts(image):
            rows = np.asarray(part).reshape(part.height // side, side, part.width // side, side, 3)
            squares.append(rows.swapaxes(1, 2).reshape(-1, side, side, 3))
        return np.concatenate(squares)

    def save(self, folder: epath.Path) -> None:
        """Writes the processor's settings, so that transformers prepares images as they were in training."""
        copy_files(hub.model_folder(self.name), ["*processor_config.json"], folder)
        of_images, of_whole = self._changes()
        if not of_images:
            return
        images, whole = {**self.source, **of_images}, folder / _WHOLE_FILE
        contents = {_OWN_FILE: images}
        if of_whole or whole.exists():
            settings = (json.loads(whole.read_text(encoding="utf-8")) if whole.exists() else {}) | dict(of_whole)
            contents[_WHOLE_FILE] = settings | ({"image_processor": images} if "image_processor" in settings else {})
        for name, content in contents.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _parts(self, image: Image.Image) -> Sequence[Image.Image]:
        ((rows, columns),) = self.grids(image.size)
        return [image.resize((columns * self.token_size, rows * self.token_size), self.source["resample"])]

    def _changes(self) -> tuple[Json, Json]:
        """The settings that the limits decide: those of the image processor, and those of the whole processor."""
        return {}, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Qwen(ImageProcessor):
    """An image keeps its size in whole tokens, unless that is outside the limits on its area."""

    min_pixels: int
    max_pixels: int

    _START, _IMAGE, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    _MOST_ELONGATION = 200

    @classmethod
    def read(cls, name: str, config: Json, source: Json, limits: Limits) -> Self:
        limits.refuse_tiles(name)
        source = {"patch_size": 14, "merge_size": 2, "resample": 3, **source}
        size = source.get("size") or {}
        least = source.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 56**2
        most = source.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or 1280 * 28**2
        most = limits.max_pixels or max(most, limits.min_pixels or 0)
        first = 248_053 if config["model_type"].startswith("qwen3_5") else 151_652
        ids = {
            cls._START: config.get("vision_start_token_id", first),
            cls._END: config.get("vision_end_token_id", first + 1),
            cls._IMAGE: config.get("image_token_id", first + 3),
        }
        return cls(
            name=name,
            marker=cls._START + cls._IMAGE + cls._END,
            image_token=cls._IMAGE,
            token_ids=ids,
            token_size=source["patch_size"] * source["merge_size"],
            source=source,
            min_pixels=limits.min_pixels or min(least, most),
            max_pixels=most,
        )

    @property
    def largest_part(self) -> int:
        # A side is rounded up if the image is enlarged, and is never rounded down to nothing.
        least, most = (math.ceil(pixels / self.token_size**2) for pixels in (self.min_pixels, self.max_pixels))
        longest_side = math.ceil(math.sqrt(self._MOST_ELONGATION * most))
        return max(most, longest_side, least + longest_side + math.isqrt(least) + 2)

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return self.min_pixels, self.max_pixels, self.source["resample"]

    def grids(self, size: Size) -> list[Grid]:
        if max(size) > self._MOST_ELONGATION * min(size):
            raise DataError(f"an image of {size[0]} by {size[1]} pixels is too narrow for {self.name}.")
        side, area = self.token_size, size[0] * size[1]
        columns, rows = (round(edge / side) for edge in size)
        if rows * columns * side**2 > self.max_pixels:
            shrinking = math.sqrt(area / self.max_pixels)
            columns, rows = (max(1, math.floor(edge / shrinking / side)) for edge in size)
        elif rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            columns, rows = (math.ceil(edge * growth / side) for edge in size)
        return [(rows, columns)]

    def text(self, size: Size) -> str:
        return self._START + self._IMAGE * math.prod(self.grids(size)[0]) + self._END

    def describe(self) -> str:
        return (
            f"An image is scaled to between min_pixels={self.min_pixels:,} and max_pixels={self.max_pixels:,}, and "
            f"has a token for every {self.token_size} by {self.token_size} of them."
        )

    def _changes(self) -> tuple[Json, Json]:
        areas = {"min_pixels": self.min_pixels, "max_pixels": self.max_pixels}
        size = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}  # These too are areas.
        return {"size": size} | {name: area for name, area in areas.items() if self.source.get(name)}, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gemma4(ImageProcessor):
    """An image is scaled, up or down, to nearly `budget` tokens."""

    budget: int
    frame: tuple[str, str]

    _BUDGETS = (70, 140, 280, 560, 1120)

    @classmethod
    def read(cls, name: str, config: Json, source: Json, limits: Limits) -> Self:
        limits.refuse_tiles(name)
        source = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280, "resample": 3, **source}
        side = source["patch_size"] * source["pooling_kernel_size"]
        if not (budgets := [budget for budget in cls._BUDGETS if limits.allow(budget * side**2)]):
            areas = ", ".join(f"{budget * side**2:,}" for budget in cls._BUDGETS)
            raise ConfigError(f"min_pixels and max_pixels must allow one of the areas that {name} takes: {areas}.")
        defaults = {"boi_token_id": 255_999, "image_token_id": 258_880, "eoi_token_id": 258_882}
        ids = [config.get(key, default) for key, default in defaults.items()]
        begin, image, end = tokens = Tokenizer.load(name).hf.convert_ids_to_tokens(ids)
        if None in tokens:
            raise ModelError(f"The tokenizer of {name} lacks the id {ids[tokens.index(None)]}, which an image needs.")
        return cls(
            name=name,
            marker=image,
            image_token=image,
            token_ids=dict(zip(tokens, ids, strict=True)),
            token_size=side,
            source=source,
            budget=min(budgets, key=lambda budget: abs(budget - source["max_soft_tokens"])),
            frame=(begin, end),
        )

    @property
    def largest_part(self) -> int:
        return self.budget

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return self.budget, self.source["resample"]

    def grids(self, size: Size) -> list[Grid]:
        growth = math.sqrt(self.budget * self.token_size**2 / (size[0] * size[1]))
        columns, rows = (math.floor(growth * edge / self.token_size) for edge in size)
        if rows and columns:
            return [(rows, columns)]
        longer = min(max(size) // min(size), self.budget)
        return [(longer, 1) if rows else (1, longer)]

    def text(self, size: Size) -> str:
        return (self.image_token * math.prod(self.grids(size)[0])).join(self.frame)

    def describe(self) -> str:
        pixels = self.budget * self.token_size**2
        return f"An image is scaled to at most {pixels:,} pixels ({self.budget} tokens); see min_pixels and max_pixels."

    def _changes(self) -> tuple[Json, Json]:
        if self.budget == self.source["max_soft_tokens"]:
            return {}, {}
        lengths = {"image_seq_length": self.budget}
        return {"max_soft_tokens": self.budget} | (lengths if lengths.keys() <= self.source.keys() else {}), lengths


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tiles(ImageProcessor):
    """The encoder sees squares of `tile_size` pixels."""

    tile_size: int

    @property
    def largest_part(self) -> int:
        return (self.tile_size // self.token_size) ** 2

    @property
    def _tile(self) -> Grid:
        return self.tile_size // self.token_size, self.tile_size // self.token_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gemma3(_Tiles):
    """An image is squeezed into one tile, whose size the encoder's learned positions decide."""

    _START, _IMAGE, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"

    @classmethod
    def read(cls, name: str, config: Json, source: Json, limits: Limits) -> Self:
        # transformers' defaults, for what a checkpoint leaves out.
        source = {"size": {"height": 224, "width": 224}, "resample": 2, **source}
        side, tokens = config.get("vision_config", {}).get("image_size", 224), config.get("mm_tokens_per_image", 256)
        ids = {
            cls._START: config.get("boi_token_index", 255_999),
            cls._END: config.get("eoi_token_index", 256_000),
            cls._IMAGE: config.get("image_token_index", 262_144),
        }
        if source.get("do_pan_and_scan"):
            raise ModelError(f"The image processor of {name} sets do_pan_and_scan=True, which is not implemented.")
        if source["size"] not in (side, {"height": side, "width": side}):
            raise ModelError(f"The image processor of {name} sets size={source['size']}, but its encoder takes {side}.")
        if limits.split_images:
            raise ConfigError(f"split_images would need pan and scan for {name}, which is not implemented.")
        for field in ("tile_size", "image_size"):
            if (value := getattr(limits, field)) not in (None, side):
                raise ConfigError(f"{field} is {value}, but {name} takes only images of {side} pixels. Leave it unset.")
        if not limits.allow(side**2):
            raise ConfigError(f"{name} takes only images of {side**2:,} pixels. Leave min_pixels and max_pixels unset.")
        return cls(
            name=name,
            marker=cls._START,
            image_token=cls._IMAGE,
            token_ids=ids,
            token_size=side // math.isqrt(tokens),
            source=source,
            tile_size=side,
        )

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return self.tile_size, self.source["resample"]

    def grids(self, size: Size) -> list[Grid]:
        return [self._tile]

    def text(self, size: Size) -> str:
        return f"\n\n{self._START}{self._IMAGE * self.largest_part}{self._END}\n\n"

    def describe(self) -> str:
        return f"Each image becomes one tile of {self.tile_size} pixels a side ({self.largest_part} tokens)."


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Idefics3(_Tiles):
    """An image is scaled to `image_size`, then squeezed into one tile, after a grid of tiles if it is `split`."""

    image_size: int
    split: bool

    _BORDER = "<fake_token_around_image>"
    _LARGEST_SIZE = 4096

    @classmethod
    def read(cls, name: str, config: Json, source: Json, limits: Limits) -> Self:
        # transformers' defaults, for what a checkpoint leaves out.
        source = {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}, "resample": 1, **source}
        own_image, own_tile = _longest_edge(source, "size"), _longest_edge(source, "max_image_size")
        side = config.get("vision_config", {}).get("patch_size", 32) * config.get("scale_factor", 2)
        tile, image, most = limits.tile_size, limits.image_size, limits.max_pixels
        if tile is None:
            tile = max(min(own_tile, math.isqrt(most or own_tile**2)) // side, 1) * side
        if not 0 < tile <= cls._LARGEST_SIZE or tile % side:
            raise ConfigError(f"tile_size must be a multiple of {side} up to {cls._LARGEST_SIZE}, not {tile}.")
        if not limits.allow(tile**2):
            raise ConfigError(f"min_pixels and max_pixels must allow a tile of {name}, which has {tile**2:,} pixels.")
        if image is None:
            image = min(tile * own_image // own_tile, cls._LARGEST_SIZE)
        if not 1 <= image <= cls._LARGEST_SIZE:
            raise ConfigError(f"image_size must lie between 1 and {cls._LARGEST_SIZE}, not {image}.")
        split = source.get("do_image_splitting", True) if limits.split_images is None else limits.split_images
        if most and split:  # A square image has the most tiles, and is shown whole too.
            along_a_side = math.isqrt(most // tile**2 - 1)
            image, split = (min(image, along_a_side * tile), True) if along_a_side > 1 else (image, False)
        return cls(
            name=name,
            marker=IMAGE_TOKEN,
            image_token=IMAGE_TOKEN,
            token_ids={IMAGE_TOKEN: config.get("image_token_id", 128257)},
            token_size=side,
            source=source,
            tile_size=tile,
            image_size=image,
            split=split,
        )

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return self.image_size, self.source["resample"]

    def grids(self, size: Size) -> list[Grid]:
        return [self._tile] * (math.prod(self._split(size)) + 1)

    def text(self, size: Size) -> str:
        columns, rows = self._split(size)
        tile = IMAGE_TOKEN * self.largest_part
        lines = [
            "".join(f"{self._BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{self._BORDER}<global-img>{tile}{self._BORDER}"

    def describe(self) -> str:
        most = len(self.grids((1, 1)))
        tiles = f"up to {most} tiles" if most > 1 else "one tile"
        return (
            f"Each image becomes {tiles} of {self.tile_size} pixels a side ({most * self.largest_part:,} tokens); "
            "see max_pixels."
        )

    def _parts(self, image: Image.Image) -> Sequence[Image.Image]:
        """The tiles in reading order, then the whole image."""
        side, resample = self.tile_size, self.source["resample"]
        columns, rows = self._split(image.size)
        image = image.resize(self._scaled(image.size), resample)
        if rows:
            image = image.resize((columns * side, rows * side), resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, image.resize((side, side), resample)]

    def _changes(self) -> tuple[Json, Json]:
        processor = {"processor_class": "Idefics3Processor"}
        sizes = {"size": {"longest_edge": self.image_size}, "max_image_size": {"longest_edge": self.tile_size}}
        return {**sizes, "do_image_splitting": self.split, **processor}, {
            "image_seq_len": self.largest_part,
            **processor,
        }

    def _scaled(self, size: Size) -> Size:
        """The longer edge becomes `image_size`, and the other is rounded up to an even number."""
        width, height = _with_longer_edge(size, self.image_size)
        if size[0] >= size[1]:
            return width, max(height + height % 2, 1)
        return max(width + width % 2, 1), height

    def _split(self, size: Size) -> tuple[int, int]:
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


_READERS: Mapping[str, Callable[[str, Json, Json, Limits], ImageProcessor]] = {
    "gemma3": _Gemma3.read,
    "gemma4": _Gemma4.read,
    "idefics3": _Idefics3.read,
    **dict.fromkeys(["qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], _Qwen.read),
}
