"""Images as the attachments of a prompt."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from etils import epath

from trainer.data.chat.attachments import Attachments
from trainer.data.chat.rows import Placeholder, Row
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encode
from trainer.data.example import Example, Tally
from trainer.data.images.markers import images_in_parts, with_markers
from trainer.data.images.pixels import WithTiles
from trainer.data.images.reading import ImageReference, image_digest, image_paths, image_references, read_image
from trainer.data.images.tiles import Size, Tiling
from trainer.data.layouts.batcher import Pack
from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.sampling.prompt import TokenPrompt
from trainer.system import files


@dataclasses.dataclass(frozen=True)
class PromptImages(Attachments):
    """Puts a row's images, from a column or from content parts, into the prompt, and their pixels into the batch.

    Attributes:
        tiling: Cuts an image into tiles, and gives the text that stands for them.
        folder: What image paths are relative to.
        read_row: Reads a record's messages, whose content parts may hold the images.
    """

    tiling: Tiling
    folder: str | None
    read_row: Callable[[Record, Tally], Row]

    columns = ("image", "images")

    def paths(self, record: Record) -> list[str]:
        """The files among a row's images."""
        return image_paths(self._with_image_column(record), self.folder)

    def encode(self, record: Record, tally: Tally, encode_text: Encode) -> Iterable[Example]:
        record, images = self._with_references(record), []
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
            if tokens not in tokens_so_far or self.tiling.image_token_id in example.tokens["labels"]:
                raise self._stray_token()
            # An example that ends at an earlier turn of the chat has only the first images.
            yield dataclasses.replace(example, info={**example.info, "images": images[: tokens_so_far.index(tokens)]})

    def prompt(
        self,
        record: Record,
        tally: Tally,
        read_row: Callable[[Record, Tally], Row],
        prompt_ids: Callable[[Row, Tally], list[int]],
    ) -> Sequence[int]:
        row = read_row(dataclasses.replace(self, read_row=read_row)._with_references(record), tally)
        ids = prompt_ids(row, tally)
        tiles = [tile for image in row.record.get("images") for tile in self.tiling.tiles(read_image(image))]
        is_image = np.equal(ids, self.tiling.image_token_id)
        if is_image.sum() != len(tiles) * self.tiling.tokens_per_tile:
            raise self._stray_token()
        return TokenPrompt(ids, np.stack(tiles), is_image) if tiles else ids

    def mark(self, row: Row) -> Row:
        return with_markers(row, len(row.record.get("images")), self.tiling.marker)

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """The expansion of each image's marker."""
        sizes = [self._inspect(reference)[0] for reference in row.record.get("images")]
        return [Placeholder(text=self.tiling.marker, expansion=self.tiling.text(size)) for size in sizes]

    def identify(self, dataset: Dataset) -> Dataset:
        return dataclasses.replace(dataset, groups=_groups_by_image(dataset), fingerprint=self._fingerprint(dataset))

    def add_to(self, pack: Pack, examples: Iterable[Example] | None) -> Pack:
        counts = [(each.size, sum(image["tiles"] for image in each.info["images"])) for each in examples or ()]
        return WithTiles(pack=pack, tiling=self.tiling, sizes_and_tiles=np.array(counts) if counts else None)

    def export(self, folder: epath.Path) -> None:
        self.tiling.save(folder)

    @functools.cached_property
    def _inspect(self) -> Callable[[ImageReference], tuple[Size, str]]:
        """Decodes the whole image, so that a damaged one is found now. Nearby rows often share an image."""
        return functools.lru_cache(maxsize=256)(lambda image: (read_image(image).size, image_digest(image)))

    def _stray_token(self) -> DataError:
        token = self.tiling.image_token
        return DataError(f"{token!r} may stand only for one of the row's images, and not in an answer.")

    def _with_references(self, record: Record) -> Record:
        """Later steps read the references, so an image given as an array is converted only once."""
        references = image_references(self._with_image_column(record), self.folder)
        return dataclasses.replace(record, values={**record.values, "image": None, "images": references})

    def _with_image_column(self, record: Record) -> Record:
        """If the row has no image column, makes one from the images in its content parts."""
        if any(record.has(name) and _is_given(record.get(name)) for name in ("image", "images")):
            return record
        return dataclasses.replace(
            record, values={**record.values, "images": images_in_parts(self.read_row(record, Tally()))}
        )

    def _fingerprint(self, dataset: Dataset) -> str:
        """Hashes the pixels and not the paths, so a run can resume after its images have been moved."""
        contents = hashlib.sha256()
        for example in dataset.examples:
            for column in (*example.tokens.values(), *example.values.values()):
                contents.update(column.tobytes())
            contents.update(repr([example.size, *(image["digest"] for image in example.info["images"])]).encode())
        return files.digest(contents.hexdigest(), self.tiling.image_size, self.tiling.source["resample"])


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
