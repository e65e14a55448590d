"""The first part of a pipeline: records from files or from a Python object, read lazily."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath

from trainer.config.loading import shipped_folder
from trainer.data.dataset import Indexable
from trainer.data.example import Tally
from trainer.data.hashing import describe
from trainer.data.readers import FileFormat, Record, find_files
from trainer.data.readers.columnar import class_names
from trainer.data.readers.data_file import Bookmark, DataFile, PassedOver
from trainer.data.readers.formats import rows_of
from trainer.data.readers.hub_datasets import HubName, HubSplit, fetch_split, hub_names
from trainer.data.transforms import Transforms
from trainer.errors import DataError
from trainer.system import console, files

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Files:
    """Data files, which are read in this order.

    Attributes:
        paths: The files.
        hub_splits: For each path that the user gave, the split of the hub that it means, or None.
        class_names: The names that the hub's cards give to the classes of each column.
    """

    paths: Sequence[epath.Path]
    hub_splits: Sequence[HubSplit | None] = (None,)
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def at(cls, path: str | Sequence[str], config: str | None = None, split: str | None = None) -> "Files":
        """Finds the files of a pipeline's `path`. `config` and `split` choose within the hub's data sets."""
        if not hub_names(path):
            return cls(find_files(path))
        found: list[epath.Path] = []
        splits: list[HubSplit | None] = []
        classes: list[Mapping[str, Sequence[str]]] = []
        for each in [path] if isinstance(path, str | os.PathLike) else path:
            name = HubName.parse(each)
            hub_split, paths, names = fetch_split(name, config, split) if name else (None, find_files(each), {})
            found += paths
            splits.append(hub_split)
            classes.append(names)
        # Where the data sets differ, each file's own names count.
        return cls(found, splits, classes[0] if all(names == classes[0] for names in classes) else {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """Gives records under the column names that a pipeline expects.

    Attributes:
        rows: Files, or an object whose items are dictionaries or records.
        format: How to read the files.
        columns: The data's name for each column, by the name that the pipeline expects.
        transforms: Applied to each row's values, once its columns are renamed.
        skip_bad_rows: Whether a row that can't be read is counted and skipped. Otherwise it raises a `DataError`.
        class_names: The names of the classes in each `ClassLabel` column of `rows`.
        hub_splits: As in `Files`. A source that holds only the first rows of its files still has theirs.
    """

    rows: Files | Indexable
    format: FileFormat = FileFormat()
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    transforms: Transforms = Transforms()
    skip_bad_rows: bool = False
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    hub_splits: Sequence[HubSplit | None] = (None,)

    def records(self, tally: Tally | None = None) -> Iterator[Record]:
        """Reads the records one at a time, without the random transforms. Dropped rows are counted in `tally`."""
        tally = tally or Tally()
        for number, item in enumerate(self._items()):
            if record := self.record_of(item, f"source[{number}]", tally):
                yield record

    def record_of(
        self, item: object, origin: str, tally: Tally, rng: np.random.Generator | None = None
    ) -> Record | None:
        """Renames and transforms one item of the source. If it is left out, that is counted and None is returned."""
        if isinstance(item, PassedOver):
            tally.origin = item.origin
            tally.count(item.what)
            return None
        if not isinstance(item, DataError):
            record = as_record(item, origin, self.class_names)
            try:
                record = record.renamed(self.columns)
            except DataError as error:
                item = DataError(f"{record.origin}: {error}")
            else:
                return transform_record(record, self.transforms, rng, tally)
        tally.reject(str(item), skip=self.skip_bad_rows)
        return None

    def check_transforms(self) -> None:
        """Raises an error if the transforms fail on the first rows, or don't give the same result twice."""
        untransformed = dataclasses.replace(self, transforms=Transforms())
        self.transforms.check((record.values, record.origin) for record in untransformed.records())

    def digest(self) -> str:
        """A hash of the records as the transforms leave them, and of their origins, which appear in messages."""
        if isinstance(self.rows, Files) and not self.transforms.without_random():  # This saves parsing the files.
            paths = self.rows.paths
            digests = [files.retry(functools.partial(files.file_digest, path), f"read {path}") for path in paths]
            reading = describe([self.format, self.columns, self.skip_bad_rows, self.class_names])
            return files.digest([(str(path), str(files.absolute(path))) for path in paths], digests, reading)
        digest, tally = hashlib.sha256(), Tally()
        for record in console.track(self.records(tally), "Reading row"):
            folder = record.folder and str(files.absolute(record.folder))
            digest.update(describe(vars(record) | {"folder": folder}).encode(errors="backslashreplace"))
        return files.digest(digest.hexdigest(), tally.lines(), self.skip_bad_rows)

    def _items(self) -> Iterator[object]:
        if isinstance(self.rows, Files):
            rows = (row for path in self.rows.paths for row in rows_of(DataFile(path=path, format=self.format)))
            return (row for row in rows if not isinstance(row, Bookmark))
        return map(self.rows.__getitem__, range(len(self.rows)))


def transform_record(
    record: Record, transforms: Transforms, rng: np.random.Generator | None = None, tally: Tally | None = None
) -> Record | None:
    """Applies the transforms to a record's values, as `Transforms.apply` does."""
    if not transforms:
        return record
    values = transforms.apply(record.values, record.origin, rng, tally)
    if values is not None and not isinstance(values, Mapping):
        raise DataError(f"{record.origin}: the transforms gave a {type(values).__name__}, and must give a dictionary.")
    return None if values is None else dataclasses.replace(record, values=dict(values))


def as_record(item: object, origin: str, names: Mapping[str, Sequence[str]] | None = None) -> Record:
    """Makes a record of a dictionary. `names` are the class names of its columns."""
    if isinstance(item, Mapping):
        return Record(values=dict(item), origin=origin, class_names=names or {})
    if not isinstance(item, Record):
        raise DataError(f"{origin} is a {type(item).__name__}; records must be dictionaries.")
    return dataclasses.replace(item, class_names={**item.class_names, **names}) if names else item


def class_names_of(rows: object) -> Mapping[str, Sequence[str]]:
    """The names of the `ClassLabel` columns of a Hugging Face data set."""
    if isinstance(rows, Files):
        return rows.class_names
    features: Any = getattr(rows, "features", None)
    return class_names(features.to_dict()) if type(features).__name__ == "Features" else {}


def if_sample(path: object, value: T, otherwise: T | None = None) -> T | None:
    """Lets a config give a field a value that suits only its built-in sample.

    Args:
        path: The pipeline's `path`.
        value: The value for a sample.
        otherwise: The value for any other data.

    Returns:
        One of the two.

    Example:
        >>> trainer.data.if_sample(trainer.data.sample_path("reviews.csv"), 64), trainer.data.if_sample("mine.csv", 64)
        (64, None)
    """
    return value if isinstance(path, str) and path == sample_path(os.path.basename(path)) else otherwise


def sample_path(name: str) -> str:
    """Finds a built-in sample. A config that records this call is the same experiment wherever it is installed.

    Args:
        name: A file in `configs/samples`, such as `"reviews.csv"`.

    Returns:
        Its absolute path.
    """
    return str(shipped_folder() / "samples" / name)
