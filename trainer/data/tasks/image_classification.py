"""Images with one label each."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from trainer.core.from_root import from_root
from trainer.core.marks import Location, MayChange
from trainer.data.augmenting import with_transforms
from trainer.data.dataset import Collate, Computed, Dataset, Indexable
from trainer.data.example import Example, Tally
from trainer.data.images.folders import class_records, records_in_folders
from trainer.data.images.reading import MAX_PIXELS, image_paths, only_image, read_image
from trainer.data.labels import LabelSet, choose_labels, class_name, count_labels, label_text
from trainer.data.layouts.stacked import as_arrays, in_microbatches, stack
from trainer.data.predictors import Prediction, Predictor, best_label, run_stacked
from trainer.data.readers import Record
from trainer.data.record_pipeline import RecordPipeline
from trainer.data.runner import Runner
from trainer.data.sources import Files
from trainer.data.transforms import Transforms
from trainer.errors import DataError, ModelError, check_at_least_one
from trainer.hf import hub
from trainer.hf.image_processor import load_image_processor
from trainer.system import files
from trainer.tokens.spec import TokenSpec

if TYPE_CHECKING:
    from transformers.image_processing_backends import PilBackend


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageClassification(RecordPipeline):
    """Reads a folder with a subfolder for each class, or rows with an `image` and a `label`.

    Every image is decoded and scaled once, and kept in the cache. The `transforms` act on the result, a dictionary with
    `image` (uint8 `[S, S, 3]`) and `labels` (the class's number). A batch has the same keys.

    Attributes:
        image_size: The side S. An image is scaled until its shorter edge has this length, and its centre is kept.
        labels: The names in order, or a file with them. By default they are those in the training data.
        image_folder: What image paths in rows are relative to. It is itself relative to the data file.
        microbatch_size: Examples in one forward pass, over all devices. It changes memory and speed only.

    Example:
        >>> rows = [{"image": np.full((9, 9), 99 * n, np.uint8), "label": name} for n, name in enumerate(["b", "a"])]
        >>> pipeline = trainer.data.ImageClassification(
        ...     source=rows, image_size=8, transforms=[trainer.data.RandomFlip()], batch_size=2
        ... )
        >>> pipeline.label_names, next(iter(pipeline))["image"].shape
        (('a', 'b'), (2, 8, 8, 3))
    """

    grouped_by: ClassVar[str] = "image"

    image_size: int = 32
    labels: str | Sequence[str] | None = None
    image_folder: Location[str | None] = None
    microbatch_size: MayChange[int | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least_one(self, "image_size", "microbatch_size")

    @functools.cached_property
    def label_names(self) -> tuple[str, ...]:
        """The names of the labels, in the order of the model's logits."""
        return tuple(self.learned.labels or ())

    def open_path(self, path: str | Sequence[str]) -> Files | Indexable:
        return records_in_folders(path, class_records) or super().open_path(path)

    def linked_files(self, record: Record) -> Iterable[str]:
        return image_paths(_with_image_column(record), self.image_folder)

    def fitted(self) -> Self:
        if self.labels is not None:
            return dataclasses.replace(self, labels=choose_labels(self.labels, (), ()))
        _, class_names = next(self.survey(_label_of), ("", ()))
        counts = count_labels((class_name(label, names) for label, names in self.survey(_label_of)), class_names)
        labels = choose_labels(None, counts.elements(), class_names, self._head_for(counts))
        return dataclasses.replace(self, labels=labels)

    def pixels(self, record: Record, tally: Tally) -> np.ndarray:
        """Decodes and scales a row's image to uint8 `[S, S, 3]`. The row needs no label."""
        return self._scaled(read_image(only_image(_with_image_column(record), self.image_folder)), tally)

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        label, class_names = _label_of(record)
        (number,), pixels = self._label_set.numbers([label], class_names, tally), self.pixels(record, tally)
        values = {"image": pixels, "labels": np.array(number, np.int32)}
        yield Example(tokens={}, values=values, group=files.digest(pixels.tobytes()))

    def load(self) -> Dataset:
        cached = super().load()
        records = Computed(len(cached.examples), lambda number: cached.examples[number].values)
        dataset = dataclasses.replace(cached, examples=records, sizes=None)
        dataset = with_transforms(dataset, Transforms.of(self.transforms))
        counts = self._label_set.counts(records[number]["labels"] for number in dataset.numbers)
        return dataset.with_notes(f"image classification with {counts}")

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        return in_microbatches(functools.partial(stack, dataset.examples), self.microbatch_size, dataset.columns)

    def predictor(self, model: Runner) -> Predictor:
        size = self.microbatch_size or self.batch_size

        def encode(record: Record, tally: Tally) -> tuple[Any, Prediction]:
            values = {"image": self.pixels(record, tally), "labels": np.array(0, np.int32)}  # A transform may read it.
            named = {"image": paths[0]} if (paths := list(self.linked_files(record))) else {}
            return as_arrays(self._transform_input(values, record.origin)), named

        def run(rows: Sequence[tuple[Any, Prediction]]) -> Iterable[Prediction]:
            logits = run_stacked(model, [arrays for arrays, _ in rows], size, "preds.logits")
            return (named | best_label(self.label_names, each) for (_, named), each in zip(rows, logits, strict=True))

        return Predictor(encode=encode, run=run, batch_size=size, column="image")

    def show(self, example: Any) -> str:
        if not isinstance(example, dict) or np.shape(example.get("labels", [])) or "image" not in example:
            return ""  # The transforms have made something else of it.
        return f"an image of shape {np.shape(example['image'])} ⟦{self.label_names[int(example['labels'])]}⟧"

    def _head_for(self, labels: Collection[str]) -> Sequence[str]:
        """The labels of a pretrained head that suits data with these."""
        return ()

    def _scaled(self, image: Image.Image, tally: Tally) -> np.ndarray:
        if image.width != image.height:
            tally.count("are not square, so they lose their sides or their top and bottom")
        return np.asarray(ImageOps.fit(image, (self.image_size, self.image_size), Image.Resampling.BILINEAR))

    @property
    def _links_files(self) -> bool:
        return True

    @property
    def _row_transforms(self) -> Transforms:
        return Transforms()  # The transforms act on decoded images, in `load`.

    @functools.cached_property
    def _label_set(self) -> LabelSet:
        return LabelSet(self.label_names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedImageClassification(ImageClassification):
    """Labelled images, scaled and cropped by the image processor of a pretrained `trainer.models.ImageClassifier`.

    The images stay uint8, because the model normalizes them. The labels are those of the checkpoint's head, if the
    data has at least half of them and no others.

    Attributes:
        checkpoint: The model whose processor and head these are.
        image_size: The side of the images, in place of the processor's. The exported processor then has it too.
    """

    checkpoint: Location[str] = from_root("model.pretrained")
    image_size: int | None = None  # type: ignore[assignment]

    def token_spec(self) -> TokenSpec:
        """Tells the model the labels, so that it can check that they are its own."""
        return TokenSpec(label_names=self.label_names)

    def export(self, folder: epath.Path) -> None:
        self._processor.save_pretrained(folder)

    def _head_for(self, labels: Collection[str]) -> Sequence[str]:
        config = hub.read_json(hub.model_folder(self.checkpoint) / "config.json")
        head = LabelSet(hub.head_labels(config, "ForImageClassification") or ())
        # Only names count: the classes 0 and 1 of someone's data are not the first two of ImageNet.
        return head.names if all(map(head.has_name, labels)) and 2 * len(labels) >= len(head.names) else ()

    def _scaled(self, image: Image.Image, tally: Tally) -> np.ndarray:
        processor = self._processor
        if (edge := processor.size.shortest_edge) and edge**2 * max(image.size) / min(image.size) > MAX_PIXELS:
            raise DataError(f"an image of {image.width} by {image.height} pixels is too narrow for {self.checkpoint}.")
        (channels,) = processor(image, do_rescale=False, do_normalize=False).pixel_values
        return np.moveaxis(channels, 0, -1)

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self._processor.to_json_string()

    @functools.cached_property
    def _processor(self) -> "PilBackend":
        processor = load_image_processor(self.checkpoint)
        final = processor.crop_size if processor.do_center_crop else processor.size if processor.do_resize else None
        if final is None or not final.height:
            raise ModelError(f"The image processor of {self.checkpoint} doesn't give all images the same size.")
        if self.image_size is None:
            return processor
        # The margin that a crop removes keeps its share of the image.
        growth = self.image_size / final.height
        sizes = {"size": processor.size, "crop_size": processor.crop_size}
        scaled = {
            name: {edge: round(n * growth) for edge, n in dict(size).items()} for name, size in sizes.items() if size
        }
        return type(processor).from_dict(processor.to_dict() | scaled)


def _with_image_column(record: Record) -> Record:
    """The hub's data sets also call the column `img` or `file_name`."""
    column = next((name for name in ("image", "images", "img", "file_name") if record.has(name)), "image")
    return record if column.startswith("image") else record.renamed({"image": column})


def _label_of(record: Record) -> tuple[str, Sequence[str]]:
    """A row's label, and the file's names for its class numbers."""
    column = "labels" if record.has("labels") and not record.has("label") else "label"
    if record.values.get("label", "") is None and record.folder is None and record.has("image"):
        raise DataError("the image has no label. In a folder, put each image into the subfolder of its class.")
    return label_text(record.get(column)), record.names_of_classes(column)
