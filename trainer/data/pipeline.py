"""The base class of data pipelines."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
from etils import epath

from trainer.core.from_root import from_root
from trainer.core.trees import Tree
from trainer.data.dataset import Collate, Dataset, Numbers
from trainer.data.feed import Feed, InitialModel
from trainer.data.indexed import IndexedFeed
from trainer.errors import ConfigError
from trainer.system import devices

__all__ = ["InitialModel", "Pipeline"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Says which examples there are (`load`) and how some of them become a batch (`collator`).

    Attributes:
        batch_size: Examples in one update, over all devices.
        shuffle: A new order in every epoch, or else the order of the source.
        weights: Mixes several sources, given as a list, drawing from each in proportion to its weight.
    """

    grouped_by: ClassVar[str] = "prompt"
    """What the examples that stay on one side of a held-out split share, for messages."""

    batch_size: int
    shuffle: bool = True
    seed: int = from_root("seed", 0)
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size}.")
        if self.weights is not None and not all(0 < weight < float("inf") for weight in self.weights):
            raise ConfigError(f"weights must be positive, not {list(self.weights)}.")

    def load(self) -> Dataset:
        raise NotImplementedError

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        """A function from example numbers to a batch that will be split over `shards` devices."""
        raise NotImplementedError

    def learn_from(self, train: Dataset) -> Dataset:
        """`train` with what may be learned only once evaluation data is split off, such as a codebook.

        Evaluation uses the result's pipeline. With nothing left to learn, return `train` itself.
        """
        return train

    def prepare(self, dataset: Dataset, blocks: Sequence[Numbers], model: InitialModel) -> Dataset:
        """Adds columns that need the model, at least for the examples in `blocks`, this launch's batches.

        It is first called with no blocks, to learn the shapes.
        """
        return dataset

    def feed(self, train: Dataset) -> Feed:
        """Returns what makes the training batches from `train`, the examples that were not held out."""
        return IndexedFeed(train)

    def show(self, example: Any) -> str:
        """An example as `--check` prints it, if there is anything to read in it."""
        return ""

    def export(self, folder: epath.Path) -> None:
        """Adds to an exported model what it takes to feed it, such as a tokenizer."""

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self.load()

    def __iter__(self) -> Iterator[Tree]:
        """Endless batches, for a look in a notebook."""
        dataset = self.dataset.pipeline.learn_from(self.dataset)
        collate = dataset.collator(devices.current().count)
        return iter(dataset.updates().map(lambda numbers: collate(numbers).arrays))

    @property
    def element_spec(self) -> Tree:
        """The shapes of a batch, as `TrainStep.init` takes them."""
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), next(iter(self)))

    def _sources(self, given: Any) -> list[Any]:
        """What is to be mixed: the list `given` if there are weights, otherwise `given` alone."""
        if self.weights is None:
            return [given]
        if not isinstance(given, list | tuple) or len(given) != len(self.weights):
            raise ConfigError(f"weights has {len(self.weights)} entries, so it needs a list of as many sources.")
        return list(given)
