"""The base class of data pipelines, and the evaluation data that follows the training pipeline."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
from etils import epath

from trainer.core.from_root import from_root
from trainer.core.marks import MayChange
from trainer.core.subclassing import Subclassable
from trainer.core.trees import Tree
from trainer.data.augmenting import with_transforms
from trainer.data.dataset import Collate, Dataset, Numbers, TrainingData, fields_of
from trainer.data.feed import Feed
from trainer.data.model_columns import ModelColumn, wanted, with_columns
from trainer.data.predictors import Predictor, array_predictor
from trainer.data.readers import FileFormat
from trainer.data.runner import Runner
from trainer.data.transforms import Transform, Transforms
from trainer.errors import ConfigError, DataError, check_at_least_one
from trainer.system import devices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline(Subclassable):
    """The base class of pipelines. A subclass loads the examples in `load` and makes batches in `collator`.

    Attributes:
        batch_size: Examples in one update, over all devices.
        shuffle: Whether every epoch has a new order. Otherwise the examples come in the order of the source.
        seed: Decides the order, the held-out split and the draws of random transforms. By default the trainer's.
        weights: Mixes several sources, given as a list, drawing from each in proportion to its weight.
        transforms: Applied to each record in turn. Each is a function `f(record)`, a random function
            `f(record, rng)`, or grain's `Map`, `RandomMap` or `Filter`. Random ones draw anew in every epoch, and
            are left out for `HeldOut` data.
        num_workers: The number of processes that tokenize many rows and make training batches. Results are the same.
        model_columns: Columns that a frozen model computes for each example, by name.
    """

    grouped_by: ClassVar[str] = "prompt"
    """What the examples that stay on one side of a held-out split share, for messages."""

    _load_applies_transforms: ClassVar[bool] = False

    batch_size: int
    shuffle: bool = True
    seed: int = from_root("seed", 0)
    weights: Sequence[float] | None = None
    transforms: Sequence[Transform] = ()
    num_workers: MayChange[int] = 0
    model_columns: Mapping[str, ModelColumn] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size}.")
        if self.weights is not None and not all(0 < weight < float("inf") for weight in self.weights):
            raise ConfigError(f"weights must be positive, not {list(self.weights)}.")
        if self.num_workers < 0:
            raise ConfigError(f"num_workers must be 0 or more, not {self.num_workers}.")
        Transforms.of(self.transforms)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached properties. A worker process computes the few that it needs."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(inspect.getattr_static(type(self), name, None), functools.cached_property)
        }

    def load(self) -> Dataset:
        """Reads the examples. Use `dataset`, which does that only once."""
        raise NotImplementedError

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        """Returns a function from indexes into `dataset.examples` to a batch for `shards` devices."""
        raise NotImplementedError

    def learn_from(self, train: Dataset) -> Dataset:
        """Learns what must not depend on the held-out examples, such as a codebook, and returns `train` with it.

        It is called once, after the split. Evaluation uses the result's pipeline.
        """
        return train

    def prepare(self, dataset: Dataset, blocks: Sequence[Numbers], model: Runner) -> Dataset:
        """Adds columns that need the model, at least for the examples in `blocks`, this launch's batches.

        It is first called with no blocks, to learn the shapes.
        """
        return with_columns(dataset, self.columns_to_compute(dataset, model), blocks, model)

    def columns_to_compute(self, dataset: Dataset, model: Runner) -> Mapping[str, ModelColumn]:
        """Returns the model columns that the examples lack and that a loss, metric or summary reads."""
        return wanted(self.model_columns, model)

    @property
    def step_columns(self) -> Mapping[str, ModelColumn]:
        """Columns that the step computes with the initial model, for each microbatch that lacks them."""
        return {}

    def feed(self, train: Dataset) -> Feed:
        """Returns what makes the training batches from `train`, the examples that were not held out."""
        return self.training_data(train).feed()

    def training_data(self, train: Dataset) -> TrainingData:
        """Returns the table `train` itself or, for a pipeline that streams, the stream that starts with it."""
        return train

    def as_table(self) -> Self:
        """Returns this pipeline or, if it streams, one that loads all of the same examples."""
        return self

    def for_evaluation(self) -> Self:
        """Returns this pipeline without what only training uses: shuffling, mixing and random transforms."""
        transforms = Transforms.of(self.transforms)
        changes: dict[str, Any] = {"transforms": transforms.without_random()} if transforms else {}
        return dataclasses.replace(self, shuffle=False, weights=None, **changes)

    def unseen_like(self, train: "Pipeline | None") -> Self:
        """Returns this pipeline, set to read the validation split of any data set of the hub whose split is not named.

        Of a data set that `train` doesn't read, the only split will also do. Of one that it does, its config is read.
        """
        return self

    def predictor(self, model: Runner) -> Predictor:
        """Says how `Trainer.predict` encodes an unlabelled row and reads the output. By default rows hold arrays.

        Args:
            model: The trained model, for the predictor to run.
        """
        return array_predictor(model, self.batch_size, self._transform_input)

    def learned_fields(self) -> dict[str, Any]:
        """Returns the values that fields take from the training data, such as the labels, as JSON data.

        A run records them. They are set before `predictor` is called, so predicting needs no training data.
        """
        return {}

    def show(self, example: Any) -> str:
        """Returns an example as `--check` prints it, or nothing if it has no readable form."""
        return ""

    def export(self, folder: epath.Path) -> None:
        """Writes what is needed to prepare an exported model's inputs, such as a tokenizer."""

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The loaded and transformed examples. Of a stream, these are only the first."""
        dataset = self.load()
        if not self._load_applies_transforms:
            dataset = with_transforms(dataset, Transforms.of(self.transforms))
        vars(dataset.pipeline).setdefault("dataset", dataset)  # A fitted copy would otherwise load the same again.
        return dataset

    def __iter__(self) -> Iterator[Tree]:
        """Gives batches without end, so that you can look at them in a notebook."""
        train = learned_from(self.dataset)
        return train.pipeline.training_data(train).arrays(devices.current().count)

    @property
    def element_spec(self) -> Tree:
        """The shapes of a batch, as `TrainStep.init` takes them."""
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), next(iter(self)))

    def _transform_input(self, values: Any, origin: str) -> Any:
        """Applies the transforms that prediction uses. Filters are left out, because every row gets a prediction."""
        maps = Transforms(tuple(step for step in Transforms.of(self.transforms).steps if step.kind == "map"))
        try:
            return maps.apply(values, origin)
        except DataError as error:
            raise DataError(f"{error} To predict, a transform must also work on rows without labels.") from error

    def _sources(self, given: Any) -> list[Any]:
        """The sources to mix: the items of `given` if there are weights, and otherwise `given` alone."""
        if self.weights is None:
            return [given]
        if not isinstance(given, list | tuple) or len(given) != len(self.weights):
            raise ConfigError(f"weights has {len(self.weights)} entries, so it needs a list of as many sources.")
        return list(given)


def learned_from(train: Dataset[Pipeline]) -> Dataset:
    """The training examples, once their pipeline has learned from them."""
    pipeline = train.pipeline
    learned = pipeline.learn_from(train)
    if learned.examples is not train.examples and getattr(pipeline, "streaming", False):
        raise ConfigError(f"{type(pipeline).__name__} can't stream, since its `learn_from` changes the examples.")
    return learned


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeldOut:
    """Evaluation data that is prepared as the training data is, but without the random transforms.

    Attributes:
        path: Files to read, or a data set of the hub. With neither this nor `source`, it is the validation split of
            the training data if that is from the hub and has one. Otherwise a seeded share of it is held out.
        config: The config of a data set of the hub. By default it is the one in training, or the data set's default.
        split: The split of a data set of the hub, by default its validation split. Without `path` it is a split of the
            training data set, and the one that is trained on means a share of it.
        source: An object with `__len__` and `__getitem__`, in place of `path`.
        columns: For `path` or `source`, the data's name for each column. By default, as in the training data.
        format: For `path`, how to read the files. By default, as the training data.
        batch_size: It changes speed only. By default it is the training batch size.
        share: How much of the training data to hold out.
        max_examples: The most examples to hold out.

    Example:
        >>> pipeline = trainer.data.InMemory(data={"x": np.arange(100)}, batch_size=4)
        >>> [len(part) for part in trainer.data.HeldOut(share=0.1).take_from(pipeline.dataset)]
        [90, 10]
    """

    path: str | Sequence[str] | None = None
    config: str | None = None
    split: str | None = None
    source: Any = None
    columns: Mapping[str, str] | None = None
    format: FileFormat | None = None
    batch_size: int | None = None
    share: float = 0.05
    max_examples: int = 200

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise ConfigError(f"share must lie between 0 and 1, not {self.share}.")
        check_at_least_one(self, "batch_size", "max_examples")
        if self.splits and self._reading:
            raise ConfigError(f"{next(iter(self._reading))} needs a path or a source to apply to.")

    @property
    def splits(self) -> bool:
        """Whether the examples come from the training data, since there is no `path` or `source`."""
        return self.path is None and self.source is None

    def beside(self, train: Dataset[Pipeline]) -> Self:
        """Returns this with the path of another split of the hub's data sets in `train`, if it means one."""
        if not self.splits:
            return self
        from_hub = [split for split in train.hub_splits if split]
        if not from_hub or len(from_hub) < len(train.hub_splits):
            if self.config or self.split:
                raise ConfigError("config and split need a path, unless all of the training data is from the hub.")
            return self
        if self.config:
            names = [dataclasses.replace(each.name, config=self.config, split=self.split) for each in from_hub]
        elif self.split is None:
            names = [each.validation for each in from_hub if each.validation]
        else:
            names = [dataclasses.replace(each.name, split=self.split) for each in from_hub]
        if len(names) < len(from_hub) or any(each.is_named_by(name) for each in from_hub for name in names):
            return self
        return dataclasses.replace(self, path=list(dict.fromkeys(map(str, names))))

    def take_from(self, train: Dataset[Pipeline]) -> tuple[Dataset, Dataset]:
        """Returns the examples that are left to train on, once their pipeline has learned, and those to evaluate."""
        if not (apart := self.beside(train)).splits:
            train = learned_from(train)
            held = apart.read_like(train.pipeline)
            if self.splits and not (self.split or self.config):
                split = next(each.name.split for each in train.hub_splits if each)
                held = held.with_notes(f"set eval_ds.split={split} to hold out a share of the training data instead")
            return train, held
        train, numbers = train.split(min(self.max_examples, max(1, round(self.share * len(train)))))
        train = learned_from(train)
        pipeline = self._for_evaluation(train.pipeline)
        by = pipeline.grouped_by
        note = f"held out from the training data, by {by}; set eval_ds.path to use a file, or eval_ds=None"
        held = Dataset(**fields_of(train, pipeline=pipeline, parts=(numbers,), notes=(note,)))
        # The pipeline must not load its source again: that may be a mixture, or a stream without end.
        vars(pipeline)["dataset"] = held
        return train, held

    def read_like(self, pipeline: Pipeline) -> Dataset:
        """Loads `path` or `source` as `pipeline` loads its own data."""
        if not hasattr(pipeline, "source"):
            raise ConfigError(f"{type(pipeline).__name__} takes no path or source: make eval_ds a pipeline of its own.")
        changes: dict[str, Any] = {"path": self.path, "source": self.source, **self._reading}
        if hasattr(pipeline, "split"):
            changes |= {"config": self.config, "split": self.split}
        return dataclasses.replace(self._for_evaluation(pipeline), **changes).unseen_like(pipeline).dataset

    @property
    def _reading(self) -> dict[str, Any]:
        """The ways in which its data is read otherwise than the training data."""
        return {name: value for name in ("columns", "format") if (value := getattr(self, name)) is not None}

    def _for_evaluation(self, pipeline: Pipeline) -> Pipeline:
        return dataclasses.replace(pipeline.for_evaluation(), batch_size=self.batch_size or pipeline.batch_size)
