"""The pipeline of a causal model that reads and predicts both text and image tokens."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self

import numpy as np
from etils import epath
from PIL import Image

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.dataset import Collate, Computed, Dataset, Indexable
from trainer.data.example import Example, Tally
from trainer.data.images.codebook import PatchCodebook, pretokenized_example, vision_layout
from trainer.data.images.folders import caption_records, read_caption, records_in_folders
from trainer.data.images.reading import ImageReference, image_paths, only_image, read_image
from trainer.data.readers import Record
from trainer.data.sources import Files
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError
from trainer.system import files

_MOST_IMAGES_FITTED_ON = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionText(TokenPipeline):
    """Images with captions, or records that already have `input_ids` and `label_vision_mask`.

    The ids are the tokenizer's, then one that starts an image, then the codebook's.

    Attributes:
        image_folder: What image paths are relative to, itself relative to the data file.
        image_size: Every image is scaled to a square of this side.
        patch_size: The side of the square that becomes one token.
        codebook_size: How many different image tokens there are.
        codebook: A codebook, or the `codebook.npy` of an export. By default it is fitted on the training images.
        image_first: Whether the caption follows the image, or the image the caption.
        model_vocab_size: The size of the model's vocabulary, which every id is checked against.
    """

    grouped_by: ClassVar[str] = "image"

    image_folder: Location[str | None] = None
    image_size: int = 32
    patch_size: int = 4
    codebook_size: int = 64
    codebook: Location[PatchCodebook | str | None] = None
    image_first: bool = True
    model_vocab_size: int | None = from_root("model.config.vocab_size", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("image_size", "patch_size", "codebook_size"):
            if getattr(self, name) < 1:
                raise ConfigError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.image_size % self.patch_size:
            raise ConfigError(f"image_size={self.image_size} must be a multiple of patch_size={self.patch_size}.")

    @property
    def first_code_id(self) -> int:
        """The id of the codebook's first code."""
        return self.loaded_tokenizer.vocab_size + 1

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary that a model needs for the text and image tokens."""
        return self.first_code_id + self.codebook_size

    def open_path(self, path: str | Sequence[str]) -> Files | Indexable:
        return records_in_folders(path, caption_records) or super().open_path(path)

    def linked_files(self, record: Record) -> Iterable[str]:
        captions = [record.text("caption_file")] if record.has("caption_file") else []
        return captions + image_paths(*self._image_column(record))

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        if record.has("input_ids"):
            example = pretokenized_example(record, tally, max_length=self.max_length, vocab_size=self.model_vocab_size)
        else:
            example = self._captioned_example(record, tally)
        return [] if example is None else [example]

    def fitted(self) -> Self:
        codebook = PatchCodebook.load(self.codebook) if isinstance(self.codebook, str) else self.codebook
        if codebook and (codebook.patch_size != self.patch_size or len(codebook) > self.codebook_size):
            raise ConfigError(f"the codebook needs patch_size={codebook.patch_size} and codebook_size={len(codebook)}.")
        return dataclasses.replace(self, codebook=codebook)

    def load(self) -> Dataset:
        dataset = super().load()
        if not _lacks_codes(dataset):
            return dataset
        if self.model_vocab_size is not None and self.model_vocab_size < self.vocab_size:
            raise ConfigError(
                f"text and image tokens need a vocabulary of {self.vocab_size}, but the model's has "
                f"{self.model_vocab_size}. Set model.vocab_size, or lower codebook_size."
            )
        codebook = self.learned.codebook
        return self._with_codes(dataset, codebook) if isinstance(codebook, PatchCodebook) else dataset

    def learn_from(self, train: Dataset) -> Dataset:
        if not _lacks_codes(train):
            return train
        assert train.groups is not None
        # Groups are hashes of the images, so the first in their order are a fair sample.
        _, firsts = np.unique(train.groups[train.numbers], return_index=True)
        images = [train.examples[n].values["pixels"] for n in train.numbers[firsts[:_MOST_IMAGES_FITTED_ON]]]
        book = PatchCodebook.fit(np.stack(images), patch_size=self.patch_size, codes=self.codebook_size, seed=self.seed)
        note = f"a codebook of {len(book)} patches was fitted on {len(images):,} training images"
        return self._with_codes(train, book).with_notes(note)

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        if _lacks_codes(dataset):
            raise ConfigError("a VisionText that isn't trained on has no codebook. Use a HeldOut, or set its codebook.")
        return super().collator(dataset, shards)

    def export(self, folder: epath.Path) -> None:
        if isinstance(self.codebook, PatchCodebook):  # Otherwise the ids are the user's own.
            super().export(folder)
            self.codebook.save(folder / "codebook.npy")

    @property
    def _links_files(self) -> bool:
        return True

    def _with_codes(self, dataset: Dataset, codebook: PatchCodebook) -> Dataset:
        return dataclasses.replace(
            dataset,
            pipeline=dataclasses.replace(self, codebook=codebook),
            examples=_with_image_tokens(dataset.examples, codebook, self.first_code_id),
            fingerprint=files.digest(dataset.fingerprint, codebook.patches.tobytes()),
        )

    def _captioned_example(self, record: Record, tally: Tally) -> Example | None:
        """Keeps the pixels and leaves the image's tokens blank, as the codebook is fitted only after the split."""
        pixels, tokenizer = self._read_pixels(only_image(*self._image_column(record))), self.loaded_tokenizer
        if tokenizer.eos_id is None:
            raise ConfigError(f"The tokenizer of {tokenizer.name} has no EOS token to end a caption with.")
        text = tokenizer.encode(_caption(record), add_special_tokens=False)
        patches = (self.image_size // self.patch_size) ** 2
        image, eos = [self.first_code_id - 1, *[self.first_code_id] * patches], [tokenizer.eos_id]
        room = self.max_length - len(image) - 1
        if room < min(1, len(text)):
            tally.count(f"dropped: {patches} image tokens leave no room for text within max_length={self.max_length}")
            return None
        if not text:
            tally.count("have an empty caption")
        if len(text) > room:
            tally.count(f"lost the end of their caption to fit max_length={self.max_length}")
        if self.image_first:  # A caption that was cut has not ended.
            ids = np.array([*image, *text, *eos][: self.max_length])
        else:
            ids = np.array([*eos, *text[:room], *image])
        tokens = vision_layout(ids, ids, ids == self.first_code_id)
        return Example(tokens=tokens, values={"pixels": pixels}, group=files.digest(pixels.tobytes()))

    def _image_column(self, record: Record) -> tuple[Record, str | None]:
        if record.has("file_name") and not record.has("image"):  # As the hub's image folders call it.
            record = record.renamed({"image": "file_name"})
        return record, self.image_folder

    @functools.cached_property
    def _read_pixels(self) -> Callable[[ImageReference], np.ndarray]:
        @functools.lru_cache(maxsize=256)  # An image often has several captions.
        def read(reference: ImageReference) -> np.ndarray:
            return np.asarray(read_image(reference).resize((self.image_size, self.image_size), Image.Resampling.BOX))

        return read


def _with_image_tokens(examples: Sequence[Example], codebook: PatchCodebook, first_code_id: int) -> Computed:
    """The examples with their image tokens filled in. Their `info` has what a summary needs to draw them."""

    def draw(ids: np.ndarray) -> np.ndarray:
        return codebook.decode(ids - first_code_id)

    def filled_in(index: int) -> Example:
        example = examples[index]
        pixels, tokens = example.values["pixels"], {name: column.copy() for name, column in example.tokens.items()}
        for name in ("input_ids", "labels"):
            tokens[name][tokens["label_vision_mask"]] = first_code_id + codebook.encode(pixels)
        return Example(tokens=tokens, info={"pixels": pixels, "draw": draw})

    return Computed(len(examples), filled_in)


def _lacks_codes(dataset: Dataset) -> bool:
    return "pixels" in dataset.examples[0].values


def _caption(record: Record) -> str:
    if record.has("caption_file"):
        return read_caption(record.text("caption_file"))
    return record.text("caption" if record.has("caption") and not record.has("text") else "text")
